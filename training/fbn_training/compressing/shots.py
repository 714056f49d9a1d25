"""The shots of one session, from class folders or from a device's gallery, which is only read."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import TypeVar

from fbn_runtime.data.folders import class_folders
from fbn_runtime.data.images import read_image
from fbn_runtime.errors import ImageError
from fbn_runtime.gallery import Gallery
from fbn_runtime.head.base import BaseStatistics
from fbn_runtime.head.fitting import spread
from fbn_runtime.head.prototypes import Prototype

T = TypeVar("T")


def read_shots(
    path: Path, base: BaseStatistics, most: int, most_classes: int | None = None
) -> tuple[Mapping[str, Sequence[Path | bytes]], dict[str, Prototype]]:
    """A `balanced` choice of each class's files or stored copies, and the base classes as the device names them."""
    prototypes = base.prototypes()
    if path.is_dir():
        return balanced(class_folders(path), most, most_classes), prototypes
    with closing(Gallery(path, base.names)) as gallery, gallery.database.transaction():
        known = {name: Prototype.merge([prototypes[each] for each in bases]) for name, bases in gallery.bases().items()}
        chosen = balanced(gallery.photos_by_class(), most, most_classes)
        return {name: [_stored_copy(gallery, photo) for photo in photos] for name, photos in chosen.items()}, known


def balanced(classes: Mapping[str, Sequence[T]], most: int, most_classes: int | None = None) -> dict[str, list[T]]:
    """Of more than `most` shots, an equal number of each class and at least one, evenly spaced."""
    if (total := sum(map(len, classes.values()))) <= most:
        return {name: list(shots) for name, shots in classes.items()}
    names = spread(list(classes), most_classes or len(classes))
    chosen = {name: spread(classes[name], max(most // len(names), 1)) for name in names}
    used = sum(map(len, chosen.values()))
    logging.getLogger("fbn").info("Of %d shots, %d are used, from %d classes.", total, used, len(chosen))
    return chosen


def _stored_copy(gallery: Gallery, photo: str) -> bytes:
    try:
        read_image(content := gallery.photo(photo) or b"")
    except ImageError as error:
        raise gallery.database.damaged(f"the stored photo {photo} {error}") from error
    return content
