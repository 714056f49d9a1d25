"""A run's results as JSON, as a table and as a plot."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fbn_benchmarks.fscil.figures import Figures
from fbn_runtime.console import count

COLUMNS = ("last", "average", "base", "new", "harmonic_mean", "drop", "turned")


def table(title: str, rows: Mapping[str, Figures], columns: tuple[str, ...] = COLUMNS) -> Iterator[str]:
    width = max(map(len, [title, *rows]))
    yield f"{title:{width}}" + "".join(f"{column.partition('_')[0]:>9}" for column in columns) + "  by session"
    for name, row in rows.items():
        sessions = " ".join(f"{accuracy:.1f}" for accuracy in row["sessions"])
        yield f"{name:{width}}" + "".join(f"{row[column]:9.2f}" for column in columns) + f"  {sessions}"


def describe(results: dict[str, Any]) -> Iterator[str]:
    if results["validation"]:
        yield "Validation: base classes stand for new ones, and training photos for test photos."
    if results["official"]:
        yield from table("Official shots", results["official"])
    yield from table(count(results["draws"], "random draw"), results["heads"])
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
