"""`fbn-edge history`, `undo`, `redo`, `purge`, `backup` and `restore`. None of them needs a model."""

import json
import sys
from pathlib import Path

import click

from fbn_runtime.cli.hints import hint, undo_hint
from fbn_runtime.cli.manage import tally
from fbn_runtime.cli.options import PATH, Device, device_command, json_option
from fbn_runtime.console import count, echo, one_line
from fbn_runtime.data.names import NOT_THIS
from fbn_runtime.gallery import Gallery
from fbn_runtime.gallery.backup import restore_backup, write_backup

number_argument = click.argument("number", type=click.IntRange(1), required=False)


@device_command("history")
@json_option
def history(device: Device, as_json: bool) -> None:
    """Show the changes that can be undone, and those that can be redone."""
    gallery = Gallery(device.gallery)
    changes, undone = gallery.changes(), gallery.undone()
    if as_json:
        return echo(json.dumps({"changes": [c._asdict() for c in changes], "undone": [c._asdict() for c in undone]}))
    for title, group in (("To undo, from the top:", changes), ("To redo:", undone)):
        if group:
            echo("\n".join([title, *(f"{number:5}  {one_line(summary)}" for number, summary in group)]))
    if not changes and not undone:
        echo(f"There is nothing to undo or redo in {device.gallery}.")


@device_command("undo")
@number_argument
def undo(device: Device, number: int | None) -> None:
    """Take back the last change to the gallery. Repeat it to go further back.

    With NUMBER, which each change prints, refuse if another change has come since.
    """
    gallery = Gallery(device.gallery)
    number = number or next((change.number for change in gallery.changes()), None)
    echo(f"Undone: {gallery.undo(number)}. {hint('redo', str(number))} brings it back.")


@device_command("redo")
@number_argument
def redo(device: Device, number: int | None) -> None:
    """Bring back the change that was undone last, or the change NUMBER. An enrolment can be brought back later too."""
    change = Gallery(device.gallery).redo(number)
    echo(
        f"Redone: {change.summary}. {undo_hint(change)}" if change else "The gallery has all those shots again already."
    )


@device_command("purge")
@click.option("--yes", is_flag=True, help="Do not ask first. It asks only on a terminal.")
def purge(device: Device, yes: bool) -> None:
    """Erase all removed and undone photos from the gallery's file, with the history that could bring them back."""
    if not yes and sys.stdin.isatty():
        click.confirm("No change so far can be undone or redone after this. Go on?", abort=True, err=True)
    photos = Gallery(device.gallery).purge()
    echo(f"Erased {count(photos, 'photo')} and the history from {device.gallery}.")
    echo("Backups, packs and sightings keep their own copies.")


@device_command("backup")
@click.argument("file", type=PATH)
def backup(device: Device, file: Path) -> None:
    """Write a checked copy of the gallery to FILE. It is safe while other commands run."""
    write_backup(Gallery(device.gallery), file)
    echo(f"Wrote {file}: {_contents(file)}. {hint('restore', str(file))} brings it back.")


@device_command("restore")
@click.argument("file", type=PATH)
def restore(device: Device, file: Path) -> None:
    """Put the gallery back as it is in the backup FILE. It is safe while other commands run."""
    change, aside, is_copy = restore_backup(Gallery(device.gallery), file)
    if not (change or is_copy):
        return echo(f"{device.gallery} is as {file} has it already.")
    echo(f"Restored {_contents(device.gallery)} from {file}. {undo_hint(change) if change else ''}".strip())
    if aside:
        echo(f"The damaged gallery is now {aside}.")


def _contents(path: Path) -> str:
    gallery = Gallery(path)
    shots = {name: len(photos) for name, photos in gallery.photos_by_class().items()}
    return tally(shots | {NOT_THIS: len(gallery.shots(NOT_THIS))})
