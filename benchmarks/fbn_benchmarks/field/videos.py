"""The videos that are timed. Frames are `uint8` RGB (H, W, 3)."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np

FPS = 30
# As network cameras encode: a key frame every two seconds, and no B-frames.
CODECS = {
    "H.264": ("libx264", {"preset": "veryfast", "b": "4M", "g": "60", "bf": "0"}),
    "MPEG-4": ("mpeg4", {"b": "4M", "g": "60"}),
}
SCENE_FRAMES = 20
STILL_FRAMES = 300
NOISE_LEVELS = 3  # a standard deviation


def moving(pictures: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    """Each picture in turn, panning."""
    return (np.roll(picture, 4 * step, 1) for picture in pictures for step in range(SCENE_FRAMES))


def mostly_still(pictures: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    """The first picture, before and after a short visit by the second. A sensor's noise is on every frame."""
    still, random = [pictures[0]] * STILL_FRAMES, np.random.default_rng(0)
    height, width, _ = pictures[0].shape
    noise = random.normal(0, NOISE_LEVELS, (2 * height, 2 * width, 1)).round().astype(np.int8).repeat(3, 2)
    for frame in itertools.chain(still, moving(pictures[1:2]), still):
        top, left = random.integers((height, width))
        yield cv2.add(frame, noise[top : top + height, left : left + width], dtype=cv2.CV_8U)


def encode(path: Path, frames: Iterable[np.ndarray], codec: str, options: dict[str, str]) -> int:
    """Write a video, and return its number of frames."""
    with av.open(str(path), "w") as container:
        stream: Any = container.add_stream(codec, FPS, options)
        for count, frame in enumerate(frames, 1):
            if count == 1:
                stream.codec_context.height, stream.codec_context.width, _ = frame.shape
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    return count
