"""`watch`: its speed beside a plain OpenCV loop, how soon it knows a new class, and its memory."""

import itertools
import logging
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median

import cv2
import numpy as np
import onnx
import onnx.parser
from PIL import Image

from fbn_benchmarks.field.camera import LoopbackCamera
from fbn_benchmarks.field.service import service
from fbn_benchmarks.field.videos import CODECS, FPS, encode, mostly_still, moving
from fbn_benchmarks.latency.peer_graphs import plain_network
from fbn_benchmarks.latency.peers.opencv import Pipeline, onnx_network
from fbn_benchmarks.latency.photos import SIZES, five_shots, save_jpegs
from fbn_benchmarks.latency.race import Contender, Race, Row, run_row
from fbn_runtime.backends.onnxruntime import OnnxRuntimeBackend
from fbn_runtime.bundle import Bundle
from fbn_runtime.cli.options import Device
from fbn_runtime.errors import FbnError
from fbn_runtime.live.events import Event
from fbn_runtime.live.frames import Break, Feed
from fbn_runtime.live.sources import Source
from fbn_runtime.live.watcher import Watcher
from fbn_runtime.preprocessing import Preprocessing

TRIALS = 5
PATIENCE_SECONDS = 60

# Each colour's mean over 4 × 4 cells, less grey. A real network would take minutes over 100,000 frames.
_CELLS = """
<ir_version: 10, opset_import: ["" : 18]>
cells (uint8[N, 16, 16, 3] images) => (float[N, 48] embeddings) <float grey = {128}> {
    floats = Cast <to = 1> (images)
    planes = Transpose <perm = [0, 3, 1, 2]> (floats)
    centred = Sub (planes, grey)
    means = AveragePool <kernel_shape = [4, 4], strides = [4, 4]> (centred)
    flat = Flatten (means)
    embeddings = LpNormalization <axis = 1> (flat)
}"""


def speed(device: Device, pictures: list[Image.Image], seconds: float) -> dict[str, float]:
    """From a video file to events, with decoding. Each picture is a class."""
    figures: dict[str, float] = {}
    folder = device.gallery.parent
    with device.open_recognizer() as fbn:
        if fbn.bundle.precision != "fp32":
            logging.getLogger("fbn").warning("`watch` is not raced, as its peer is made from an FP32 bundle.")
            return {}
        side, plain = fbn.bundle.preprocessing.size, plain_network(fbn.bundle)
        onnx.save(plain.model, folder / "peer.onnx")
        peer = Pipeline(onnx_network(folder / "peer.onnx"), side, plain.mean, plain.gain)

        def events(video: Path, gated: bool = True) -> list[Event]:
            with Feed(Source.parse(str(video)), fbn.bundle.preprocessing) as feed:
                frames = (each if gated or isinstance(each, Break) else replace(each, scene=None) for each in feed)
                return list(Watcher(fbn).events(frames))

        ours = Contender("watch", lambda video: _scenes(event.seen.top[0].label for event in events(video)))
        theirs = Contender("OpenCV", lambda video: _scenes(peer.label(frame) for frame in _read(video)))
        paths = save_jpegs(pictures, SIZES["1080p"], folder / "photos")
        peer.enroll(paths)
        fbn.enroll_classes({path.stem: five_shots(Image.open(path)) for path in paths})
        stills = [np.asarray(Image.open(path)) for path in paths]
        for script, codec in itertools.product((moving, mostly_still), CODECS):
            name, video = f"1080p {codec}, {script.__name__.replace('_', ' ')}:", folder / "video.mp4"
            race = Race(ours, [theirs], [video], 0, encode(video, script(stills), *CODECS[codec]))
            first, second = run_row(Row(name, lambda: race), seconds).timings  # noqa: B023
            told = [[(event.frame, event.seen.label) for event in events(video, gated)] for gated in (True, False)]
            figures |= {
                f"{name} frames/s, watch": first.images_per_second,
                f"{name} frames/s, OpenCV + ONNX Runtime": second.images_per_second,
                f"{name} speed-up": second.speed_up,
                f"{name} the two name the same scenes (1 is yes)": float(second.agrees),
                f"{name} the same events as with every frame embedded (1 is yes)": float(told[0] == told[1]),
            }
    return figures


def time_to_recognise(device: Device, picture: Image.Image) -> dict[str, float]:
    """This process enrols five shots of what an RTSP camera shows, while another watches it."""
    picture, waits = picture.resize(SIZES["VGA"]), []
    with (
        device.open_recognizer() as fbn,
        LoopbackCamera(picture, FPS) as camera,
        service(device, "watch", camera.url) as watch,
    ):
        events = watch.events()

        def wait_until(is_new: bool) -> None:
            (alarm := threading.Timer(PATIENCE_SECONDS, watch.stop)).start()
            try:
                if not any((event["label"] == "new") == is_new for event in events):
                    raise FbnError(f"`watch` did not follow the gallery within {PATIENCE_SECONDS} seconds.")
            finally:
                alarm.cancel()

        for _ in range(TRIALS):
            wait_until(is_new=False)
            start = time.perf_counter()
            fbn.enroll("new", five_shots(picture))
            enrolled = time.perf_counter()
            wait_until(is_new=True)
            waits.append((time.perf_counter() - enrolled, time.perf_counter() - start))
            fbn.gallery.undo()
    after, in_all = zip(*waits, strict=True)
    return {
        f"s from the end of the enrolment to the event, longest of {TRIALS}": max(after),
        "s from its start, median": median(in_all),
    }


def memory(device: Device, frames: int) -> dict[str, float]:
    """The whole command on a small video with a tiny network. Every other scene is a stranger, and is kept."""
    device, random = replace(device, model=device.gallery.with_name("cells.fbn")), np.random.default_rng(0)
    tiny_bundle().save(device.model)

    def blotches(cells: np.ndarray) -> np.ndarray:
        return cv2.resize(cells.clip(0, 255).astype(np.uint8), (64, 48))

    known = random.uniform(0, 255, (4, 4, 3))
    with device.open_recognizer() as fbn:
        fbn.enroll("known", [blotches(known + random.normal(0, 30, known.shape)) for _ in range(8)])
    scenes = (blotches(random.uniform(0, 255, known.shape) if number % 2 else known) for number in itertools.count())
    shown = itertools.islice((scene for scene in scenes for _ in range(50)), frames)
    video, unknowns = device.gallery.with_name("long.mp4"), device.gallery.with_name("unknown")
    encode(video, shown, *CODECS["MPEG-4"])
    with service(device, "watch", video, "--unknowns", unknowns, "--unknowns-mb", "0.25") as watch:
        held = {event["frame"]: megabytes for event in watch.events() if (megabytes := watch.megabytes())}
    early, late = min(frame for frame in held if frame >= frames // 10), max(held)
    return {
        f"MB at frame {early}": held[early],
        f"MB at frame {late}": held[late],
        "MB of sightings, under a cap of 0.25": sum(path.stat().st_size for path in unknowns.iterdir()) / 1e6,
    }


def tiny_bundle() -> Bundle:
    graph = onnx.parser.parse_model(_CELLS).SerializeToString()
    probes = np.random.default_rng(0).integers(0, 256, (2, 16, 16, 3), np.uint8)
    return Bundle(graph, Preprocessing(16, views=1), "fp32", "cells", probes, OnnxRuntimeBackend(graph).embed(probes))


def _scenes(labels: Iterable[str]) -> list[str]:
    return [label for label, _ in itertools.groupby(labels)]


def _read(video: Path) -> Iterator[np.ndarray]:
    capture = cv2.VideoCapture(str(video))
    while (result := capture.read())[0]:
        yield result[1]
