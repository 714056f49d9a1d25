"""Commands that a message suggests, spelt out so that they can be pasted."""

import shlex

import click
from click.core import ParameterSource

from fbn_runtime.gallery import Change


def hint(command: str, *words: str) -> str:
    """With the running command's --gallery, and its --model if this one needs a model."""
    context, options = click.get_current_context(), []
    for name in ("model", "gallery") if command == "remove" else ("gallery",):
        if context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
            options += [f"--{name}", str(context.params[name])]
    return f"`{shlex.join(['fbn-edge', command, *options, *words])}`"


def undo_hint(change: Change | None) -> str:
    return f"{hint('undo', str(change.number))} takes this back." if change else "Nothing was changed."
