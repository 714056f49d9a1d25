"""`fbn-bench ablation`: one recipe, with its transforms or its instance loss changed one at a time."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from fbn_benchmarks.fscil.cli import backend_option, data_option, draws_option, validate_option
from fbn_benchmarks.fscil.protocol import Protocol
from fbn_benchmarks.results import results_file, table, write_json
from fbn_runtime.backends import open_backend
from fbn_runtime.cli.options import PATH
from fbn_runtime.console import Command, echo, progress_bar
from fbn_training.recipe import Recipe

TRANSFORMS = ("none", "mirror", "rot2", "rot4", "rot8")
GAMMAS = (0, 0.1, 1)
EQUAL_PARAMETERS = "none-equal-parameters"
VARIANTS = (*TRANSFORMS, EQUAL_PARAMETERS, *(f"gamma-{gamma}" for gamma in GAMMAS))
HEADS = ("fbn", "mean prototypes", "tuned prototypes")
COLUMNS = ("parameters", "multiply_adds", "last", "average", "new", "drop")


@click.command(cls=Command, context_settings={"show_default": True})
@data_option
@click.option("--recipe", "recipe_file", type=PATH, required=True, help="The recipe that is varied.")
@click.option("--only", type=click.Choice(VARIANTS), multiple=True, help="Run just this variant; may be repeated.")
@click.option("--work", type=PATH, default="ablation", help="A folder for each variant's checkpoint and figures.")
@validate_option
@backend_option
@draws_option
@click.option("--out", type=results_file, metavar="FILE", default="ablation.json")
def ablation(
    data: Path,
    recipe_file: Path,
    only: tuple[str, ...],
    work: Path,
    validate: bool,
    backend: str,
    draws: int,
    out: Path,
) -> None:
    """Train and measure variants of a recipe. A run that was stopped goes on when the same command is given again.

    The sets of transforms keep the recipe's arithmetic. none-equal-parameters is a plain network with the recipe's
    number of parameters, and gamma weighs the instance loss.
    """
    recipes = variants(Recipe.load(recipe_file))
    protocol = Protocol.validation(data) if validate else Protocol.read(data)
    common = {"data": data.resolve().name, "validation": validate}
    rows, measured = {}, {}
    for name in only or VARIANTS:
        twin = next(other for other in VARIANTS if recipes[other] == recipes[name])  # which is trained only once
        if twin not in measured:
            echo(f"Variant {name}", err=True)
            measured[twin] = _measure(protocol, recipes[name], work / f"{twin}.safetensors", backend, draws, common)
        rows[name] = measured[twin]
    for head in HEADS:
        echo(table(f"{head}, mean of draws", {name: row | row["heads"][head] for name, row in rows.items()}, COLUMNS))
    write_json(out, common | {"variants": rows})


def variants(recipe: Recipe) -> dict[str, Recipe]:
    """By name, as in `VARIANTS`."""
    recipes = {name: replace(recipe, transforms=name) for name in TRANSFORMS}
    # Parameters grow with the square of the width, and banks share them among their copies.
    narrow = max(round(recipe.width / math.sqrt(len(recipe.matrices()) or 1)), 1)
    recipes[EQUAL_PARAMETERS] = replace(recipe, transforms="none", width=narrow)
    return recipes | {f"gamma-{gamma}": replace(recipe, gamma=gamma) for gamma in GAMMAS}


def _measure(
    protocol: Protocol, recipe: Recipe, checkpoint: Path, backend: str, draws: int, common: dict[str, Any]
) -> dict[str, Any]:
    import torch

    from fbn_benchmarks.costs import costs
    from fbn_benchmarks.fscil.run import Run
    from fbn_benchmarks.timed_training import timed_training
    from fbn_export.bundling import make_bundle
    from fbn_training.models.resnet import Architecture

    training = timed_training(protocol.base, recipe, checkpoint, progress_bar)
    bundle, kept = make_bundle(str(checkpoint)).bundle, checkpoint.with_suffix(".json")
    asked = common | {"model_id": bundle.model_id, "draws_asked": draws}
    if kept.exists() and asked.items() <= (results := json.loads(kept.read_bytes())).items():
        return results
    example = torch.zeros(1, recipe.size, recipe.size, 3, dtype=torch.uint8)
    results = asked | costs(Architecture.of(recipe).build(), example)._asdict() | {"training": training}
    results |= Run(protocol, bundle, open_backend(backend, bundle), progress_bar).measure(None, draws)
    write_json(kept, results)
    return results
