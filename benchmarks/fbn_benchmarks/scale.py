"""`fbn-bench scale`: what a large gallery costs."""

import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np

from fbn_runtime import Recognizer
from fbn_runtime.bundle import Bundle
from fbn_runtime.cli.options import PATH
from fbn_runtime.console import Command, echo, progress_bar
from fbn_runtime.data.views import VIEWS
from fbn_runtime.gallery.derived import Derived
from fbn_runtime.gallery.photos import encode, shrink
from fbn_runtime.head.whitening import unit


@click.command(cls=Command, context_settings={"show_default": True})
@click.option("--model", type=PATH, default="model.fbn", envvar="FBN_MODEL", help="A bundle with base classes.")
@click.option("--classes", "sizes", type=click.IntRange(1), multiple=True, default=(100, 10_000))
def scale(model: Path, sizes: tuple[int, ...]) -> None:
    """Median milliseconds to open, enrol and score, in galleries of made-up classes."""
    bundle = Bundle.load(model)
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            figures = measure(bundle, Path(folder, "gallery.db"), size)
        echo(f"{size} classes: " + ", ".join(f"{name} {ms:.3g}" for name, ms in figures.items()))


def measure(bundle: Bundle, gallery: Path, size: int) -> dict[str, float]:
    random = np.random.default_rng(0)

    def photos(count: int, side: int) -> np.ndarray:
        return random.integers(0, 256, (count, side, side, 3), np.uint8)

    def vectors(count: int) -> np.ndarray:
        return unit(random.random((count, bundle.width), np.float32))

    with Recognizer(bundle, gallery) as fbn:
        with fbn.gallery.database.transaction(write=True):  # random vectors cost the same to keep and to score
            shots = [encode(shrink(photo)) for photo in progress_bar(photos(size, 8), "Filling the gallery")]
            fbn.gallery.add(((f"class {number}", shot, None) for number, shot in enumerate(shots)), "fill")
            Derived(fbn.gallery, bundle).put_vectors({shot.id: vectors(VIEWS) for shot in shots})
        names = (f"new {number}" for number in range(100))
        figures = {"enrol five shots": _median(lambda: fbn.enroll(next(names), photos(5, 96)), 9)}
        figures["open"] = _median(lambda: Recognizer(bundle, gallery, fbn.backend).classify(vectors(1)), 3)
        matrix = vectors(size)
        for batch in (1, 8, 256):
            queries = vectors(batch)
            figures[f"score {batch}"] = _median(lambda: fbn.classify(queries), 31)  # noqa: B023
            figures[f"bare product {batch}"] = _median(lambda: queries @ matrix.T, 31)  # noqa: B023
    return figures


def _median(work: Callable[[], object], runs: int) -> float:
    """In milliseconds, with garbage collected as in real use."""
    return 1000 * float(np.median(timeit.repeat(work, "gc.enable()", number=1, repeat=runs)))
