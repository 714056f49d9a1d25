"""A run's results as a table and as a plot."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fbn_benchmarks.fscil.figures import Figures
from fbn_benchmarks.results import table
from fbn_runtime.console import count

COLUMNS = ("last", "average", "base", "new", "harmonic_mean", "drop", "turned", "sessions")


def _table(title: str, heads: Mapping[str, Figures]) -> str:
    rows = {name: row | {"sessions": " ".join(map("{:.1f}".format, row["sessions"]))} for name, row in heads.items()}
    return table(title, rows, COLUMNS)


def describe(results: dict[str, Any]) -> Iterator[str]:
    if results["validation"]:
        yield "Validation: base classes stand for new ones, and training photos for test photos."
    if results["official"]:
        yield _table("Official shots", results["official"])
    yield _table(count(results["draws"], "random draw"), results["heads"])
    yield (
        "Unknowns: AUROC {auroc:.1f}, {unknown_admitted:.1f}% admitted. Labelled: {known_kept:.1f}% of known objects, "
        "{new_kept:.1f}% of new classes. Calibration error {calibration_error:.3f}."
    ).format(**results["unknowns"])
    if "seconds" in results.get("training", {}):
        yield "Training took {seconds:.0f} s on the {on}.".format(**results["training"])


def plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    from fbn_runtime.evaluation.plots import save

    figure = Figure(figsize=(6, 3.6))
    axes = figure.subplots()
    for name, row in results["heads"].items():
        axes.plot(results["classes_by_session"], row["sessions"], "o-", label=name, markersize=4)
    axes.set(xlabel="Classes known", ylabel="Mean per-class accuracy, %", xticks=results["classes_by_session"])
    shots = count(results["shots"], "shot")
    axes.set_title(f"{results['model']} on {results['data']}, {shots}", size="medium", parse_math=False)
    axes.legend(frameon=False)
    save(figure, path)
