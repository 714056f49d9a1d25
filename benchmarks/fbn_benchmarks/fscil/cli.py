"""`fbn-bench fscil`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from fbn_benchmarks.fscil.protocol import Protocol
from fbn_plugins.files import atomic_write
from fbn_runtime.backends import BACKENDS, open_backend
from fbn_runtime.bundle import Bundle
from fbn_runtime.cli.options import PATH
from fbn_runtime.console import Command, echo, progress_bar

COLUMNS = ("last", "base", "new", "harmonic_mean", "drop", "turned")


@click.command(cls=Command, context_settings={"show_default": True})
@click.option("--data", type=PATH, required=True, help="A folder with train/, test/ and perhaps sessions/.")
@click.option("--model", type=PATH, default="model.fbn", envvar="FBN_MODEL", help="A bundle of the base classes.")
@click.option("--backend", type=click.Choice(["auto", *BACKENDS]), default="auto", envvar="FBN_BACKEND")
@click.option("--shots", type=click.IntRange(1), default=5, help="Photos of each new class.")
@click.option("--draws", type=click.IntRange(1), default=20, help="Random choices of those photos.")
@click.option("--out", type=PATH, default="fscil.json", help="The JSON. The plot goes beside it, as a PNG.")
def fscil(data: Path, model: Path, backend: str, shots: int, draws: int, out: Path) -> None:
    """Accuracy as classes are enrolled session by session, beside simpler heads on the same features."""
    from fbn_benchmarks.fscil.run import Run

    bundle = Bundle.load(model)
    run = Run(Protocol.read(data, bundle.base_classes), bundle, open_backend(backend, bundle), progress_bar)
    results = {
        "data": data.resolve().name,
        "model": bundle.source,
        "size": bundle.preprocessing.size,
        "precision": bundle.precision,
        "shots": shots,
        "draws": draws,
        **run.measure(shots, draws),
    }
    echo("\n".join(_describe(results)))
    with atomic_write(out) as file:
        file.write(json.dumps(results, indent=1).encode() + b"\n")
    _plot(results, out.with_suffix(".png"))


def _describe(results: dict[str, Any]) -> Iterator[str]:
    yield f"{'head':16}" + "".join(f"{column.replace('_', ' '):>14}" for column in COLUMNS) + "  by session"
    for name, row in results["heads"].items():
        sessions = " ".join(f"{accuracy:.1f}" for accuracy in row["sessions"])
        yield f"{name:16}" + "".join(f"{row[column]:14.1f}" for column in COLUMNS) + f"  {sessions}"
    yield (
        "Unknowns: AUROC {auroc:.1f}, {unknown_admitted:.1f}% admitted. Labelled: {known_kept:.1f}% of known objects, "
        "{new_kept:.1f}% of new classes. Calibration error {calibration_error:.3f}."
    ).format(**results["unknowns"])


def _plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    from fbn_runtime.plots import save

    figure = Figure(figsize=(6, 3.6))
    axes = figure.subplots()
    for name, row in results["heads"].items():
        axes.plot(results["classes_by_session"], row["sessions"], "o-", label=name)
    axes.set(xlabel="Classes known", ylabel="Mean per-class accuracy, %", xticks=results["classes_by_session"])
    axes.set_title("{model} on {data}, {shots} shots".format(**results), size="medium", parse_math=False)
    axes.legend(frameon=False)
    save(figure, path)
