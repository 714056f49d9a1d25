"""From images to a network's input, the same way in training, in export and on the device."""

import itertools
import logging
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image

from fbn_runtime.console import Progress, quietly
from fbn_runtime.data.boxes import Box
from fbn_runtime.data.images import ImageSource, path_of, read_area
from fbn_runtime.data.views import VIEWS
from fbn_runtime.errors import FbnError, ImageError

S = TypeVar("S", bound=ImageSource)
J = TypeVar("J")
T = TypeVar("T")

INTERPOLATIONS = ("nearest", "box", "bilinear", "hamming", "bicubic", "lanczos")
MAX_SIZE = 2048
REDUCING_GAP = 2.0  # whole blocks are averaged first, down to twice the size: much quicker, and hardly different
BLANK_LEVELS = 8  # of 255


class View(NamedTuple):
    """`pixels` as the network takes them, and the `area` of the photo that they show."""

    pixels: np.ndarray
    area: Box


@dataclass(frozen=True)
class Preprocessing:
    """The whole frame is stretched to `size` × `size`, with antialiasing. The network normalises.

    A photo of a class is embedded in so many `views`: 1 is as it stands, 2 adds its mirror image, 6 adds turns.
    """

    size: int
    interpolation: str = "bicubic"
    views: int = VIEWS

    def __post_init__(self) -> None:
        if not isinstance(self.size, int) or not 1 <= self.size <= MAX_SIZE:
            raise FbnError(f"The input size is {self.size!r}; expected 1 to {MAX_SIZE} pixels.")
        if self.interpolation not in INTERPOLATIONS:
            raise FbnError(f"The interpolation is {self.interpolation!r}; expected one of {INTERPOLATIONS}.")
        if not isinstance(self.views, int) or not 1 <= self.views <= VIEWS:
            raise FbnError(f"The number of views is {self.views!r}; expected 1 to {VIEWS}.")

    @property
    def resample(self) -> Image.Resampling:
        return Image.Resampling[self.interpolation.upper()]

    def pixels(self, source: ImageSource, crop: Box | None = None) -> np.ndarray:
        """`uint8` (size, size, 3)."""
        return self.view(source, crop).pixels

    def view(self, source: ImageSource, crop: Box | None = None) -> View:
        image, area = read_area(source, self.size, crop)
        return View(np.asarray(image.resize((self.size, self.size), self.resample, reducing_gap=REDUCING_GAP)), area)

    def read_all(self, sources: Sequence[S], progress: Progress = quietly) -> tuple[np.ndarray, list[S]]:
        """`uint8` (N, size, size, 3), and the N sources that could be read."""
        pixels = np.empty((len(sources), self.size, self.size, 3), np.uint8)
        readable: list[S] = []
        for source, image in self.read_each(sources, progress):
            pixels[len(readable)] = image
            readable.append(source)
        return pixels[: len(readable)], readable

    def read_each(self, sources: Sequence[S], progress: Progress = quietly) -> Iterator[tuple[S, np.ndarray]]:
        """Each source that can be read, with its pixels. The others are named in the log."""
        for source, result in progress(read_ahead(self.pixels, sources), "Reading", len(sources)):
            if isinstance(result, ImageError):
                logging.getLogger("fbn").warning("Skipped %s: it %s.", path_of(source) or "an image", result)
            else:
                yield source, result


def is_blank(pixels: np.ndarray) -> bool:
    """Whether `uint8` (H, W, 3) is one colour but for sensor noise, as under a lens cap or a flash."""
    step = max(min(pixels.shape[:2]) // 32, 1)
    green = pixels[::step, ::step, 1]
    if green.max() - green.min() > 8 * BLANK_LEVELS or green.std() > BLANK_LEVELS:  # the quickest test first
        return False
    blocks = np.asarray(Image.fromarray(pixels).reduce(6))
    return bool(np.ptp(blocks, axis=(0, 1)).max() <= BLANK_LEVELS)


def usable_cores() -> int:
    """A container or `taskset` may allow fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def read_ahead(read: Callable[[J], T], sources: Iterable[J]) -> Iterator[tuple[J, T | ImageError]]:
    """Each source with what `read` made of it, in order. Threads keep a bounded number ready."""

    def attempt(source: J) -> tuple[J, T | ImageError]:
        try:
            return source, read(source)
        except ImageError as error:
            return source, error

    sources = iter(sources)
    first = list(itertools.islice(sources, 2))
    if len(first) < 2:  # one image is quicker without threads
        yield from map(attempt, first)
        return
    threads = min(usable_cores(), 8)
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[tuple[J, T | ImageError]]] = deque()
    try:
        for source in itertools.chain(first, sources):
            pending.append(pool.submit(attempt, source))
            if len(pending) > 8 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
