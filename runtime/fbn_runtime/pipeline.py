"""From whatever images a caller has to embeddings, decoding in threads while the network runs."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from PIL import Image

from fbn_runtime.backends import Backend
from fbn_runtime.data.boxes import Box
from fbn_runtime.data.folders import find_images
from fbn_runtime.data.images import ImageSource
from fbn_runtime.detection.regions import DetectorBackend, Regions
from fbn_runtime.errors import ImageError
from fbn_runtime.preprocessing import Preprocessing, View, read_ahead

Images: TypeAlias = ImageSource | Iterable[ImageSource]


class Batch(NamedTuple):
    """Each source with its view or what went wrong, and `vectors` (N, D) for those with a view.

    From a detector, those also have their `regions`.
    """

    images: Sequence[tuple[ImageSource, View | ImageError]]
    vectors: np.ndarray
    regions: Sequence[Regions] = ()

    @classmethod
    def of(cls, images: Sequence[tuple[ImageSource, View | ImageError]], backend: Backend) -> "Batch":
        if not (pixels := [view.pixels for _, view in images if isinstance(view, View)]):
            return cls(images, np.empty((0, 0)))
        if not isinstance(backend, DetectorBackend):
            return cls(images, backend.embed(np.stack(pixels)))
        regions = [backend.look(image, None) for image in pixels]
        return cls(images, np.stack([each.main_vector() for each in regions]), regions)


def each_image(images: Images) -> Iterator[ImageSource]:
    """One image or many, with folders replaced by their images."""
    if isinstance(images, np.ndarray):
        single = images.ndim != 4
    else:
        single = isinstance(images, str | bytes) or not isinstance(images, Iterable)
    sources: Any = [images] if single else images
    for source in sources:
        if isinstance(source, str | os.PathLike):
            yield from find_images([source])
        elif isinstance(sources, Iterator) and isinstance(source, np.ndarray | Image.Image):
            yield source.copy()  # a camera fills one buffer again and again, and we read ahead
        else:
            yield source


def embed_batches(images: Images, preprocessing: Preprocessing, crop: Box | None, backend: Backend) -> Iterator[Batch]:
    embed_frame = None if crop else getattr(backend, "embed_frame", None)

    def read(source: ImageSource) -> View:
        if embed_frame and isinstance(source, np.ndarray) and _is_large_frame(source, preprocessing.size):
            return View(source, Box(0, 0, source.shape[1], source.shape[0]))  # the backend resizes it
        return preprocessing.view(source, crop)

    results = read_ahead(read, each_image(images))
    while batch := list(itertools.islice(results, backend.batch)):
        pixels = [view.pixels for _, view in batch if isinstance(view, View)]
        if embed_frame and any(_is_large_frame(image, preprocessing.size) for image in pixels):
            yield Batch(batch, np.concatenate([embed_frame(image) for image in pixels]))
        else:
            yield Batch.of(batch, backend)


def _is_large_frame(array: np.ndarray, size: int) -> bool:
    return array.dtype == np.uint8 and array.shape[2:] == (3,) and min(array.shape[:2]) > size
