"""`fbn-edge enroll`."""

import json
from collections.abc import Iterator
from pathlib import Path

import click

from fbn_runtime.cli.options import PATH, Device, crop_option, device_command, json_option
from fbn_runtime.console import count, echo
from fbn_runtime.enrolment import Enrolment
from fbn_runtime.errors import FbnError
from fbn_runtime.folders import class_folders, require_images
from fbn_runtime.images import Crop


@device_command("enroll")
@click.option("--class", "name", metavar="NAME", help="The class. Without it, each sub-folder is a class.")
@click.option("--images", multiple=True, type=PATH, metavar="PATH...", help="Photos, or folders of them.")
@click.argument("more", nargs=-1, type=PATH, metavar="")  # an option cannot take a list
@click.option("--dry-run", is_flag=True, help="Print the same report, and change nothing.")
@crop_option
@json_option
def enroll(
    device: Device,
    name: str | None,
    images: tuple[Path, ...],
    more: tuple[Path, ...],
    dry_run: bool,
    crop: Crop | None,
    as_json: bool,
) -> None:
    """Teach a new class from a few photos, or add photos to any class."""
    paths = [*images, *more]
    if not paths:
        raise click.UsageError("Missing option '--images'.")
    classes = _subfolders(paths) if name is None else {name: list(require_images(paths))}
    reports = device.open_recognizer(crop=crop).enroll_classes(classes, dry_run=dry_run)
    for report in reports:
        echo(json.dumps(report.as_json()) if as_json else "\n".join(_describe(report)))
    if dry_run:
        echo("This was a dry run: nothing was changed.", err=True)


def _subfolders(paths: list[Path]) -> dict[str, list[Path]]:
    classes: dict[str, list[Path]] = {}
    for path in paths:
        try:
            folders = class_folders(path)
        except FbnError as error:
            raise FbnError(f"{error} To enrol one class, give --class NAME.") from error
        for name, images in folders.items():
            classes.setdefault(name, []).extend(images)
    return classes


def _describe(report: Enrolment) -> Iterator[str]:
    yield f"{report.name}: {count(len(report.taken), 'shot')} taken, {report.shots} in all."
    for source in report.duplicates:
        yield f"  Duplicate: {source} is in this class already."
    for source, reason in report.skipped:
        yield f"  Skipped: {source} {reason}."
    for source, other in report.shared:
        yield f"  Check: {source} is also a shot of {other}."
    for source in report.outliers:
        yield f"  Check: {source} disagrees with the other shots. `fbn-edge remove --shot` takes it out."
    if report.nearest:
        yield f"  Most likely to be confused with: {report.nearest.label} (score {report.nearest.score:.2f})."
