"""Packs: enrolled classes in a zip, to carry from one device to another.

A pack holds photos and names, and nothing of a model or of the device that made it. Importing embeds the photos
anew and adds them to a set, which is why any model can read a pack, and why neither order nor repetition matters.
"""

import json
import logging
import os
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from fbn_runtime.console import Progress, quietly
from fbn_runtime.data.images import read_image
from fbn_runtime.data.names import NOT_THIS, class_or_not_this, natural_order, quoted
from fbn_runtime.errors import FbnError, check_version
from fbn_runtime.gallery import Change, Gallery
from fbn_runtime.gallery.photos import Photo
from fbn_runtime.gallery.spool import Shot
from fbn_runtime.outputs import PACK, write_output
from fbn_runtime.recognizer import Recognizer

FORMAT = 2  # adds `unknown`. A pack that has none is still of format 1, so that every release reads it
MANIFEST = "pack.json"
MAX_MANIFEST_BYTES = 64 * 2**20
MAX_PHOTO_BYTES = 2**20  # more than the largest stored copy, even uncompressed


class Imported(NamedTuple):
    """A class of the packs: how many of its shots were `added`, by which `change`, and how many were there already."""

    name: str
    added: int
    duplicates: int
    change: Change | None


def write_pack(gallery: Gallery, path: str | os.PathLike[str], names: Iterable[str] = ()) -> dict[str, int]:
    """Pack the named classes, or all that have shots, and return the number of shots of each. `NOT_THIS` is one."""
    classes = _photos(gallery)
    if chosen := [gallery.existing(name) for name in names]:
        if bare := [name for name in chosen if name not in classes]:
            raise FbnError(f"{bare[0]!r} has no enrolled shots to pack; a base class travels in the model.")
        classes = {name: photos for name, photos in classes.items() if name in chosen}
    if not classes:
        raise FbnError(f"There are no enrolled shots to pack in {gallery.path}.")
    _note_renamed(gallery, classes)
    with (
        write_output(Path(path), PACK) as file,
        zipfile.ZipFile(file, "w") as archive,
    ):  # fixed dates: equal packs are equal
        archive.writestr(zipfile.ZipInfo(MANIFEST), _manifest(classes))
        for photo in sorted({photo for photos in classes.values() for photo in photos}):
            if (png := gallery.photo(photo)) is None:  # one long transaction would hold up every other process
                raise FbnError(f"A shot in {gallery.path} was erased meanwhile. Pack it again.")
            if not Photo(photo, png).is_whole():
                raise gallery.database.damaged(f"the stored photo {photo} has changed")
            archive.writestr(zipfile.ZipInfo(f"photos/{photo}.png"), png)
    return {name: len(classes[name]) for name in sorted(classes, key=natural_order)}


def import_packs(
    recognizer: Recognizer, paths: Sequence[str | os.PathLike[str]], progress: Progress = quietly
) -> list[Imported]:
    """Add the packs' shots to the classes of their names, as one change. If any is damaged, nothing changes."""
    gallery, change = recognizer.gallery, None
    with ExitStack() as files:
        packs = [_Pack(Path(path), files) for path in paths]
        offered: dict[str, dict[str, _Pack]] = {}
        for pack in packs:
            pack.verify(progress)
            for name, photos in pack.classes.items():
                offered.setdefault(name, {}).update(dict.fromkeys(photos, pack))

        known = {(name, photo) for name, photos in _photos(gallery).items() for photo in photos}
        new = {
            name: {photo: pack for photo, pack in offered[name].items() if (name, photo) not in known}
            for name in sorted(offered, key=natural_order)
        }
        if holders := {photo: pack for photos in new.values() for photo, pack in photos.items()}:
            # Before the change, or a process that is watching would stop to embed them itself.
            vectors = {
                photo: recognizer.intake.embed(read_image(pack.photo(photo).png))
                for photo, pack in progress(holders.items(), "Embedding", len(holders))
            }
            shots = (Shot(name, pack.photo(id), None, vectors[id]) for name in new for id, pack in new[name].items())
            what = packs[0].name if len(packs) == 1 else f"{len(packs)} packs"
            change = recognizer.intake.store(shots, f"import {what}")
            recognizer.calibration()  # saves the prototypes, so that the next start is quick
    return [Imported(name, len(new[name]), len(offered[name]) - len(new[name]), change) for name in new]


class _Pack:
    """Photos are read one at a time, so a pack may be larger than the memory."""

    def __init__(self, path: Path, files: ExitStack) -> None:
        self.name, self._path = repr(path.name), path
        file = files.enter_context(path.open("rb"))
        with self._reading():
            self._archive = zipfile.ZipFile(file)
            manifest = json.loads(self._member(MANIFEST, MAX_MANIFEST_BYTES))
            check_version(path, "pack", manifest["format"], FORMAT)
            self.classes: dict[str, list[str]] = manifest["classes"]
            if "unknown" in manifest:
                self.classes[NOT_THIS] = manifest["unknown"]
            for name, photos in self.classes.items():
                if not _is_name(name) or not isinstance(photos, list) or not photos:
                    raise ValueError(f"the class {quoted(name)} is malformed")

    def photo(self, photo: str) -> Photo:
        with self._reading():
            return Photo(photo, self._member(f"photos/{photo}.png", MAX_PHOTO_BYTES))

    def verify(self, progress: Progress) -> None:
        with self._reading():
            for photo in progress({photo for photos in self.classes.values() for photo in photos}, "Checking"):
                if not self.photo(photo).is_whole():
                    raise ValueError(f"the photo {photo} has changed")

    def _member(self, name: str, most: int) -> bytes:
        if name not in self._archive.NameToInfo:
            raise ValueError(f"it has no {name}")
        with self._archive.open(name) as member:
            if len(content := member.read(most + 1)) > most:
                raise ValueError(f"{name} is too large")
        return content

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except FbnError:
            raise
        except Exception as error:  # zipfile, zlib and json each have their own
            raise FbnError(
                f"{self._path} is damaged, or is no pack ({error}). Nothing was changed; copy it again."
            ) from error


def _photos(gallery: Gallery) -> dict[str, list[str]]:
    """Of each class, and of `NOT_THIS`."""
    with gallery.database.transaction():
        unknown = [shot.id for shot in gallery.shots(NOT_THIS)]
        return gallery.photos_by_class() | ({NOT_THIS: unknown} if unknown else {})


def _manifest(photos: dict[str, list[str]]) -> str:
    manifest = {"format": 1, "classes": {name: ids for name, ids in photos.items() if name != NOT_THIS}}
    if NOT_THIS in photos:
        manifest |= {"format": FORMAT, "unknown": photos[NOT_THIS]}
    return json.dumps(manifest, indent=2, ensure_ascii=False)


def _is_name(text: str) -> bool:
    try:
        return class_or_not_this(text) == text
    except FbnError:
        return False


def _note_renamed(gallery: Gallery, names: Iterable[str]) -> None:
    bases = gallery.bases()
    for name in names:
        for base in bases.get(name, ()):
            if base != name:
                logging.getLogger("fbn").warning(
                    "%r is the base class %r renamed. A pack holds only shots, so rename it on each device.", name, base
                )
