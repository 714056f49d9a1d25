"""`fbn-bench mnist`."""

from importlib import import_module
from pathlib import Path

import click

from fbn_benchmarks.results import results_file, table, write_json
from fbn_runtime.cli.options import PATH
from fbn_runtime.console import Command, echo, progress_bar

TESTS = ("scaled", "flipped", "rotated")
COLUMNS = ("accuracy", "upright", "parameters", "multiply_adds")


@click.command(cls=Command, context_settings={"show_default": True})
@click.option("--data", type=PATH, required=True, help="A folder with MNIST's four IDX files, gzipped or not.")
@click.option("--only", type=click.Choice(TESTS), multiple=True, help="Run just this test; may be repeated.")
@click.option("--epochs", type=click.IntRange(1), default=3)
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0)
@click.option("--validate", is_flag=True, help="For choosing settings: test on the last sixth of the training digits.")
@click.option(
    "--out",
    type=results_file,
    metavar="FILE",
    default="mnist.json",
    help="The JSON. A t-SNE picture goes beside it, as a PNG.",
)
def mnist(data: Path, only: tuple[str, ...], epochs: int, seed: int, validate: bool, out: Path) -> None:
    """Train on upright digits and test on scaled, flipped and rotated ones, with filter banks and without."""
    from fbn_benchmarks.mnist.digits import Digits
    from fbn_benchmarks.mnist.run import draw, run
    from fbn_runtime.evaluation.plots import save

    import_module("sklearn")  # missed now, and not after the training
    training = Digits.read(data, "train")
    if validate:
        cut = len(training.labels) * 5 // 6
        training, test = training.rows(slice(cut)), training.rows(slice(cut, None))
    else:
        test = Digits.read(data, "t10k")
    outcomes = dict(run(only or TESTS, training, test, epochs, seed, progress_bar))
    tests = {
        name: {
            "parameter_share": round(100 * pair["fbn"].figures["parameters"] / pair["plain"].figures["parameters"], 2)
        }
        | {kind: outcome.figures for kind, outcome in pair.items()}
        for name, pair in outcomes.items()
    }
    for name, row in tests.items():
        title = f"{name}, {row['parameter_share']}% of the parameters"
        echo(table(title, {kind: outcome.figures for kind, outcome in outcomes[name].items()}, COLUMNS))
    write_json(
        out, {"validation": validate, "digits": len(test.labels), "epochs": epochs, "seed": seed, "tests": tests}
    )
    save(draw(outcomes, test), out.with_suffix(".png"))
