"""`fbn-bench latency`."""

import importlib
import importlib.util
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fbn_benchmarks.results import write_json
from fbn_runtime.console import Command, progress_bar
from fbn_runtime.errors import FbnError

if TYPE_CHECKING:
    from fbn_benchmarks.latency.race import Row

# Each group's rows come from the module GROUP_latency. The first ones time the chosen network.
ON_THE_NETWORK = ("gpu", "cpu", "cold", "http", "enrolment")
GROUPS = (*ON_THE_NETWORK, "plugin", "training")
RECOMMENDED = ("timm:mobilenetv4_conv_small.e2400_r224_in1k", "timm:vit_small_patch14_dinov2.lvd142m")


@click.command(cls=Command)
@click.option("--only", type=click.Choice(GROUPS), multiple=True, help="Run this group of rows; repeatable.")
@click.option(
    "--model",
    "models",
    multiple=True,
    default=RECOMMENDED,
    metavar="SOURCE",
    help="A checkpoint, an FP32 bundle or timm:NAME; repeatable.  [default: MobileNetV4-S and DINOv2-S]",
)
@click.option("--size", type=click.IntRange(min=1), metavar="PIXELS", help="[default: the network's own]")
@click.option(
    "--photos",
    type=click.Path(exists=True, path_type=Path),
    metavar="DIR",
    help="Make the timed JPEGs from the largest photos here.  [default: drawn pictures]",
)
@click.option(
    "--seconds",
    type=click.FloatRange(min=0, min_open=True),
    default=3.0,
    show_default=True,
    help="How long to time each contender.",
)
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    default="latency.json",
    show_default=True,
    help="The results. The plot goes beside them, as a PNG.",
)
def latency(
    only: tuple[str, ...], models: tuple[str, ...], size: int | None, photos: Path | None, seconds: float, out: Path
) -> None:
    """Time fbn and what a user would write instead, in turns, and check that their answers agree."""
    from fbn_benchmarks.latency import report
    from fbn_benchmarks.latency.jetson import Jetson
    from fbn_benchmarks.latency.race import run_row

    jetson, results = Jetson.detect(), []
    for row in _rows(list(dict.fromkeys(only or GROUPS)), models, size, photos):
        click.echo(row.work, err=True)
        results.append(run_row(row, seconds, jetson))
    setting = {
        "model": " and ".join(Path(model).name for model in models),
        "size": size,
        "photos": "real" if photos else "drawn",
        **report.describe_machine(jetson),
    }
    click.echo(f"{report.caption(setting)}\n\n{report.table(results)}")
    write_json(out.with_suffix(".json"), setting | {"results": [asdict(result) for result in results]})
    if not importlib.util.find_spec("matplotlib"):
        click.echo("There is no plot, as matplotlib is not installed.", err=True)
    elif any(result.timings for result in results):
        report.write_plot(out.with_suffix(".png"), results)
    for result in results:
        if any(timing.target and not timing.agrees for timing in result.timings):
            raise FbnError(f"The answers differ in the row '{result.work}', so its times prove nothing.")


def _rows(groups: list[str], models: tuple[str, ...], size: int | None, photos: Path | None) -> Iterator["Row"]:
    from fbn_benchmarks.latency.workbench import Workbench

    def rows_of(group: str, *bench: Workbench) -> list["Row"]:
        return importlib.import_module(f"fbn_benchmarks.latency.{group}_latency").rows(*bench)

    for model in models:
        with tempfile.TemporaryDirectory() as folder:
            bench = Workbench(Path(folder), model, size, photos, progress_bar)
            name = f"{Path(model.removeprefix('timm:')).name.split('.')[0]}: " if len(models) > 1 else ""
            for row in (row for group in groups if group in ON_THE_NETWORK for row in rows_of(group, bench)):
                with bench.servers:
                    yield replace(row, work=name + row.work)
    yield from (row for group in groups if group not in ON_THE_NETWORK for row in rows_of(group))
