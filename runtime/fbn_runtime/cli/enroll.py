"""`fbn-edge enroll`."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import click

from fbn_runtime.cli.hints import hint, undo_hint
from fbn_runtime.cli.manage import chosen
from fbn_runtime.cli.options import PATH, Device, crop_option, device_command, json_option, parse_region
from fbn_runtime.console import count, echo, one_line
from fbn_runtime.data.boxes import Box
from fbn_runtime.data.crops import Boxed
from fbn_runtime.data.datasets import boxes_for, has_boxes, read_scenes
from fbn_runtime.data.folders import class_folders, require_images
from fbn_runtime.data.names import NOT_THIS, class_name, shown
from fbn_runtime.errors import FbnError
from fbn_runtime.gallery.enrolment import Enrolment


@device_command("enroll")
@click.option("--class", "name", metavar="NAME", help="The class. Without it, each sub-folder is a class.")
@click.option("--unknown", is_flag=True, help='"Not this": the photos show what must get no label.')
@click.option("--images", multiple=True, type=PATH, metavar="PATH...", help="Photos, folders, or labelled boxes.")
@click.argument("more", nargs=-1, type=PATH, metavar="")  # an option cannot take a list
@click.option("--box", metavar="LEFT,TOP,RIGHT,BOTTOM", callback=parse_region, help="Where the object is, in pixels.")
@click.option("--dry-run", is_flag=True, help="Print the same report, and change nothing.")
@crop_option
@json_option
def enroll(
    device: Device,
    name: str | None,
    unknown: bool,
    images: tuple[Path, ...],
    more: tuple[Path, ...],
    box: Box | None,
    dry_run: bool,
    crop: Box | None,
    as_json: bool,
) -> None:
    """Teach a new class from a few photos, or add photos to any class."""
    paths = [*images, *more]
    if not paths:
        raise click.UsageError("Missing option '--images'.")
    classes = _classes(paths, chosen(name, unknown), box)
    reports = device.open_recognizer(crop=crop).enroll_classes(classes, dry_run=dry_run)
    for report in reports:
        echo(json.dumps(report.as_json()) if as_json else "\n".join(map(one_line, _describe(report))))
    if not as_json:
        for line in _notices(reports):
            echo(one_line(line))
    change = next((report.change for report in reports if report.change), None)
    echo("This was a dry run: nothing was changed." if dry_run else undo_hint(change), err=True)


def _classes(paths: list[Path], name: str | None, box: Box | None) -> dict[str, list[Path | Boxed]]:
    classes: dict[str, list[Path | Boxed]] = {}
    plain = [path for path in paths if not has_boxes(path)]
    if box and (name is None or plain != paths):
        raise click.UsageError("--box goes with --class or --unknown, and with photos that have no boxes of their own.")
    for path in paths:
        if path not in plain:
            for label, shot in _given_boxes(path, name):
                classes.setdefault(label, []).append(shot)
        elif name is None:
            for label, images in _subfolders(path).items():
                classes.setdefault(label, []).extend(_shots(images, None))
    if plain and name is not None:
        classes.setdefault(name, []).extend(_shots(require_images(plain), box))
    return classes


def _shots(photos: Iterable[Path], box: Box | None) -> Iterator[Path | Boxed]:
    for photo in photos:
        if box:
            yield Boxed(photo, box)
        elif given := boxes_for(photo):
            yield from (Boxed(photo, each, shares=True) for each in given)
        else:
            yield photo


def _subfolders(path: Path) -> dict[str, list[Path]]:
    try:
        return class_folders(path)
    except FbnError as error:
        raise FbnError(f"{error} To enrol one class, give --class NAME.") from error


def _given_boxes(path: Path, name: str | None) -> list[tuple[str, Boxed]]:
    """Those of every class, or of the class `name`. If there is only one class, it takes that name."""
    scenes = read_scenes(path, numbered=name is not None).scenes
    shots = [(label, Boxed(scene.path, box, shares=True)) for scene in scenes for label, box in scene.labels]
    labels = list(dict.fromkeys(label for label, _ in shots))
    if not labels:
        raise FbnError(f"{path} has label files, but no box. Nothing was changed.")
    if name is None:
        return shots
    if name == NOT_THIS:
        return [(name, shot) for _, shot in shots]
    if len(labels) > 1 and class_name(name) not in labels:
        raise FbnError(f"{path} has no box of {name!r}; its classes are {', '.join(labels)}. Nothing was changed.")
    return [(name, shot) for label, shot in shots if len(labels) == 1 or label == class_name(name)]


def _describe(report: Enrolment) -> Iterator[str]:
    yield f"{shown(report.name)}: {count(len(report.taken), 'shot')} taken, {report.shots} in all."
    for source in report.duplicates:
        yield f"  Duplicate: {source} is in this class already."
    for source, reason in report.skipped:
        yield f"  Skipped: {source} {reason}."
    for source, other in report.shared:
        yield f"  Check: {source} is also a shot of {shown(other)}."
    ids = dict(zip(report.taken, report.ids, strict=True))
    for source in report.outliers:
        removal = hint("remove", "--shot", ids[source][:8], *["--"] * report.name.startswith("-"), report.name)
        yield f"  Check: {source} disagrees with the other shots. {removal} takes it out."
    if report.nearest:
        yield f"  Most likely to be confused with: {report.nearest.label} (score {report.nearest.score:.2f})."


def _notices(reports: list[Enrolment]) -> Iterator[str]:
    """Each once, with the classes that it is about unless that is all of them."""
    for notice in dict.fromkeys(notice for report in reports for notice in report.notices):
        names = [report.name for report in reports if notice in report.notices]
        yield f"Note: {notice}" if len(names) == len(reports) else f"Note on {', '.join(names)}: {notice}"
