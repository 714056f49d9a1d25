"""Enrolling five shots: warm against the bare network, and cold against importing torch."""

import importlib.util
from functools import partial
from pathlib import Path

import numpy as np

from fbn_benchmarks.latency import photos
from fbn_benchmarks.latency.processes import Command, fbn_edge, output_of, peak_memory, python
from fbn_benchmarks.latency.race import Contender, NotRun, Race, Row
from fbn_benchmarks.latency.workbench import Workbench
from fbn_runtime.data.views import VIEWS
from fbn_runtime.recognizer import Recognizer


def rows(bench: Workbench) -> list[Row]:
    return [
        *(Row(f"Enrolling five {size} JPEGs, warm", partial(_warm, bench, size)) for size in ("VGA", "1080p")),
        Row("Enrolling five 1080p JPEGs, cold", partial(_cold, bench)),
    ]


def _shots(bench: Workbench, size: str) -> Path:
    folder = bench.folder / f"shots_{size}"
    if not folder.exists():
        photos.save_jpegs(photos.five_shots(bench.originals[0]), photos.SIZES[size], folder)
    return folder


def _warm(bench: Workbench, size: str) -> Race:
    shots = _shots(bench, size)
    recognizer = Recognizer(bench.bundle, bench.folder / f"enrolled_{size}.db", "cpu")
    views = np.repeat(bench.probe[None], 5 * VIEWS, axis=0)

    # Each answers with the views that it embedded, which shows that no shot was passed over as a duplicate.
    def enrol(_: None) -> int:
        return VIEWS * len(recognizer.enroll("new", shots).taken)

    def embed(_: None) -> int:
        return len(recognizer.backend.embed(views))

    return Race(
        Contender("Recognizer.enroll", enrol, reset=recognizer.gallery.undo),
        [Contender(f"The bare network on {len(views)} views", embed, target=1 / 1.5)],
        images=5,
    )


def _cold(bench: Workbench) -> Race:
    if not importlib.util.find_spec("torch"):
        raise NotRun("torch is not installed.")
    gallery = bench.folder / "cold.db"
    places = ("--model", bench.model, "--gallery", gallery, "--backend", "cpu")
    ours = fbn_edge("enroll", "--class", "new", "--images", _shots(bench, "1080p"), *places)

    def contender(name: str, command: Command, target: float | None = None) -> Contender:
        def run(_: None) -> None:
            output_of(command)

        forget = partial(gallery.unlink, missing_ok=True)
        return Contender(name, run, target, memory=partial(peak_memory, command), reset=forget)

    return Race(
        contender("fbn-edge enroll", ours), [contender("import torch", python("-c", "import torch"), 1)], images=5
    )
