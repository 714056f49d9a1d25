"""`fbn-edge pack` and `import`."""

import json
from pathlib import Path

import click

from fbn_runtime.cli.hints import undo_hint
from fbn_runtime.cli.manage import tally
from fbn_runtime.cli.options import PATH, Device, device_command, json_option
from fbn_runtime.console import count, echo, progress_bar
from fbn_runtime.data.names import NOT_THIS, as_label, shown
from fbn_runtime.packs import import_packs, write_pack


@device_command("pack")
@click.option("--class", "names", multiple=True, metavar="NAME", help="Pack only this class. May be repeated.")
@click.option("--unknown", is_flag=True, help='Pack only the shots of "Not this", and of any --class.')
@click.option("--out", type=PATH, required=True, metavar="FILE", help="The pack to write, such as reef.pack.")
def pack(device: Device, names: tuple[str, ...], unknown: bool, out: Path) -> None:
    """Write enrolled classes and their shots to a file, for other devices to import."""
    shots = write_pack(device.open_gallery(), out, (*names, NOT_THIS) if unknown else names)
    echo(f"Packed {tally(shots)} into {out}.")


@device_command("import")
@click.argument("files", nargs=-1, required=True, type=PATH, metavar="FILE...")
@json_option
def import_(device: Device, files: tuple[Path, ...], as_json: bool) -> None:
    """Add the classes of packs to the gallery, whichever model they were made with."""
    classes = import_packs(device.open_recognizer(), files, progress_bar)
    for imported in classes:
        known = f", {imported.duplicates} here already" if imported.duplicates else ""
        line = f"{shown(imported.name)}: {count(imported.added, 'shot')} added{known}."
        record = {"name": as_label(imported.name), "added": imported.added, "duplicates": imported.duplicates}
        echo(json.dumps(record) if as_json else line)
    echo(undo_hint(classes[0].change if classes else None), err=as_json)
