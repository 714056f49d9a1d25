"""Keeps a head in step with a gallery that any process may change."""

import hashlib
import itertools
import logging
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from fbn_runtime.bundle import Bundle
from fbn_runtime.console import Progress
from fbn_runtime.data.names import NOT_THIS
from fbn_runtime.gallery import Gallery, Revision
from fbn_runtime.gallery.database import GalleryUnwritable
from fbn_runtime.gallery.derived import Derived
from fbn_runtime.gallery.shots import Intake
from fbn_runtime.head.calibration import Calibration
from fbn_runtime.head.classifier import Head
from fbn_runtime.head.fitting import calibrate_on_shots
from fbn_runtime.head.looks import Look, Space

RULE = b"2"  # raise it when looks or calibrations are made otherwise, and cached ones are made again
# Without base classes, the head is fitted to at most so many shots.
FITTED_SHOTS = 200
FITTED_SHOTS_A_CLASS = 20

log = logging.getLogger("fbn")


@dataclass
class _Unsaved:
    """What had to be worked out, and the gallery should keep for next time."""

    vectors: dict[str, np.ndarray] = field(default_factory=dict)
    looks: dict[str, list[Look]] = field(default_factory=dict)
    calibration: Calibration | None = None
    model: bool = False


class _NotEmbedded(Exception):
    def __init__(self, photos: list[str]) -> None:
        self.photos = photos


class LiveHead:
    """The head is a function of the bundle and of the gallery's contents. One thread at a time may use it."""

    def __init__(self, bundle: Bundle, gallery: Gallery, intake: Intake, progress: Progress) -> None:
        self._bundle, self._gallery, self._intake, self._progress = bundle, gallery, intake, progress
        self._derived = Derived(gallery, bundle)
        self._space = Space(bundle.reference, bundle.base)
        self._base = self._space.base_looks()
        fitted = [array for part in (bundle.base, bundle.reference) if part for array in part.arrays().values()]
        self._base_id = _digest([RULE, *fitted])
        self._head: Head | None = None
        self._head_id = ""
        self.revision = Revision()
        self._version: object = None
        self._unsaved = _Unsaved()

    def current(self, *, save: bool = True) -> Head:
        """The head for the gallery as it is now. Only the classes that changed are read again."""
        gone: set[str] = set()
        while True:
            try:
                head = self._refresh()
                break
            except _NotEmbedded as missing:  # outside the transaction, so that writers need not wait
                if gone.issuperset(missing.photos):
                    raise self._gallery.database.damaged("a stored photo is missing") from None
                gone = self._embed_stored(missing.photos)
        if save:
            self._save()
        return head

    def _refresh(self) -> Head:
        version = self._gallery.database.version()
        if self._head and version == self._version:
            return self._head
        with self._gallery.database.transaction():
            revision = self._gallery.revision()
            if self._head and revision == self.revision:
                self._version = version
                return self._head
            head_id, calibration = self._calibration()
            head, names = self._head, self._gallery.changed_since(self.revision)
            if head is None or names is None or head_id != self._head_id:
                head = Head(calibration, self._space, is_from_shots=not self._bundle.base)
                names = [NOT_THIS, *(info.name for info in self._gallery.classes())]
                self._unsaved.looks.clear()
            enrolled = self._looks(names, head_id, calibration)
            bases = self._gallery.bases()
            if revision.number and not self._unsaved.model and not self._derived.is_registered():
                self._unsaved.model = True
                if notice := self._derived.lost_base_classes():
                    log.warning("%s", notice)

        for name in names:
            if name == NOT_THIS:
                head.put_negatives(enrolled.get(name, ()))
            else:
                head.put(
                    name, self._space.join([self._base[base] for base in bases.get(name, ())], enrolled.get(name, ()))
                )
        head.base_classes = len(bases)
        self._head, self._head_id, self.revision = head, head_id, revision
        return head

    def _calibration(self) -> tuple[str, Calibration]:
        """A hash that identifies the calibration, and the calibration."""
        if self._bundle.base:
            return self._base_id, self._bundle.base.calibration
        sample, room = [], FITTED_SHOTS
        classes = sorted(self._gallery.photos_by_class().values())
        for photos in classes:  # by hash: names and order play no part
            if photos := photos[: min(room, FITTED_SHOTS_A_CLASS)]:
                sample.append(photos)
                room -= len(photos)
        head_id = _digest([repr((self._base_id, sample)).encode()])
        if self._head and head_id == self._head_id:
            return head_id, self._head.calibration
        if (calibration := self._derived.calibration(head_id)) is None:
            self._require(photo for photos in classes for photo in photos)
            looks = [look for photos in sample for look in self._space.split(self._vectors(photos))]
            calibration = calibrate_on_shots(looks, self._bundle.width)
            self._unsaved.calibration = calibration if sample else None
        else:
            self._unsaved.calibration = None
        return head_id, calibration

    def _looks(self, names: list[str], head_id: str, calibration: Calibration) -> dict[str, list[Look]]:
        """Of the shots of each class that has any. Each "not this" photo is a look of its own."""
        cached, made = self._derived.looks(names, head_id), {}
        photos = {name: [shot.id for shot in self._gallery.shots(name)] for name in names if name not in cached}
        self._require(photo for group in photos.values() for photo in group)
        for name, ids in photos.items():
            if ids:
                groups = self._vectors(ids)[:, None] if name == NOT_THIS else self._space.split(self._vectors(ids))
                made[name] = [self._space.look(group, calibration.whitening) for group in groups]
        for name in names:
            self._unsaved.looks.pop(name, None)
        self._unsaved.looks |= made
        return cached | made

    def _require(self, photos: Iterable[str]) -> None:
        wanted = set(photos) - self._unsaved.vectors.keys()
        if missing := sorted(photo for photo in wanted if not self._derived.has_vectors(photo)):
            raise _NotEmbedded(missing)

    def _vectors(self, photos: list[str]) -> np.ndarray:
        fresh = self._unsaved.vectors
        each = (fresh[photo] if photo in fresh else self._derived.vectors(photo) for photo in photos)
        first = next(each)
        return np.fromiter(itertools.chain([first], each), np.dtype((np.float32, first.shape)), len(photos))

    def _embed_stored(self, photos: list[str]) -> set[str]:
        """Returns those that are gone, as when another process has just undone their enrolment."""
        log.info("Embedding %d stored shots with this model, once.", len(photos))
        gone = set()
        for photo in self._progress(photos, "Embedding", len(photos)):
            if (copy := self._gallery.copy(photo)) is None:
                gone.add(photo)
            else:
                self._unsaved.vectors[photo] = self._intake.embed(copy)
        return gone

    def _save(self) -> None:
        """In one transaction. A gallery that cannot be written still predicts."""
        unsaved, self._unsaved = self._unsaved, _Unsaved()
        if not (unsaved.vectors or unsaved.looks or unsaved.calibration or unsaved.model):
            return
        try:
            with self._gallery.database.transaction(write=True):
                self._derived.register()
                self._derived.put_vectors(unsaved.vectors)
                if self._gallery.revision() == self.revision:  # or another process has outdated them
                    self._derived.put_looks(unsaved.looks, self._head_id)
                    if unsaved.calibration:
                        self._derived.put_calibration(unsaved.calibration, self._head_id)
        except GalleryUnwritable as error:
            log.warning(
                "%s cannot be written (%s), so it will be slower to open.",
                self._gallery.path,
                error.__cause__,
            )


def _digest(parts: Iterable[bytes | np.ndarray]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part if isinstance(part, bytes) else part.tobytes())
    return digest.hexdigest()[:16]
