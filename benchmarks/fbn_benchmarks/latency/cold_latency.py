"""One `fbn-edge predict` in a new process, against a torch and timm script."""

import json
from functools import partial
from pathlib import Path

from fbn_benchmarks.latency.processes import output_of, peak_memory, python
from fbn_benchmarks.latency.race import Contender, Race, Row
from fbn_benchmarks.latency.workbench import Workbench

SCRIPT = Path(__file__).parent / "peers" / "timm_script.py"  # not imported, as that would load torch


def rows(bench: Workbench) -> list[Row]:
    return [
        Row(f"Cold start, one 1080p JPEG, {precision.upper()}", partial(_race, bench, precision))
        for precision in ("fp32", "int8")
    ]


def _race(bench: Workbench, precision: str) -> Race:
    photos = bench.jpegs("1080p")
    store = bench.folder / "prototypes.npz"
    script = python(SCRIPT, bench.timm_name, str(bench.bundle.preprocessing.size), store)
    if not store.exists():
        output_of([*script, *photos])
    theirs, ours = [*script, photos[0]], bench.fbn_edge(precision, "predict", "--json", photos[0])
    return Race(
        Contender(
            "fbn-edge predict",
            lambda _: json.loads(output_of(ours))["top"][0]["label"],
            memory=partial(peak_memory, ours),
        ),
        [Contender("torch + timm script", lambda _: output_of(theirs), 5, memory=partial(peak_memory, theirs))],
    )
