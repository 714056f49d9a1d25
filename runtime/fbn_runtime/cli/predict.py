"""`fbn-edge predict`."""

import csv
import io
import json
import sys
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import click

from fbn_runtime.cli.options import PATH, Device, crop_option, device_command, json_option, keep_option, parse_boxes
from fbn_runtime.console import count, echo, one_line, progress_bar
from fbn_runtime.data.boxes import Box
from fbn_runtime.data.crops import Boxed
from fbn_runtime.data.folders import find_images, require_images
from fbn_runtime.data.inputs import Query
from fbn_runtime.data.names import shown
from fbn_runtime.errors import FbnError
from fbn_runtime.evaluation.drawing import save_drawing
from fbn_runtime.head.detections import Detection, Prediction

# A spreadsheet needs the byte-order mark to read UTF-8.
CSV_HEADER = "\N{ZERO WIDTH NO-BREAK SPACE}path,label,confidence,nearest,score,error"


@device_command("predict")
@click.argument("paths", nargs=-1, required=True, type=PATH, metavar="PATH...")
@click.option(
    "--box",
    "boxes",
    multiple=True,
    metavar="LEFT,TOP,RIGHT,BOTTOM",
    callback=parse_boxes,
    help="Name what is in this box of each photo, in pixels. May be repeated.",
)
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, for a spreadsheet.")
@click.option("--draw", "folder", type=PATH, metavar="DIR", help="Save each photo there, with its boxes.")
@keep_option
@crop_option
def predict(
    device: Device,
    paths: tuple[Path, ...],
    boxes: list[Box],
    as_json: bool,
    as_csv: bool,
    folder: Path | None,
    keep: float | None,
    crop: Box | None,
) -> None:
    """Name what each photo shows, or find its objects. Exits 1 at the end if any could not be read."""
    if as_json and as_csv:
        raise click.UsageError("Choose one of --json and --csv.")
    if folder and any(folder.resolve().is_relative_to(path.resolve()) for path in paths):
        raise click.UsageError(f"--draw {folder} is among the photos to predict. Name a folder outside them.")
    images = require_images(paths)
    recognizer = device.open_recognizer(keep, crop)
    finds = bool(boxes) or recognizer.finder.proposes
    if folder and not finds:
        raise FbnError(
            f"{device.model} names whole photos, and has no boxes for --draw. Give --box, or train a detector."
        )
    describe = partial(_csv_lines, boxes=finds) if as_csv else _json_line if as_json else _text_lines
    device.note_absent_gallery()
    if as_csv:
        sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
        echo(CSV_HEADER + ",left,top,right,bottom" * finds)
    total = sum(1 for _ in find_images(paths)) if sys.stderr.isatty() else None
    seen = failed = 0
    queries = (Query(image, [Boxed(image, box) for box in boxes]) for image in images)
    for _, prediction in progress_bar(recognizer.answer(queries), "Predicting", total):
        echo(describe(prediction))
        if folder and prediction.path and prediction.objects is not None:
            save_drawing(Path(prediction.path), prediction.objects, folder)
        seen += 1
        failed += prediction.error is not None
    if not (as_json or as_csv or recognizer.finder.proposes) and recognizer.gallery.classes():
        echo(str(recognizer.expectation()), err=True)
    if failed:
        raise FbnError(f"{failed} of {count(seen, 'image')} could not be read.")


def _text_lines(prediction: Prediction) -> str:
    path = one_line(prediction.path)
    if prediction.error:
        return f"{path}\terror: it {one_line(prediction.error)}"
    return "\n".join(f"{path}\t{line}" for line in [*map(_text, prediction.detections)] or ["(nothing)"])


def _text(found: Detection) -> str:
    box = "\t" + ",".join(f"{edge:.0f}" for edge in found.box) if found.box else ""
    if found.label is not None:
        return f"{shown(found.label)}\t{found.confidence:.0%}{box}"
    nearest = f"nearest: {shown(found.top[0].label)}" if found.top else "no class is enrolled yet"
    return f"unknown\t({nearest}){box}"


def _json_line(prediction: Prediction) -> str:
    return json.dumps(prediction.as_json())


def _csv_lines(prediction: Prediction, boxes: bool) -> str:
    lines = []
    for answer in prediction.detections or [Detection(None, 0.0, ())]:
        nearest, score = answer.top[0] if answer.top else (None, None)
        confidence = None if prediction.error else answer.confidence
        edges = (answer.box or [None] * 4) if boxes else []
        lines.append(_csv([prediction.path, answer.label, confidence, nearest, score, prediction.error, *edges]))
    return "\n".join(lines)


def _csv(values: Iterable[str | float | None]) -> str:
    csv.writer(line := io.StringIO()).writerow(map(_cell, values))
    return line.getvalue().removesuffix("\r\n")


def _cell(value: str | float | None) -> str:
    if isinstance(value, float):
        return f"{value:.4f}"
    text = one_line(value or "")
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
