"""`fbn-bench detection`."""

from pathlib import Path

import click

from fbn_benchmarks.detection.protocol import Protocol
from fbn_benchmarks.results import results_file, table, write_json
from fbn_runtime.cli.options import PATH
from fbn_runtime.console import Command, echo, progress_bar
from fbn_training.recipe import DETECTOR_RATE, DetectorRecipe

RESULTS = Path("benchmarks/results/detection.json")
COLUMNS = ("base_ap50", "new_ap50", "new_ap50_deviation", "base_ap", "new_ap")


@click.command(cls=Command, context_settings={"show_default": True})
@click.option("--data", type=PATH, required=True, help="COCO or YOLO boxes, with a test or validation split.")
@click.option("--recipe", "recipe_file", type=PATH, help="For the base session.  [default: as fbn-train's]")
@click.option(
    "--checkpoint", type=PATH, help="Where that network is kept.  [default: build/detection/DATA.safetensors]"
)
@click.option("--new", multiple=True, metavar="NAME", help="A new class.  [default: VOC's, or the last quarter]")
@click.option("--sessions", type=click.IntRange(1), help="[default: one for each new class, and at most 10]")
@click.option("--shots", type=click.IntRange(1), multiple=True, default=(5, 10), help="Boxes a class; may be repeated.")
@click.option("--draws", type=click.IntRange(1), default=3, help="Random choices of the shots.")
@click.option("--validate", is_flag=True, help="For choosing settings: score on the validation split.")
@click.option("--rate", type=click.FloatRange(0, 1, min_open=True), help="Of both kinds of tuning, with --validate.")
@click.option(
    "--out", type=results_file, metavar="FILE", help=f"The JSON.  [default: {RESULTS}, or none with --validate]"
)
def detection(
    data: Path,
    recipe_file: Path | None,
    checkpoint: Path | None,
    new: tuple[str, ...],
    sessions: int | None,
    shots: tuple[int, ...],
    draws: int,
    validate: bool,
    rate: float | None,
    out: Path | None,
) -> None:
    """Train a detector on the base classes, then learn new ones from a few boxes, by four methods.

    Training that was stopped goes on when the same command is given again.
    """
    from fbn_benchmarks.detection.run import measure
    from fbn_benchmarks.timed_training import timed_training
    from fbn_training.checkpoint import Checkpoint
    from fbn_training.distributed import ONE_PROCESS

    if rate and not validate:
        raise click.UsageError("--rate needs --validate: rates are not chosen on test photos.")
    name, rate = data.resolve().name, rate or DETECTOR_RATE
    protocol = Protocol.read(data, new, sessions, validate)
    recipe = DetectorRecipe.load(recipe_file) if recipe_file else DetectorRecipe()
    path = checkpoint or Path(f"build/detection/{name}.safetensors")
    training = timed_training(protocol.base, recipe, path, progress_bar)
    trained = Checkpoint.load(path)
    trained.detector.to(ONE_PROCESS.device)
    rows = measure(protocol, trained, shots, draws, rate, progress_bar)

    echo(f"{name}, {protocol.split} split. Base AP50 before any new class: {rows[0]['base_ap50_at_first']:.2f}")
    echo(table("", {"{method}, {shots} shots".format(**row): row for row in rows}, COLUMNS))
    if out or not validate:
        run = {"dataset": name, "split": protocol.split, "sessions": protocol.sessions, "draws": draws, "rate": rate}
        write_json(out or RESULTS, [row | run | {"training": training} for row in rows])
