"""`fbn-edge list`, `rename` and `remove`. None of them runs the model."""

import json
from dataclasses import asdict

import click

from fbn_runtime.cli.hints import undo_hint
from fbn_runtime.cli.options import Device, device_command, json_option
from fbn_runtime.console import count, echo, one_line
from fbn_runtime.data.names import NOT_THIS, shown


def chosen(name: str | None, unknown: bool) -> str | None:
    """The class, or `NOT_THIS` for --unknown."""
    if unknown and name is not None:
        raise click.UsageError("Give a class or --unknown, not both.")
    return NOT_THIS if unknown else name


def tally(shots: dict[str, int]) -> str:
    """From the number of shots of each class, and of `NOT_THIS`."""
    named = [number for name, number in shots.items() if name != NOT_THIS]
    parts = [f"{count(sum(named), 'shot')} of {count(len(named), 'class')}"] if named else []
    parts += [f"{count(strangers, 'shot')} of {shown(NOT_THIS)}"] if (strangers := shots.get(NOT_THIS)) else []
    return " and ".join(parts) or "no shots"


@device_command("list")
@click.argument("name", required=False)
@click.option("--unknown", is_flag=True, help='Show the shots of "Not this".')
@json_option
def list_classes(device: Device, name: str | None, unknown: bool, as_json: bool) -> None:
    """Show the classes; or with NAME, the shots of one."""
    name, gallery = chosen(name, unknown), device.open_gallery()
    if name is None:
        classes = gallery.classes()
        records = [asdict(info) for info in classes]
        lines = [f"{info.shots:5}  {'yes' if info.base else '':4}  {shown(info.name)}" for info in classes]
        lines = ["shots  base  class", *lines] if lines else ["There are no classes yet. Enrol one."]
        if strangers := gallery.shots(NOT_THIS):
            lines.append(f"{shown(NOT_THIS)} has {count(len(strangers), 'shot')}: `fbn-edge list --unknown`.")
    else:
        shots = gallery.shots(name if unknown else gallery.existing(name))
        records = [asdict(shot) for shot in shots]
        lines = [f"{shot.id}  {shot.source or ''}" for shot in shots] or [f"{shown(name)} has no enrolled shots."]
    echo(json.dumps(records) if as_json else "\n".join(map(one_line, lines)))


@device_command("rename")
@click.argument("old")
@click.argument("new")
@click.option("--merge", is_flag=True, help="If NEW is a class already, join the two.")
def rename(device: Device, old: str, new: str, merge: bool) -> None:
    """Give a class, base or enrolled, another name."""
    change = device.open_gallery().rename(old, new, merge=merge)
    echo(f"{old} is now {new}. {undo_hint(change)}" if change else f"{old} has that name already.")


@device_command("remove")
@click.argument("name", required=False)
@click.option("--unknown", is_flag=True, help='Remove the shots of "Not this", in place of a class.')
@click.option(
    "--shot", "shots", multiple=True, metavar="SHOT", help="Remove only this shot: its id, path or file name."
)
def remove(device: Device, name: str | None, unknown: bool, shots: tuple[str, ...]) -> None:
    """Remove a class, base or enrolled, or some of its shots."""
    if (name := chosen(name, unknown)) is None:
        raise click.UsageError("Missing argument 'NAME'.")
    gallery = device.open_gallery()
    if shots:
        photos = {gallery.find_shot(name, shot) for shot in shots}
        echo(f"Removed {count(len(photos), 'shot')} of {shown(name)}. {undo_hint(gallery.remove_shots(name, photos))}")
    else:
        echo(f"Removed {shown(name)}. {undo_hint(gallery.remove(name))}")
