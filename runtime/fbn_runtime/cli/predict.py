"""`fbn-edge predict`."""

import csv
import io
import json
import sys
from collections.abc import Iterable
from pathlib import Path

import click

from fbn_runtime.cli.options import PATH, Device, crop_option, device_command, json_option, keep_option
from fbn_runtime.console import count, echo, progress_bar
from fbn_runtime.errors import FbnError
from fbn_runtime.folders import find_images, require_images
from fbn_runtime.images import Crop
from fbn_runtime.recognizer import Prediction

# A spreadsheet needs the byte-order mark to read UTF-8.
CSV_HEADER = "\N{ZERO WIDTH NO-BREAK SPACE}path,label,confidence,nearest,score,error"


@device_command("predict")
@click.argument("paths", nargs=-1, required=True, type=PATH, metavar="PATH...")
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, for a spreadsheet.")
@keep_option
@crop_option
def predict(
    device: Device, paths: tuple[Path, ...], as_json: bool, as_csv: bool, keep: float, crop: Crop | None
) -> None:
    """Name what each photo shows, a line a photo. Exits 1 at the end if any could not be read."""
    if as_json and as_csv:
        raise click.UsageError("Choose one of --json and --csv.")
    describe = _csv_line if as_csv else _json_line if as_json else _text_line
    images = require_images(paths)
    recognizer = device.open_recognizer(keep, crop)
    device.note_absent_gallery()
    if as_csv:
        sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
        echo(CSV_HEADER)
    total = sum(1 for _ in find_images(paths)) if sys.stderr.isatty() else None
    seen = failed = 0
    for prediction in progress_bar(recognizer.predict_each(images), "Predicting", total):
        echo(describe(prediction))
        seen += 1
        failed += prediction.error is not None
    if failed:
        raise FbnError(f"{failed} of {count(seen, 'image')} could not be read.")


def _text_line(prediction: Prediction) -> str:
    if prediction.error:
        return f"{prediction.path}\terror: it {prediction.error}"
    if prediction.label is not None:
        return f"{prediction.path}\t{prediction.label}\t{prediction.confidence:.0%}"
    nearest = f"nearest: {prediction.top[0].label}" if prediction.top else "no class is enrolled yet"
    return f"{prediction.path}\tunknown\t({nearest})"


def _json_line(prediction: Prediction) -> str:
    return json.dumps(prediction.as_json())


def _csv_line(prediction: Prediction) -> str:
    nearest, score = prediction.top[0] if prediction.top else (None, None)
    confidence = None if prediction.error else prediction.confidence
    return _csv([prediction.path, prediction.label, confidence, nearest, score, prediction.error])


def _csv(values: Iterable[str | float | None]) -> str:
    csv.writer(line := io.StringIO()).writerow(map(_cell, values))
    return line.getvalue().removesuffix("\r\n")


def _cell(value: str | float | None) -> str | None:
    if isinstance(value, float):
        return f"{value:.4f}"
    is_formula = value and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value
