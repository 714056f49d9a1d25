"""The shots of one session, from class folders or from a device's gallery, which is only read."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import TypeVar

from PIL import Image

from fbn_runtime.data.folders import class_folders
from fbn_runtime.errors import FbnError
from fbn_runtime.gallery import Gallery
from fbn_runtime.head.base import BaseStatistics
from fbn_runtime.head.fitting import spread
from fbn_runtime.head.prototypes import Prototype
from fbn_runtime.preprocessing import Preprocessing

T = TypeVar("T")
Photo = Path | Image.Image  # a file, or a gallery's copy


def read_shots(
    path: Path, base: BaseStatistics, most: int, most_classes: int | None = None
) -> tuple[list[tuple[str, Photo]], dict[str, Prototype]]:
    """A `balanced` choice of shots, each with its class, and the base classes as the device names them."""
    shots: list[tuple[str, Photo]]
    if path.is_dir():
        known, read = base.prototypes(), Preprocessing(8).read_each  # only to find which can be read
        chosen = balanced(class_folders(path), most, most_classes)
        shots = [(name, file) for name, files in chosen.items() for file, _ in read(files)]
    else:
        with closing(Gallery(path, base.names)) as gallery, gallery.database.transaction():
            rows, stored = base.prototypes(), balanced(gallery.photos_by_class(), most, most_classes)
            known = {name: Prototype.merge([rows[each] for each in bases]) for name, bases in gallery.bases().items()}
            shots = [(name, copy) for name, keys in stored.items() for key in keys if (copy := gallery.copy(key))]
    if not shots:
        raise FbnError(f"{path} holds no usable shot. Nothing was written.")
    return shots, known


def balanced(classes: Mapping[str, Sequence[T]], most: int, most_classes: int | None = None) -> dict[str, list[T]]:
    """Of more than `most` shots, an equal number of each class and at least one, evenly spaced."""
    if (total := sum(map(len, classes.values()))) <= most:
        return {name: list(shots) for name, shots in classes.items()}
    names = spread(list(classes), most_classes or len(classes))
    chosen = {name: spread(classes[name], max(most // len(names), 1)) for name in names}
    used = sum(map(len, chosen.values()))
    logging.getLogger("fbn").info("Of %d shots, %d are used, from %d classes.", total, used, len(chosen))
    return chosen
