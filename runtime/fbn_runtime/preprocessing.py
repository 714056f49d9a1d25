"""From images to a network's input, the same way in training, in export and on the device."""

import itertools
import logging
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image

from fbn_runtime.console import Progress, quietly
from fbn_runtime.data.boxes import Box
from fbn_runtime.data.images import NO_MEMORY, ImageSource, cut, is_rgb, path_of, read_area
from fbn_runtime.data.views import VIEWS
from fbn_runtime.errors import FbnError, ImageError
from fbn_runtime.remedies import Machine

S = TypeVar("S", bound=ImageSource)
J = TypeVar("J")
T = TypeVar("T")

INTERPOLATIONS = ("nearest", "box", "bilinear", "hamming", "bicubic", "lanczos")
MAX_SIZE = 2048
REDUCING_GAP = 2.0  # whole blocks are averaged first, down to twice the size: much quicker, and hardly different
HALVING_GAP = 3  # a large picture is halved until it is under so many times the size
SMALL_SIDE = 448  # no stored shot is longer. A change to how these are resized must change `Bundle.model_id` too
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
        if is_rgb(source) and self.is_large(*(frame := cut(source, crop)).shape[:2]):  # read in place, with no copy
            return View(self._shrink(frame), crop or Box(0, 0, frame.shape[1], frame.shape[0]))
        image, area = read_area(source, self.size, crop)
        if not self.is_large(*image.size):
            return View(np.asarray(image.resize((self.size,) * 2, self.resample, reducing_gap=REDUCING_GAP)), area)
        while min(image.size) >= HALVING_GAP * self.size:  # as `_shrink` would, but before Pillow's pixels are copied
            image = image.reduce(2, (0, 0, image.width // 2 * 2, image.height // 2 * 2))
        return View(self._shrink(np.asarray(image)), area)

    def is_large(self, *sides: int) -> bool:
        """Whether a picture is shrunk by OpenCV, which is ten times quicker than Pillow on a camera's frame."""
        return max(sides) > max(SMALL_SIDE, 2 * self.size) and self.interpolation != "nearest"

    @property
    def is_cubic(self) -> bool:
        """Whether a large picture is interpolated by a cubic, and not linearly."""
        return self.interpolation in ("bicubic", "lanczos")

    def halvings(self, height: int, width: int) -> Iterator[tuple[bool, bool]]:
        """For each time that a large picture is halved, whether its rows are and whether its columns are."""
        while max(height, width) >= HALVING_GAP * self.size:
            rows, columns = height >= 2 * self.size, width >= 2 * self.size
            yield rows, columns
            height, width = height >> rows, width >> columns

    def _shrink(self, rgb: np.ndarray) -> np.ndarray:
        """Halve, interpolate to twice the size, and halve again. Every step antialiases, and has SIMD in OpenCV."""
        if rgb.strides[2] < 0:  # `bgr[..., ::-1]`, which takes longer to copy than to shrink
            return self._shrink(rgb[..., ::-1])[..., ::-1].copy()
        for rows, columns in self.halvings(*rgb.shape[:2]):
            rgb = halve(rgb, rows, columns)
        cv2 = load_opencv()
        kind = cv2.INTER_CUBIC if self.is_cubic else cv2.INTER_LINEAR
        return halve(cv2.resize(rgb, (2 * self.size, 2 * self.size), interpolation=kind))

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


def halve(pixels: np.ndarray, rows: bool = True, columns: bool = True) -> np.ndarray:
    """The mean of each pair of rows and of columns. An odd last one is dropped."""
    cv2, (height, width) = load_opencv(), pixels.shape[:2]
    height, width = height >> rows, width >> columns
    return cv2.resize(pixels[: height << rows, : width << columns], (width, height), interpolation=cv2.INTER_AREA)


def load_opencv() -> ModuleType:
    """On first need. On a Jetson it comes from JetPack, so pip cannot vouch for it."""
    try:
        import cv2
    except ImportError as error:
        raise FbnError(f"Large images need OpenCV ({error}). Run: {Machine.detect().opencv(error)}") from error
    return cv2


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
            return source, ImageError(str(error))  # its traceback would keep the decoded picture in memory
        except MemoryError:
            return source, ImageError(NO_MEMORY)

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
