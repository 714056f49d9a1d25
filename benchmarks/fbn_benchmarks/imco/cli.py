"""`fbn-bench imco`."""

import json
from pathlib import Path
from typing import Any

import click

from fbn_benchmarks.fscil.cli import data_option, validate_option
from fbn_benchmarks.fscil.protocol import Protocol
from fbn_benchmarks.results import table, write_json
from fbn_runtime.cli.options import PATH
from fbn_runtime.console import Command, echo, progress_bar
from fbn_runtime.errors import FbnError
from fbn_training.recipe import Recipe

RESULTS = Path("benchmarks/results/imco.json")
COLUMNS = ("last", "last_deviation", "base", "new", "base_alone", "new_alone", "gap")


@click.command(cls=Command, context_settings={"show_default": True})
@data_option
@click.option("--recipe", "recipe_file", type=PATH, help="[default: benchmarks/recipes/imco-DATA.toml]")
@click.option("--seeds", type=click.IntRange(1), default=3, help="Networks trained for each method.")
@click.option("--draws", type=click.IntRange(1), help="Random choices of shots for each seed.  [default: as listed]")
@validate_option
@click.option("--rate-factor", type=click.FloatRange(0, min_open=True), default=1.0, help="Scales every tuning rate.")
@click.option("--work", type=PATH, default="build/imco", help="Where networks and finished seeds are kept.")
@click.option("--out", type=PATH, help=f"The JSON, which keeps other data's rows.  [default: {RESULTS}]")
def imco(
    data: Path,
    recipe_file: Path | None,
    seeds: int,
    draws: int | None,
    validate: bool,
    rate_factor: float,
    work: Path,
    out: Path | None,
) -> None:
    """Implanting and each step of Compressing, beside naive fine-tuning, EWC and IMM.

    A run that was stopped goes on when the same command is given again. Validation writes JSON only to --out.
    """
    from fbn_benchmarks.imco.methods import RATES
    from fbn_benchmarks.imco.run import ablation

    if rate_factor != 1 and not validate:
        raise click.UsageError("--rate-factor needs --validate: rates are not chosen on test photos.")
    name, out = data.resolve().name, out or (None if validate else RESULTS)
    protocol = Protocol.validation(data) if validate else Protocol.read(data)
    recipe = Recipe.load(recipe_file or Path(f"benchmarks/recipes/imco-{name}.toml"))
    dataset = f"{name}-validation" if validate else name
    if out:
        _rows_in(out)  # refused now, and not after the training
    rates = {method: rate * rate_factor for method, rate in RATES.items()}
    rows = ablation(protocol, recipe, rates, seeds, draws, work / dataset, progress_bar)
    for head in dict.fromkeys(row["head"] for row in rows):
        echo(table(f"{dataset}, {head}", {row["method"]: row for row in rows if row["head"] == head}, COLUMNS))
    echo("alone: with only those classes to choose from. gap: what recomputing the base statistics would add.")
    if out:
        others = [row for row in _rows_in(out) if row["dataset"] != dataset]
        write_json(out, [*others, *({"dataset": dataset} | row for row in rows)])


def _rows_in(path: Path) -> list[dict[str, Any]]:
    try:
        rows = json.loads(path.read_bytes()) if path.exists() else []
    except ValueError:
        rows = None
    if not isinstance(rows, list) or not all(isinstance(row, dict) and "dataset" in row for row in rows):
        raise FbnError(f"{path} holds something other than this benchmark's rows. Give --out another name.")
    return rows
