"""From whatever a caller passes to one image at a time."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from PIL import Image

from fbn_runtime.data.crops import Boxed
from fbn_runtime.data.folders import find_photos
from fbn_runtime.data.images import ImageSource, path_of

Images: TypeAlias = ImageSource | Boxed | Iterable[ImageSource | Boxed]


class Query(NamedTuple):
    """An image, and any objects in it that the caller has boxed."""

    image: ImageSource
    objects: Sequence[Boxed] = ()


def each_image(images: Images) -> Iterator[ImageSource | Boxed]:
    """One image or many, with folders replaced by their images."""
    if isinstance(images, np.ndarray):
        single = images.ndim != 4
    else:
        single = isinstance(images, str | bytes) or not isinstance(images, Iterable)
    sources: Any = [images] if single else images
    is_stream = not single and isinstance(sources, Iterator)  # a camera fills one buffer again, and we read ahead
    for source in sources:
        if is_stream and isinstance(source, Boxed):
            yield replace(source, image=_copied(source.image))
        elif isinstance(source, str | os.PathLike):
            yield from find_photos([source])
        else:
            yield _copied(source) if is_stream else source


def each_query(images: Images) -> Iterator[Query]:
    """Neighbouring boxes in the same image make one query, so that it is decoded once."""
    boxed: list[Boxed] = []
    for source in each_image(images):
        if boxed and not (isinstance(source, Boxed) and _is_same(source.image, boxed[0].image)):
            yield Query(boxed[0].image, boxed)
            boxed = []
        if isinstance(source, Boxed):
            boxed.append(source)
        else:
            yield Query(source)
    if boxed:
        yield Query(boxed[0].image, boxed)


def _copied(image: ImageSource) -> ImageSource:
    return image.copy() if isinstance(image, np.ndarray | Image.Image) else image


def _is_same(first: ImageSource, second: ImageSource) -> bool:
    return first is second or (path_of(first) is not None and path_of(first) == path_of(second))
