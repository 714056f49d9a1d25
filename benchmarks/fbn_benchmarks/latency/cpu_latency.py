"""From a photo to its label on the CPU, against OpenCV and ONNX Runtime."""

from dataclasses import replace
from functools import partial
from typing import Any

from fbn_benchmarks.latency.contenders import frames, opencv_peer, ours
from fbn_benchmarks.latency.peers import opencv
from fbn_benchmarks.latency.photos import SIZES
from fbn_benchmarks.latency.processes import peak_memory, python
from fbn_benchmarks.latency.race import Contender, Race, Row
from fbn_benchmarks.latency.workbench import FOLDER_IMAGES, Workbench
from fbn_runtime.bundle import TOLERANCE

TARGETS = {"fp32": 1.0, "int8": 2.0}  # against the peer in FP32


def rows(bench: Workbench) -> list[Row]:
    works = [(f"{size} JPEG to label", "file", size) for size in SIZES]
    works += [("1080p frame to label", "frame", "1080p"), (f"{FOLDER_IMAGES} JPEGs of 1080p", "folder", "1080p")]
    return [
        Row(f"CPU, {title}, {precision.upper()}", partial(_race, bench, precision, work, size))
        for title, work, size in works
        for precision in TARGETS
    ]


def _race(bench: Workbench, precision: str, work: str, size: str) -> Race:
    photo = bench.jpegs(size)[0]

    def peer(precision: str, target: float | None) -> Contender:
        graph = bench.peer_graph(precision)
        name = f"OpenCV + ONNX Runtime {precision.upper()}"
        script = python(opencv.__file__, graph, str(bench.bundle.preprocessing.size), photo)
        contender = opencv_peer(bench, name, opencv.onnx_network(graph), work, target)
        return replace(contender, memory=partial(peak_memory, script)) if work == "file" else contender

    fbn = ours(bench, f"fbn {precision.upper()}", bench.recognizer(precision, "cpu"), work)
    if work == "file":
        fbn = replace(fbn, memory=partial(peak_memory, bench.fbn_edge(precision, "predict", photo)))
    peers = [peer("fp32", TARGETS[precision]), *([peer("int8", None)] if precision == "int8" else [])]
    if work == "folder":
        return Race(fbn, peers, [bench.many_jpegs], TOLERANCE[precision], FOLDER_IMAGES)
    inputs: list[Any] = frames(bench) if work == "frame" else bench.jpegs(size)
    return Race(fbn, peers, inputs, TOLERANCE[precision])
