"""Where an enrolment's shots wait for its one transaction, so that they need not fit in memory."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from fbn_runtime.gallery.database import GalleryUnwritable
from fbn_runtime.gallery.photos import Photo

MEMORY_BYTES = 8 * 2**20  # an ordinary enrolment never reaches the disk


class Shot(NamedTuple):
    """The stored copy of a photo of the class `name`, the `path` that it came from, and its `vectors` (views, D)."""

    name: str
    photo: Photo
    path: str | None
    vectors: np.ndarray


class _Entry(NamedTuple):
    name: str
    id: str
    path: str | None
    start: int
    png_length: int


class Spool:
    """`file` has each shot's vectors, and then its PNG if `keeps_photos`. Put them all in before reading any."""

    def __init__(self, file: IO[bytes], keeps_photos: bool) -> None:
        self._file, self._keeps_photos = file, keeps_photos
        self._entries: list[_Entry] = []
        self._shape: tuple[int, ...] = ()

    def put(self, shot: Shot) -> None:
        png = shot.photo.png if self._keeps_photos else b""
        self._entries.append(_Entry(shot.name, shot.photo.id, shot.path, self._file.tell(), len(png)))
        self._shape = shot.vectors.shape
        self._file.write(shot.vectors.astype(np.float32).tobytes() + png)

    def vectors(self, name: str) -> np.ndarray:
        """Of one class: (shots, views, D)."""
        starts = [entry.start for entry in self._entries if entry.name == name]
        return np.fromiter(map(self._vectors_at, starts), np.dtype((np.float32, self._shape)), len(starts))

    def shots(self) -> Iterator[Shot]:
        """In the order that they came."""
        for name, id, path, start, length in self._entries:
            vectors = self._vectors_at(start)
            yield Shot(name, Photo(id, self._file.read(length)), path, vectors)

    def _vectors_at(self, start: int) -> np.ndarray:
        self._file.seek(start)
        return np.frombuffer(self._file.read(4 * math.prod(self._shape)), np.float32).reshape(self._shape)


@contextmanager
def spool_for(gallery: Path, *, dry_run: bool) -> Iterator[Spool]:
    """In a nameless file on the gallery's disk, as /tmp may itself be memory. A dry run leaves that disk alone."""
    folder = None if dry_run else next(str(parent) for parent in gallery.absolute().parents if parent.exists())
    try:
        with tempfile.SpooledTemporaryFile(MEMORY_BYTES, dir=folder) as file:
            yield Spool(file, keeps_photos=not dry_run)
    except OSError as error:
        raise GalleryUnwritable(f"{gallery} cannot be used: {error.strerror}. Nothing was changed.") from error
