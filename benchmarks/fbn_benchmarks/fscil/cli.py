"""`fbn-bench fscil`, and the options that it shares with other commands."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from fbn_benchmarks.fscil import report
from fbn_benchmarks.fscil.protocol import Protocol
from fbn_benchmarks.results import results_file, write_json
from fbn_runtime.backends import CHOICES, open_backend
from fbn_runtime.cli.options import PATH
from fbn_runtime.console import Command, echo, progress_bar
from fbn_runtime.head.fitting import fit_base
from fbn_training.recipe import TIMM, Recipe

data_option = click.option("--data", type=PATH, required=True, help="A folder with train/, test/ and sessions/.")
backend_option = click.option("--backend", type=click.Choice(CHOICES), default="auto", envvar="FBN_BACKEND")
draws_option = click.option("--draws", type=click.IntRange(1), default=20, help="Random choices of the shots.")
validate_option = click.option(
    "--validate", is_flag=True, help="For choosing settings: use no test photo and no new class."
)


@click.command(cls=Command, context_settings={"show_default": True})
@data_option
@click.option("--model", default="model.fbn", envvar="FBN_MODEL", help="A bundle, a checkpoint or timm:NAME.")
@click.option("--recipe", "recipe_file", type=PATH, help="Instead, train by this recipe on the base session.")
@click.option("--checkpoint", type=PATH, help="Where that network is kept.  [default: beside the JSON]")
@validate_option
@backend_option
@click.option("--shots", type=click.IntRange(1), help="Photos of a new class in a draw.  [default: as listed, or 5]")
@draws_option
@click.option(
    "--out",
    type=results_file,
    metavar="FILE",
    default="fscil.json",
    help="The JSON. The plot goes beside it, as a PNG.",
)
def fscil(
    data: Path,
    model: str,
    recipe_file: Path | None,
    checkpoint: Path | None,
    validate: bool,
    backend: str,
    shots: int | None,
    draws: int,
    out: Path,
) -> None:
    """Accuracy as classes are enrolled session by session, beside simpler heads on the same features.

    A run by a recipe that was stopped goes on when the same command is given again.
    """
    from fbn_benchmarks.fscil.run import Run
    from fbn_export.bundling import make_bundle

    if recipe_file and click.get_current_context().get_parameter_source("model") is ParameterSource.COMMANDLINE:
        raise click.UsageError("Give --model or --recipe, not both.")
    if checkpoint and not recipe_file:
        raise click.UsageError("--checkpoint needs --recipe. To measure a finished checkpoint, give it as --model.")

    results: dict[str, Any] = {"data": data.resolve().name, "validation": validate}
    if recipe_file:
        from fbn_benchmarks.timed_training import timed_training

        recipe, checkpoint = Recipe.load(recipe_file), checkpoint or out.with_suffix(".safetensors")
        protocol = Protocol.validation(data) if validate else Protocol.read(data)
        results["training"] = timed_training(protocol.base, recipe, checkpoint, progress_bar)
        bundle = make_bundle(str(checkpoint)).bundle  # exported in memory, so it runs as it would be deployed
    else:
        bundle = make_bundle(model).bundle
        protocol = Protocol.validation(data) if validate else Protocol.read(data, bundle.base_classes)
        if model.startswith(TIMM):  # it gets the head that `fbn-export --base` would fit to the base session
            embed = open_backend(backend, bundle).embed
            bundle = replace(bundle, base=fit_base(embed, bundle.preprocessing, protocol.base, progress=progress_bar))
    results |= Run(protocol, bundle, open_backend(backend, bundle), progress_bar).measure(shots, draws)
    echo("\n".join(report.describe(results)))
    write_json(out, results)
    report.plot(results, out.with_suffix(".png"))
