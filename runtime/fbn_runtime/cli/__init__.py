"""`fbn-edge`: the device's command."""

import click

from fbn_runtime.cli.doctor import doctor
from fbn_runtime.cli.enroll import enroll
from fbn_runtime.cli.evaluate import evaluate
from fbn_runtime.cli.history import backup, history, purge, redo, restore, undo
from fbn_runtime.cli.manage import list_classes, remove, rename
from fbn_runtime.cli.predict import predict
from fbn_runtime.cli.serve import serve
from fbn_runtime.cli.share import import_, pack
from fbn_runtime.cli.watch import watch

COMMANDS = [enroll, predict, evaluate, list_classes, rename, remove, pack, import_, watch, serve, doctor]
COMMANDS += [history, undo, redo, purge, backup, restore]


@click.group(commands=COMMANDS)
@click.version_option(package_name="fbn")
def main() -> None:
    """Teach a model new classes from a few photos, and recognise them."""
