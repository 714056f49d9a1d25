"""`fbn-bench tradeoff`: accuracy against latency, for several models on one data set."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from fbn_benchmarks.fscil.cli import draws_option
from fbn_benchmarks.fscil.protocol import Protocol
from fbn_benchmarks.results import results_file, table, write_json
from fbn_runtime.backends import open_backend
from fbn_runtime.bundle import Bundle
from fbn_runtime.cli.options import PATH
from fbn_runtime.console import Command, echo, progress_bar
from fbn_runtime.errors import FbnError

COLUMNS = ("last", "base", "new", "turned")
SHARED = ("data", "shots", "draws", "classes_by_session")  # what results must agree in, to be compared


@click.command(cls=Command, context_settings={"show_default": True})
@click.option(
    "--model",
    "models",
    type=(str, PATH, PATH),
    multiple=True,
    required=True,
    metavar="NAME BUNDLE JSON",
    help="A label, a bundle or checkpoint, and its results from fscil. Give this once for each model.",
)
@click.option("--data", type=PATH, help="Results that do not exist yet are measured on this, and written.")
@draws_option
@click.option("--seconds", type=click.FloatRange(0, min_open=True), default=5.0, help="Of timing, for each model.")
@click.option(
    "--out",
    type=results_file,
    metavar="FILE",
    default="tradeoff.json",
    help="The JSON. The plot goes beside it, as a PNG.",
)
def tradeoff(
    models: tuple[tuple[str, Path, Path], ...], data: Path | None, draws: int, seconds: float, out: Path
) -> None:
    """Last-session accuracy against the model's own latency: batch 1, ONNX Runtime on the CPU, timed in turns."""
    from fbn_benchmarks.latency.report import describe_machine
    from fbn_export.bundling import make_bundle

    if len({name for name, _, _ in models}) < len(models):
        raise click.UsageError("Two models have the same name.")
    bundles = {name: make_bundle(str(path)).bundle for name, path, _ in models}
    accuracy = {name: _results(bundles[name], path, data, draws) for name, _, path in models}
    first, *others = accuracy.values()
    for key in SHARED:
        if any(other[key] != first[key] for other in others):
            raise FbnError(f"The results differ in {key!r}, so they cannot be compared. Measure them alike.")
    latency = _latency(bundles, seconds)
    rows = {
        name: {key: results[key] for key in ("model", "size", "precision")}
        | latency[name]
        | {column: results["heads"]["fbn"][column] for column in (*COLUMNS, "last_deviation")}
        | {"last_with_mean_prototypes": results["heads"]["mean prototypes"]["last"]}
        for name, results in accuracy.items()
    }
    echo(table("", rows, ("size", "precision", "median_ms", *COLUMNS, "last_with_mean_prototypes")))
    write_json(out, {key: first[key] for key in SHARED} | {"machine": describe_machine(None), "models": rows})
    _plot(rows, first["data"], out.with_suffix(".png"))


def _results(bundle: Bundle, path: Path, data: Path | None, draws: int) -> dict[str, Any]:
    from fbn_benchmarks.fscil.run import Run

    if not path.exists():
        if not data:
            raise FbnError(f"{path} does not exist. Add --data DIR to have it measured.")
        run = Run(Protocol.read(data, bundle.base_classes), bundle, open_backend("cpu", bundle), progress_bar)
        write_json(path, {"data": data.resolve().name, "validation": False} | run.measure(None, draws))
    try:
        results = json.loads(path.read_bytes())
        theirs = results["model"], results["size"], results["precision"]
    except (ValueError, KeyError, TypeError) as error:
        raise FbnError(f"{path} holds no results of fbn-bench fscil.") from error
    # Checkpoints often share a name, so the graph's hash decides wherever the results give it.
    if results.get("model_id") != bundle.model_id and (
        "model_id" in results or theirs != (bundle.source, bundle.preprocessing.size, bundle.precision)
    ):
        raise FbnError(f"{path} holds the results of another model than {bundle.source}. Delete it, or name another.")
    return results


def _latency(bundles: Mapping[str, Bundle], seconds: float) -> dict[str, dict[str, float]]:
    from fbn_benchmarks.latency.race import Contender, Race, Row, run_row

    def contender(name: str, bundle: Bundle) -> Contender:
        embed, image = open_backend("cpu", bundle).embed, bundle.probe_pixels[:1]

        def run(_: None) -> None:  # with no answer, since different networks are not meant to agree
            embed(image)

        return Contender(name, run)

    first, *others = (contender(name, bundle) for name, bundle in bundles.items())
    timings = run_row(Row("Model only", lambda: Race(first, others)), seconds).timings
    return {each.name: {"median_ms": round(each.median_ms, 4), "p99_ms": round(each.p99_ms, 4)} for each in timings}


def _plot(rows: Mapping[str, dict[str, Any]], data: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter

    from fbn_runtime.evaluation.plots import save

    figure = Figure(figsize=(7, 4))
    axes = figure.subplots()
    for (name, row), marker in zip(rows.items(), "osD^vP*X" * len(rows), strict=False):
        (dot,) = axes.plot(row["median_ms"], row["last"], marker, label=name.replace("$", r"\$"))
        axes.plot([row["median_ms"]] * 2, [row["last"], row["turned"]], ":_", color=dot.get_color())
    axes.plot([], [], ":_", color="grey", label="with photos turned by 90°")
    axes.set(xscale="log", xlabel="Milliseconds an image, model only", ylabel="Accuracy after the last session, %")
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter=NullFormatter())
    axes.set_title(data, size="medium", parse_math=False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    save(figure, path)
