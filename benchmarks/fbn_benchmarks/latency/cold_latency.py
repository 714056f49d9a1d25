"""`fbn-edge predict` in a new process, against scripts of OpenCV and ONNX Runtime, and of torch and timm."""

import json
from functools import partial
from pathlib import Path

from fbn_benchmarks.latency.processes import Command, output_of, peak_memory, python
from fbn_benchmarks.latency.race import Contender, Race, Row
from fbn_benchmarks.latency.workbench import FOLDER_IMAGES, Workbench

SCRIPT = Path(__file__).parent / "peers" / "timm_script.py"  # not imported, as that would load torch


def rows(bench: Workbench) -> list[Row]:
    return [
        Row("Command line, one 1080p JPEG", lambda: _race(bench, bench.jpegs("1080p")[:1])),
        Row(f"Command line, {FOLDER_IMAGES} JPEGs of 1080p", lambda: _race(bench, sorted(bench.many_jpegs.iterdir()))),
    ]


def _race(bench: Workbench, photos: list[Path]) -> Race:
    def peer(name: str, command: Command, target: float) -> Contender:
        return Contender(name, lambda _: output_of(command).splitlines(), target, memory=partial(peak_memory, command))

    def labels(_: None) -> list[str]:
        return [json.loads(line)["top"][0]["label"] for line in output_of(ours).splitlines()]

    ours = bench.fbn_edge("predict", "--json", *photos)
    peers = [peer("OpenCV + ONNX Runtime script", bench.peer_script(*photos), 1)]
    if len(photos) == 1 and bench.timm_name:
        script = python(SCRIPT, bench.timm_name, str(bench.bundle.preprocessing.size), bench.folder / "timm.npz")
        output_of([*script, *bench.jpegs("1080p")])
        peers.append(peer("torch + timm script", [*script, *photos], 5))
    return Race(Contender("fbn-edge predict", labels, memory=partial(peak_memory, ours)), peers, images=len(photos))
