"""Where an enrolment's photos wait for its one transaction, so that they need not fit in memory."""

import os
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


class Spool:
    """`shots` have all but their PNGs, which are in `file`."""

    def __init__(self, file: IO[bytes]) -> None:
        self.shots: list[Shot] = []
        self._file, self._starts = file, list[int]()

    def put(self, shot: Shot) -> None:
        self._starts.append(self._file.tell())
        self._file.write(shot.photo.png)
        self.shots.append(shot._replace(photo=shot.photo._replace(png=b"")))

    def drain(self) -> Iterator[Shot]:
        """Last first, so that the file shrinks as the gallery grows."""
        while self.shots:
            shot, start = self.shots.pop(), self._starts.pop()
            self._file.seek(start)
            png = self._file.read()
            self._file.truncate(start)
            yield shot._replace(photo=shot.photo._replace(png=png))


@contextmanager
def spool_for(gallery: Path, *, dry_run: bool) -> Iterator[Spool]:
    """In a nameless file on the gallery's disk, as /tmp may itself be memory."""
    folder = next(parent for parent in gallery.absolute().parents if parent.exists())
    try:
        with (
            Path(os.devnull).open("wb") if dry_run else tempfile.SpooledTemporaryFile(MEMORY_BYTES, dir=folder) as file
        ):
            yield Spool(file)
    except OSError as error:
        raise GalleryUnwritable(f"{gallery} cannot be used: {error.strerror}. Nothing was changed.") from error
