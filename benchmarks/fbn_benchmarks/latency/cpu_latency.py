"""From a photo to its label in Python on the CPU, against OpenCV with ONNX Runtime or OpenVINO."""

from functools import partial
from importlib.util import find_spec
from typing import Any

from fbn_benchmarks.latency.contenders import frames, opencv_peer, ours
from fbn_benchmarks.latency.peers.opencv import onnx_network, openvino_network
from fbn_benchmarks.latency.photos import SIZES
from fbn_benchmarks.latency.race import Race, Row
from fbn_benchmarks.latency.workbench import FOLDER_IMAGES, Workbench
from fbn_runtime.bundle import TOLERANCE

TARGETS = {"file": 1.5, "frame": 1.0, "folder": 3.0}


def rows(bench: Workbench) -> list[Row]:
    works = [(f"{size} JPEG to label", "file", size) for size in SIZES]
    works += [("1080p frame to label", "frame", "1080p"), (f"{FOLDER_IMAGES} JPEGs of 1080p", "folder", "1080p")]
    return [Row(f"CPU, {title}", partial(_race, bench, work, size)) for title, work, size in works]


def _race(bench: Workbench, work: str, size: str) -> Race:
    recognizer, network = bench.recognizer("cpu"), onnx_network(bench.peer_graph)
    precision = recognizer.backend.precision
    fbn = ours(bench, f"fbn {precision.upper()}", recognizer, work)
    peers = [opencv_peer(bench, "OpenCV + ONNX Runtime FP32", network, work, TARGETS[work])]
    if work == "frame":
        peers.append(opencv_peer(bench, "… antialiased", network, work, 2, antialias=True))
    if find_spec("openvino"):
        peers.append(opencv_peer(bench, "OpenCV + OpenVINO", openvino_network(bench.peer_graph), work, None))
    if work == "folder":
        return Race(fbn, peers, [bench.many_jpegs], TOLERANCE[precision], FOLDER_IMAGES)
    inputs: list[Any] = frames(bench) if work == "frame" else bench.jpegs(size)
    return Race(fbn, peers, inputs, TOLERANCE[precision])
