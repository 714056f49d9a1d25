"""`fbn-edge evaluate`."""

import importlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import click

from fbn_runtime.cli.options import PATH, Device, crop_option, device_command, json_option, keep_option
from fbn_runtime.console import count, echo, one_line, progress_bar
from fbn_runtime.data.boxes import Box
from fbn_runtime.data.datasets import has_boxes, held_out_split, read_scenes
from fbn_runtime.data.folders import class_folders
from fbn_runtime.data.names import natural_order, shown
from fbn_runtime.errors import FbnError
from fbn_runtime.evaluation.accuracy import Evaluation
from fbn_runtime.outputs import PLOT, check_output


@device_command("evaluate")
@click.argument("folder", type=PATH, metavar="DIR")
@click.option("--plot", type=PATH, metavar="FILE", help="Draw the confusion matrix, as PNG, SVG or PDF.")
@json_option
@keep_option
@crop_option
def evaluate(
    device: Device, folder: Path, plot: Path | None, as_json: bool, keep: float | None, crop: Box | None
) -> None:
    """Measure accuracy on a folder that has a sub-folder for each class, or on its test/.

    With labelled boxes, measure a detector's average precision.
    """
    if has_boxes(folder) or held_out_split(folder):
        if plot or keep or crop:
            raise click.UsageError("--plot, --keep and --crop do not go with boxes: every box of every photo counts.")
        return _evaluate_boxes(device, folder, as_json)
    if plot:
        check_output(plot, PLOT)
    plots = plot and importlib.import_module("fbn_runtime.evaluation.plots")  # fails before the long part
    classes = class_folders(folder, "test")
    recognizer = device.open_recognizer(keep, crop)
    device.note_absent_gallery()
    evaluation = Evaluation({info.name for info in recognizer.gallery.classes()})
    names = [name for name, images in classes.items() for _ in images]
    predictions = recognizer.predict_each(itertools.chain(*classes.values()))
    for name, prediction in zip(progress_bar(names, "Evaluating"), predictions, strict=True):
        evaluation.add(name, prediction)
        if prediction.error:
            echo(one_line(f"Skipped {prediction.path}: it {prediction.error}."), err=True)
    if not evaluation.answers:
        raise FbnError(f"{folder} holds no usable image.")
    report = evaluation.as_json()
    echo(json.dumps(report) if as_json else "\n".join(_describe(report)))
    if not (as_json or recognizer.finder.proposes) and report["strangers_labelled"] is None:
        echo(f"No photo was of a class that is not enrolled. {recognizer.expectation()}", err=True)
    if plot and plots:
        plots.save(plots.confusion_matrix(*evaluation.matrix()), plot)


def _evaluate_boxes(device: Device, data: Path, as_json: bool) -> None:
    from fbn_runtime.evaluation.average_precision import average_precision

    scenes = read_scenes(data, held_out_split(data) or "train").scenes
    recognizer = device.open_recognizer(keep=1)
    if not recognizer.finder.proposes:
        raise FbnError(f"{data} holds boxes, and {device.model} names whole photos. Give it class folders.")
    device.note_absent_gallery()
    found = {}
    predictions = recognizer.predict_each(scene.path for scene in scenes)
    for scene, prediction in zip(progress_bar(scenes, "Evaluating"), predictions, strict=True):
        if area := prediction.area:
            found[scene] = [each._replace(box=each.box and each.box.within(area)) for each in prediction.detections]
        else:
            echo(one_line(f"Skipped {scene.path}: it {prediction.error}."), err=True)
    if not (scores := average_precision(list(found), found.values())):
        raise FbnError(f"{data} holds no usable image with a box.")
    classes = [{"name": name, **scores[name]._asdict()} for name in sorted(scores, key=natural_order)]
    means = {key: fmean(row[key] for row in classes) for key in ("ap50", "ap")}
    if as_json:
        return echo(json.dumps({"images": len(found), **means, "classes": classes}))
    echo(f"AP50 {means['ap50']:.1%} and AP {means['ap']:.1%} on {count(len(found), 'image')}, as means over classes.")
    echo("\n boxes    AP50      AP  class")
    for row in classes:
        echo(f"{row['boxes']:6}  {row['ap50']:6.1%}  {row['ap']:6.1%}  {shown(row['name'])}")


def _describe(report: dict[str, Any]) -> Iterator[str]:
    yield (
        f"Accuracy {report['accuracy']:.1%} on {count(report['images'], 'image')}; "
        f"{report['mean_class_accuracy']:.1%} as a mean over classes."
    )
    if report["top1"] is not None:
        yield (f'With no "unknown" answers: {report["top1"]:.1%}. Calibration error {report["calibration_error"]:.3f}.')
    for key, photos in (("known_labelled", "of known classes"), ("strangers_labelled", "of other classes")):
        if report[key] is not None:
            yield f"{report[key]:.1%} of the photos {photos} got a label."
    yield "\nimages  accuracy  unknown  class"
    for row in report["classes"]:
        note = "" if row["known"] else '  (not enrolled, so "unknown" is right)'
        yield f"{row['images']:6}  {row['accuracy']:8.1%}  {row['unknown']:7.1%}  {shown(row['name'])}{note}"
    if report["confusions"]:
        yield "\nWorst confusions"
    for row in report["confusions"]:
        yield f"{row['images']:6}  {shown(row['class'])} taken for {shown(row['label'])}"
