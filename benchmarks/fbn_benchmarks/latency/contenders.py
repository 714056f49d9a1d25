"""Ours and the OpenCV pipelines as contenders. A photo's right label is its file's name."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from fbn_benchmarks.latency.peers.opencv import Network, read
from fbn_benchmarks.latency.race import Contender
from fbn_benchmarks.latency.workbench import Workbench
from fbn_runtime.data.images import read_image
from fbn_runtime.recognizer import Recognizer

Stages = dict[str, Callable[[Any], Any]]


def ours(bench: Workbench, name: str, recognizer: Recognizer, work: str) -> Contender:
    """`work` says what an input is: the path of a "file" or a "folder", or a pair of RGB and BGR "frame"s."""
    preprocessing = recognizer.bundle.preprocessing

    def label(images: Any) -> list[str]:
        return [prediction.top[0].label for prediction in recognizer.predict(images)]

    later_stages: Stages = {
        "network": lambda pixels: recognizer.backend.embed(pixels[None]),
        "head": recognizer.classify,
    }
    contender = Contender(name, label, probe=lambda: recognizer.embed(bench.probe))
    if work == "file":
        decode = partial(read_image, at_least=preprocessing.size)
        return replace(contender, stages={"decode": decode, "resize": preprocessing.pixels, **later_stages})
    if work == "frame":
        stages = {"resize": lambda frames: preprocessing.pixels(frames[0]), **later_stages}
        if recognizer.backend.name == "tensorrt":  # which resizes on the GPU
            stages = {"resize and network": lambda frames: recognizer.embed(frames[0]), "head": recognizer.classify}
        return replace(contender, run=lambda frames: label(frames[0]), stages=stages)
    return contender


def opencv_peer(
    bench: Workbench, name: str, network: Network, work: str, target: float | None, antialias: bool = False
) -> Contender:
    """`work` is as for `ours`."""
    pipeline = bench.peer_pipeline(network)
    if antialias:
        pipeline.interpolation = cv2.INTER_AREA

    def label_folder(folder: Path) -> list[str]:
        return [pipeline.label(read(path)) for path in sorted(folder.iterdir())]

    later_stages: Stages = {
        "normalise": pipeline.normalise,
        "network": network,
        "head": pipeline.nearest,
    }
    contender = Contender(name, label_folder, target, lambda: pipeline.embed(bench.probe[..., ::-1].copy()))
    if work == "file":
        stages: Stages = {"decode": read, "resize": pipeline.resize, **later_stages}
        return replace(contender, run=lambda path: [pipeline.label(read(path))], stages=stages)
    if work == "frame":
        stages = {"resize": lambda frames: pipeline.resize(frames[1]), **later_stages}
        return replace(contender, run=lambda frames: [pipeline.label(frames[1])], stages=stages)
    return contender


def frames(bench: Workbench) -> list[tuple[np.ndarray, np.ndarray]]:
    """1080p frames as each side's camera would give them: RGB for ours, and BGR for OpenCV."""
    decoded = [np.asarray(read_image(path)) for path in bench.jpegs("1080p")]
    return [(frame, frame[..., ::-1].copy()) for frame in decoded]
