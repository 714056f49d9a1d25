"""Keeps a head in step with a gallery that any process may change."""

import hashlib
import logging
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from fbn_runtime.bundle import Bundle
from fbn_runtime.console import Progress
from fbn_runtime.gallery import Gallery, Revision
from fbn_runtime.gallery.database import GalleryUnwritable
from fbn_runtime.gallery.derived import Derived
from fbn_runtime.gallery.shots import Intake
from fbn_runtime.head.calibration import Calibration
from fbn_runtime.head.classifier import Head
from fbn_runtime.head.fitting import calibrate, without_near_copies
from fbn_runtime.head.prototypes import Prototype

# Without base classes, the head is fitted to at most so many shots.
FITTED_SHOTS = 200
FITTED_SHOTS_A_CLASS = 20

log = logging.getLogger("fbn")


@dataclass
class _Unsaved:
    """What had to be worked out, and the gallery should keep for next time."""

    vectors: dict[str, np.ndarray] = field(default_factory=dict)
    prototypes: dict[str, Prototype] = field(default_factory=dict)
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
        self._base = bundle.base.prototypes() if bundle.base else {}
        self._base_id = _digest(bundle.base.calibration.arrays().values()) if bundle.base else ""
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
                head, names = Head(calibration), [info.name for info in self._gallery.classes()]
                self._unsaved.prototypes.clear()
            enrolled = self._prototypes(names, head_id, calibration)
            bases = self._gallery.bases()
            if revision.number and not self._unsaved.model and not self._derived.is_registered():
                self._unsaved.model = True
                if notice := self._derived.lost_base_classes():
                    log.warning("%s", notice)

        for name in names:
            parts = [self._base[base] for base in bases.get(name, ())]
            parts += [enrolled[name]] if name in enrolled else []
            if parts:
                head.table.put(name, Prototype.merge(parts))
            else:
                head.table.drop(name)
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
        head_id = _digest([repr(sample).encode()])
        if self._head and head_id == self._head_id:
            return head_id, self._head.calibration
        if (calibration := self._derived.calibration(head_id)) is None:
            self._require(photo for photos in classes for photo in photos)
            calibration = calibrate(
                [without_near_copies(self._vectors(photos)) for photos in sample], self._bundle.width
            )
            self._unsaved.calibration = calibration if sample else None
        else:
            self._unsaved.calibration = None
        return head_id, calibration

    def _prototypes(self, names: list[str], head_id: str, calibration: Calibration) -> dict[str, Prototype]:
        """Of the shots of each class that has any."""
        cached = self._derived.prototypes(names, head_id)
        photos = {name: [shot.id for shot in self._gallery.shots(name)] for name in names if name not in cached}
        self._require(photo for group in photos.values() for photo in group)
        made = {name: Prototype.of(calibration.whitening(self._vectors(ids))) for name, ids in photos.items() if ids}
        for name in names:
            self._unsaved.prototypes.pop(name, None)
        self._unsaved.prototypes |= made
        return cached | made

    def _require(self, photos: Iterable[str]) -> None:
        wanted = set(photos) - self._unsaved.vectors.keys()
        if missing := sorted(photo for photo in wanted if not self._derived.has_vectors(photo)):
            raise _NotEmbedded(missing)

    def _vectors(self, photos: list[str]) -> np.ndarray:
        fresh = self._unsaved.vectors
        return np.stack([fresh[photo] if photo in fresh else self._derived.vectors(photo) for photo in photos])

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
        if not (unsaved.vectors or unsaved.prototypes or unsaved.calibration or unsaved.model):
            return
        try:
            with self._gallery.database.transaction(write=True):
                self._derived.register()
                self._derived.put_vectors(unsaved.vectors)
                if self._gallery.revision() == self.revision:  # or another process has outdated them
                    self._derived.put_prototypes(unsaved.prototypes, self._head_id)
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
