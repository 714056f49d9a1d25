"""Pictures of results. Needs matplotlib."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from fbn_runtime.errors import FbnError
from fbn_runtime.evaluation.fonts import font_for
from fbn_runtime.outputs import PLOT, write_output

LABELLED_CLASSES = 120  # more names than this cannot be read


def save(figure: Figure, path: Path) -> None:
    kind = path.suffix[1:].lower() or "png"
    if kind not in figure.canvas.get_supported_filetypes():
        raise FbnError(f"{path} is of no kind that can be drawn; expected .png, .svg or .pdf.")
    with write_output(path, PLOT) as file:
        figure.savefig(file, format=kind, dpi=120, bbox_inches="tight")


def confusion_matrix(classes: Sequence[str], labels: Sequence[str], counts: np.ndarray) -> Figure:
    """`counts` is (classes, labels). A cell's shade is its share of its row."""
    side = min(3 + 0.3 * len(labels), 24)
    figure = Figure(figsize=(side, side))
    axes = figure.subplots()
    shares = counts / counts.sum(1, keepdims=True)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set(xlabel="Predicted", ylabel="True class")
    if len(labels) <= LABELLED_CLASSES:
        axes.set_xticks(range(len(labels)), labels, rotation=90, parse_math=False)  # a name may hold $
        axes.set_yticks(range(len(classes)), classes, parse_math=False)
        for tick in (*axes.get_xticklabels(), *axes.get_yticklabels()):
            if not tick.get_text().isascii() and isinstance(file := font_for(tick.get_text())[0].path, str):
                tick.set_fontproperties(Path(file))
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, size=8)
    return figure
