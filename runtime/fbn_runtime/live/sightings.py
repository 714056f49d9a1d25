"""Unknown objects that a camera saw, kept in a folder until someone names them.

Each is a PNG like the gallery's own copies, and carries its embedding in a text chunk. So the folder is all the
state there is: processes may share it, and its files may be enrolled or deleted by hand.
"""

import base64
import logging
import os
import re
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, PngImagePlugin

from fbn_plugins.files import atomic_write
from fbn_runtime.data.images import OWN_NOTE
from fbn_runtime.data.names import NOT_THIS
from fbn_runtime.errors import FbnError
from fbn_runtime.gallery.photos import encode, shrink
from fbn_runtime.head.calibration import Calibration
from fbn_runtime.head.prototypes import Prototype, Table
from fbn_runtime.head.whitening import unit
from fbn_runtime.preprocessing import is_blank
from fbn_runtime.recognizer import Recognizer

MEGABYTES = 200
MOST_FILES = 2000  # each is compared with every newcomer
SKETCH = 16  # a picture is averaged to so many cells a side
SAME_LEVELS = 12  # of 255: no cell of a near-duplicate differs by more, once a change of exposure is taken out
SAME_DISTANCE = 0.5  # or 1 − its whitened cosine is under this share of a class's variance
GROUP_KEEP = 0.85  # a sighting joins a group if it scores as this share of known objects do with their class
GROUP_COSINE = 0.5  # instead, about the sightings' own mean, while there are too few shots to tell that

_NAME = re.compile(r"unknown-([0-9]+)-([0-9a-f]{24})\.png")  # a serial number, as these boards' clocks jump


@dataclass
class Sighting:
    """`id` is the one that it would have as a shot. `time` is in seconds since 1970."""

    serial: int
    id: str
    path: Path
    size: int
    time: float
    vector: np.ndarray
    sketch: np.ndarray
    whitened: tuple[Calibration, np.ndarray] | None = None


class Group(NamedTuple):
    """Sightings that look alike, and the class that they look most like."""

    sightings: list[Sighting]
    nearest: str | None


class Sightings:
    """Past `megabytes`, the oldest are deleted. No other file in the folder is touched. Threads may share one."""

    def __init__(self, folder: str | os.PathLike[str], recognizer: Recognizer, megabytes: float = MEGABYTES) -> None:
        if recognizer.finder.proposes:
            raise FbnError("A detector reports only the classes that it knows, so it has no unknown sightings to keep.")
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self._recognizer, self._most_bytes = recognizer, megabytes * 10**6
        self._key = f"{OWN_NOTE}{recognizer.bundle.model_id}"
        self._known: dict[str, Sighting | None] = {}  # by file name; None for a file that cannot be read
        self._lock = threading.Lock()
        self._has_warned = False
        self.all()  # now, since another model's take time to embed

    def offer(self, pixels: np.ndarray, vector: np.ndarray) -> bool:
        """Keep an RGB frame with its embedding (D,), unless it is blank or much like one that is kept."""
        copy = shrink(pixels)
        sketch = np.asarray(copy.resize((SKETCH, SKETCH), Image.Resampling.BOX))
        kept = self.all()
        if is_blank(pixels) or self._is_duplicate(vector, sketch, kept):
            return False
        notes = PngImagePlugin.PngInfo()
        notes.add_text(self._key, base64.b64encode(vector.astype("<f4").tobytes() + sketch.tobytes()).decode())
        photo = encode(copy, notes)
        room = self._most_bytes - len(photo.png)
        serial = kept[-1].serial + 1 if kept else 1
        try:
            if room < 0:
                raise OSError(0, "one sighting is larger than the cap")
            room -= sum(sighting.size for sighting in kept)
            while room < 0 or len(kept) >= MOST_FILES:
                oldest = kept.pop(0)
                oldest.path.unlink(missing_ok=True)
                room += oldest.size
            with atomic_write(self.folder / f"unknown-{serial:06}-{photo.id}.png") as file:
                file.write(photo.png)
        except OSError as error:  # a full disk must not stop the watching
            if not self._has_warned:
                logging.getLogger("fbn").warning("Sightings cannot be kept in %s: %s.", self.folder, error.strerror)
            self._has_warned = True
            return False
        return True

    def all(self) -> list[Sighting]:
        """Oldest first."""
        with self._lock:
            names = os.listdir(self.folder) if self.folder.is_dir() else []  # noqa: PTH208
            self._known = {name: self._known[name] if name in self._known else self._load(name) for name in names}
            return sorted(filter(None, self._known.values()), key=lambda sighting: (sighting.serial, sighting.id))

    def find(self, ids: Iterable[str]) -> list[Sighting]:
        by_id = {sighting.id: sighting for sighting in self.all()}
        try:
            return [by_id[each] for each in ids]
        except KeyError as error:
            raise FbnError(f"There is no sighting {error}. Newer ones may have taken its place.") from error

    def discard(self, ids: Iterable[str]) -> int:
        wanted = set(ids)
        paths = [sighting.path for sighting in self.all() if sighting.id in wanted]
        for path in paths:
            path.unlink(missing_ok=True)
        return len(paths)

    def groups(self) -> list[Group]:
        """Those that are not enrolled, largest group first. They stay in the folder, so `undo` brings them back."""
        enrolled = {photo for photos in self._recognizer.gallery.photos_by_class().values() for photo in photos}
        enrolled.update(shot.id for shot in self._recognizer.gallery.shots(NOT_THIS))
        waiting = [sighting for sighting in self.all() if sighting.id not in enrolled]
        if not waiting:
            return []
        calibration, raw = self._recognizer.calibration(), _vectors(waiting)
        vectors = _whitened(waiting, calibration) if calibration.can_reject else unit(raw - raw.mean(0))
        groups = [[waiting[index] for index in members] for members in _cluster(vectors, calibration)]
        groups.sort(key=lambda group: (len(group), group[-1].serial), reverse=True)
        detections = self._recognizer.classify(np.array([_vectors(group).mean(0) for group in groups]))
        nearest = [detection.top[0].label if detection.top else None for detection in detections]
        return list(map(Group, groups, nearest))

    def _is_duplicate(self, vector: np.ndarray, sketch: np.ndarray, kept: list[Sighting]) -> bool:
        """Pixels catch a still scene under any model. Embeddings catch one that sways, once the head is fitted."""
        if not kept:
            return False
        changes = np.stack([sighting.sketch for sighting in kept]).astype(np.float32) - sketch
        changes -= changes.mean((1, 2, 3), keepdims=True)
        if np.abs(changes).max((1, 2, 3)).min() <= SAME_LEVELS:
            return True
        calibration = self._recognizer.calibration()
        cosine = (_whitened(kept, calibration) @ calibration.whitening(vector)).max()
        return bool(1 - cosine < SAME_DISTANCE * calibration.noise)

    def _load(self, name: str) -> Sighting | None:
        if not (match := _NAME.fullmatch(name)):
            return None
        path = self.folder / name
        with suppress(OSError, ValueError, FbnError), Image.open(path, formats=["PNG"]) as image:
            if self._key in image.info:
                data, width = base64.b64decode(image.info[self._key]), self._recognizer.bundle.width
                vector = np.frombuffer(data, "<f4", width)
                sketch = np.frombuffer(data, np.uint8, offset=4 * width).reshape(SKETCH, SKETCH, 3)
            else:
                vector = self._recognizer.embed(path)[0]
                sketch = np.asarray(image.convert("RGB").resize((SKETCH, SKETCH), Image.Resampling.BOX))
            status = path.stat()
            return Sighting(int(match[1]), match[2], path, status.st_size, status.st_mtime, vector, sketch)
        return None


def _vectors(sightings: list[Sighting]) -> np.ndarray:
    return np.array([sighting.vector for sighting in sightings])


def _whitened(sightings: list[Sighting], calibration: Calibration) -> np.ndarray:
    """(N, D). Each is worked out once for a calibration."""
    rows = []
    for sighting in sightings:
        if not (cached := sighting.whitened) or cached[0] is not calibration:
            sighting.whitened = cached = calibration, calibration.whitening(sighting.vector)
        rows.append(cached[1])
    return np.array(rows)


def _cluster(vectors: np.ndarray, calibration: Calibration) -> list[list[int]]:
    """Indices into unit-length (N, D). Each joins the group that would claim it as a class, or starts one."""
    groups: list[list[int]] = []
    table = Table(calibration.noise, calibration.width)
    for index, vector in enumerate(vectors):
        place = len(groups)
        if groups:
            indices, scores = table.rank(vector[None])
            photos = len(groups[best := int(indices[0, 0])])
            least = calibration.threshold(photos, GROUP_KEEP) if calibration.can_reject else GROUP_COSINE
            place = best if scores[0, 0] >= least else place
        if place == len(groups):
            groups.append([])
        groups[place].append(index)
        table.put(str(place), Prototype.of(vectors[groups[place], None]))
    return groups
