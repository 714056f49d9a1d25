"""`fbn-train`."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from fbn_runtime.console import Command, count, progress_bar, quietly
from fbn_runtime.data.datasets import has_boxes
from fbn_runtime.errors import FbnError
from fbn_runtime.preprocessing import MAX_SIZE
from fbn_training.recipe import (
    BACKBONES,
    DEFAULT_FUSION,
    FUSION_RATES,
    LAYOUTS,
    MIN_SIZE,
    TRANSFORM_SETS,
    DetectorRecipe,
    Recipe,
)

FILE = click.Path(dir_okay=False, path_type=Path)
TUNING_ONLY, ANY_RUN = {"source", "shots", "fusion", "rate"}, {"data", "seed", "out"}


@click.command(cls=Command)
@click.option(
    "--data",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="A folder of photos for each class, with or without train/ and test/ above them. "
    "COCO or YOLO boxes train a detector.",
)
@click.option(
    "--arch",
    type=click.Choice(LAYOUTS | BACKBONES),
    help=f"The network.  [default: {Recipe.arch}; for a detector {DetectorRecipe.arch}]",
)
@click.option(
    "--transforms",
    type=click.Choice(TRANSFORM_SETS),
    help=f"The copies in each filter bank; none gives a plain network.  [default: {Recipe.transforms}]",
)
@click.option(
    "--size",
    type=click.IntRange(MIN_SIZE, MAX_SIZE),
    metavar="PIXELS",
    help=f"The side of the square that photos are resized to.  "
    f"[default: {Recipe.size}; for a detector {DetectorRecipe.size}]",
)
@click.option("--epochs", type=click.IntRange(1), metavar="N", help="[default: from the number of photos]")
@click.option(
    "--implanting/--no-implanting",
    default=None,
    help="End with episodes that blend pairs of classes into synthetic ones.  [default: only for a detector]",
)
@click.option("--teacher", metavar="timm:NAME", help="A pretrained network to distil into this one.")
@click.option(
    "--unlabelled",
    multiple=True,
    type=click.Path(path_type=Path),
    metavar="PATH",
    help="Photos, a video or a folder of either, for the teacher to be distilled on too. May be repeated.",
)
@click.option("--seed", type=click.IntRange(0), metavar="N", help=f"[default: {Recipe.seed}]")
@click.option("--recipe", "recipe_file", type=FILE, help="A TOML file of settings. Options override it.")
@click.option("--out", type=FILE, help="The checkpoint.  [default: model.safetensors, or NAME.tuned.safetensors]")
@click.option("--resume", is_flag=True, help="Go on with a run that was stopped, with its settings.")
@click.option("--from", "source", type=FILE, help="Instead of training afresh, tune this checkpoint on --shots.")
@click.option("--shots", type=click.Path(path_type=Path), help="Class folders, boxes, or a gallery to read.")
@click.option(
    "--fusion",
    type=click.Choice(FUSION_RATES),
    default=DEFAULT_FUSION,
    show_default=True,
    help="What holds tuning back.",
)
@click.option(
    "--rate",
    type=click.FloatRange(0, 1, min_open=True),
    metavar="SHARE",
    help="How much a step of tuning changes a layer.  [default: from --fusion]",
)
@click.version_option(package_name="fbn")
@click.pass_context
def main(context: click.Context, **options: Any) -> None:
    """Train a filter-bank network on class folders, or a detector on boxes, for fbn-export to deploy.

    With --from, tune a trained one on the shots of new classes. That needs no base photos; if --data has them,
    the base classes are fitted to them again.
    """
    tuning = options["source"] is not None
    wanted = ANY_RUN | (TUNING_ONLY if tuning else options.keys() - TUNING_ONLY)
    for option in context.command.params:
        if option.name not in wanted and context.get_parameter_source(option.name or "") is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{option.opts[0]} {'does not go with' if tuning else 'needs'} --from.")
    if not options["shots" if tuning else "data"]:
        raise click.UsageError("Give --data to train, or --from and --shots to tune.")
    (_tune if tuning else _train)(**{name: options[name] for name in wanted})


def _tune(
    source: Path, shots: Path, fusion: str, rate: float | None, data: Path | None, seed: int | None, out: Path | None
) -> None:
    from fbn_training.tuning import tune

    out = out or source.with_suffix(".tuned.safetensors")
    tuned = tune(source, shots, out, fusion, rate, seed or 0, data, progress_bar)
    click.echo(
        f"Tuned on {count(tuned.shots, 'shot')} of {count(tuned.classes, 'class')}; "
        f"the last layers moved by {tuned.drift:.1%}."
    )
    if tuned.base_accuracy:
        click.echo("Accuracy on the checkpoint's base photos: {:.1%} before, {:.1%} after".format(*tuned.base_accuracy))
    click.echo(f"Wrote {out}")


def _train(
    data: Path, recipe_file: Path | None, out: Path | None, resume: bool, unlabelled: tuple[Path, ...], **options: Any
) -> None:
    out = out or Path("model.safetensors")
    kind = DetectorRecipe if has_boxes(data) else Recipe
    settings = {key: value for key, value in options.items() if value is not None}
    if kind is DetectorRecipe and (
        odd := [*(settings.keys() & {"transforms", "teacher"}), *["unlabelled"] * len(unlabelled)]
    ):
        raise click.UsageError(f"{data} holds boxes, which train a detector, and --{odd[0]} does not go with that.")
    recipe = kind.load(recipe_file) if recipe_file else None

    import torch

    from fbn_training.distributed import init_distributed
    from fbn_training.loop.run import EarlierRun
    from fbn_training.training import train

    earlier = EarlierRun.find(out) if resume else None
    recipe = replace(recipe or (earlier.recipe if earlier and type(earlier.recipe) is kind else kind()), **settings)
    try:
        with init_distributed() as world:
            if not world.is_primary:
                logging.getLogger("fbn").setLevel(logging.ERROR)
            elif resume and not earlier:
                click.echo(f"No run has been saved for {out}, so this one starts from the beginning.", err=True)
            progress = progress_bar if world.is_primary else quietly
            result = train(data, recipe, out, earlier, progress, world, unlabelled)
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise FbnError(
            f"Out of memory at {recipe.size} px and {recipe.batch_size} photos a step. "
            "Lower --size, or batch_size in a recipe."
        ) from error
    if result:
        click.echo(
            f"{result.measure} on {result.photos} {result.split} photos: "
            f"{result.mean:.1%} (the mean of {count(result.classes, 'class')})"
        )
    if world.is_primary and (not earlier or earlier.state):
        click.echo(f"Wrote {out}")
