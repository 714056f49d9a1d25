"""The shots of one session, from class folders or from a device's gallery, which is only read."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image

from fbn_runtime.data.datasets import has_boxes
from fbn_runtime.data.folders import class_folders
from fbn_runtime.data.images import ImageSource, read_image
from fbn_runtime.errors import FbnError, ImageError
from fbn_runtime.gallery import Gallery
from fbn_runtime.gallery.photos import object_in
from fbn_runtime.head.base import BaseStatistics
from fbn_runtime.head.prototypes import Prototype
from fbn_runtime.preprocessing import Preprocessing

T = TypeVar("T")

MOST_SHOTS = 500  # every step sees them all
LEAST_A_CLASS = 5


class Shots(NamedTuple):
    """uint8 (N, size, size, 3) and the class name of each. `known` are the base classes, as the device names them."""

    pixels: np.ndarray
    names: list[str]
    known: dict[str, Prototype]


def read_shots(path: Path, base: BaseStatistics, preprocessing: Preprocessing) -> Shots:
    if has_boxes(path):
        raise FbnError(f"{path} holds boxes, and this network names whole photos. Enrol them, and give the gallery.")
    if path.is_dir():
        shots = Shots(*_read(class_folders(path), lambda photo: photo, preprocessing), base.prototypes())
    else:
        with closing(Gallery(path, base.names)) as gallery, gallery.database.transaction():
            known = known_classes(gallery, base)
            pixels, names = _read(
                gallery.photos_by_class(), lambda photo: object_in(stored_copy(gallery, photo)), preprocessing
            )
        shots = Shots(pixels, names, known)
    if not shots.names:
        raise FbnError(f"{path} holds no usable shot. Nothing was written.")
    if len({*shots.names, *shots.known}) < 2:
        raise FbnError(f"{path} has one class and no base class, so there is nothing to tell it from. Enrol another.")
    return shots


def known_classes(gallery: Gallery, base: BaseStatistics) -> dict[str, Prototype]:
    prototypes = base.prototypes()
    return {name: Prototype.merge([prototypes[each] for each in bases]) for name, bases in gallery.bases().items()}


def stored_copy(gallery: Gallery, photo: str) -> Image.Image:
    try:
        return read_image(gallery.photo(photo) or b"")
    except ImageError as error:
        raise gallery.database.damaged(f"the stored photo {photo} {error}") from error


def _read(
    classes: Mapping[str, Sequence[T]], source: Callable[[T], ImageSource], preprocessing: Preprocessing
) -> tuple[np.ndarray, list[str]]:
    """At most `MOST_SHOTS`, shared equally among the classes."""
    random, listed = np.random.default_rng(0), list(classes)
    chosen = [listed[index] for index in sorted(random.permutation(len(listed))[: MOST_SHOTS // LEAST_A_CLASS])]
    total = sum(map(len, classes.values()))
    most = MOST_SHOTS // len(chosen) if total > MOST_SHOTS else total
    images, names = [], []
    for name in chosen if total > MOST_SHOTS else listed:
        photos = [source(classes[name][index]) for index in sorted(random.permutation(len(classes[name]))[:most])]
        for _, image in preprocessing.read_each(photos):
            images.append(image)
            names.append(name)
    if total > MOST_SHOTS:
        logging.getLogger("fbn").info("Of %d shots, %d are used, from %d classes.", total, len(names), len(set(names)))
    return np.array(images), names
