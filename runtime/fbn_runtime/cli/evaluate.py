"""`fbn-edge evaluate`."""

import importlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from fbn_runtime.cli.options import PATH, Device, crop_option, device_command, json_option, keep_option
from fbn_runtime.console import count, echo, progress_bar
from fbn_runtime.errors import FbnError
from fbn_runtime.evaluation import Evaluation
from fbn_runtime.folders import class_folders
from fbn_runtime.images import Crop


@device_command("evaluate")
@click.argument("folder", type=PATH, metavar="DIR")
@click.option("--plot", type=PATH, metavar="FILE", help="Draw the confusion matrix, as PNG, SVG or PDF.")
@json_option
@keep_option
@crop_option
def evaluate(device: Device, folder: Path, plot: Path | None, as_json: bool, keep: float, crop: Crop | None) -> None:
    """Measure accuracy on a folder that has a sub-folder for each class, or on its test/."""
    plots = plot and importlib.import_module("fbn_runtime.plots")  # fails before the long part
    classes = class_folders(folder, "test")
    recognizer = device.open_recognizer(keep, crop)
    device.note_absent_gallery()
    evaluation = Evaluation({info.name for info in recognizer.gallery.classes()})
    names = [name for name, images in classes.items() for _ in images]
    predictions = recognizer.predict_each(itertools.chain(*classes.values()))
    for name, prediction in zip(progress_bar(names, "Evaluating"), predictions, strict=True):
        evaluation.add(name, prediction)
        if prediction.error:
            echo(f"Skipped {prediction.path}: it {prediction.error}.", err=True)
    if not evaluation.answers:
        raise FbnError(f"{folder} holds no usable image.")
    report = evaluation.as_json()
    echo(json.dumps(report) if as_json else "\n".join(_describe(report)))
    if plot and plots:
        plots.save(plots.confusion_matrix(*evaluation.matrix()), plot)


def _describe(report: dict[str, Any]) -> Iterator[str]:
    yield (
        f"Accuracy {report['accuracy']:.1%} on {count(report['images'], 'image')}; "
        f"{report['mean_class_accuracy']:.1%} as a mean over classes."
    )
    if report["top1"] is not None:
        yield (f'With no "unknown" answers: {report["top1"]:.1%}. Calibration error {report["calibration_error"]:.3f}.')
    yield "\nimages  accuracy  unknown  class"
    for row in report["classes"]:
        note = "" if row["known"] else '  (not enrolled, so "unknown" is right)'
        yield f"{row['images']:6}  {row['accuracy']:8.1%}  {row['unknown']:7.1%}  {row['name']}{note}"
    if report["confusions"]:
        yield "\nWorst confusions"
    for row in report["confusions"]:
        yield f"{row['images']:6}  {row['class']} taken for {row['label']}"
