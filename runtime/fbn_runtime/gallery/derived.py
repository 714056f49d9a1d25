"""What one model has derived from a gallery's photos. All of it can be made again from them."""

import io
import json
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from fbn_runtime.bundle import Bundle
from fbn_runtime.data.names import natural_order
from fbn_runtime.gallery.classes import Gallery
from fbn_runtime.gallery.database import sealed
from fbn_runtime.head.calibration import Calibration
from fbn_runtime.head.looks import Look


class Derived:
    """Every row is keyed by the model, so vectors of two models cannot meet.

    `head` is a hash of all that a class's looks were made with.
    """

    def __init__(self, gallery: Gallery, bundle: Bundle) -> None:
        self._gallery = gallery
        self._database = gallery.database
        self._bundle = bundle

    def has_vectors(self, photo: str) -> bool:
        with self._database.transaction() as db:
            query = "SELECT 1 FROM vectors WHERE photo = ? AND model = ?"
            return bool(db.execute(query, [photo, self._bundle.model_id]).fetchone())

    def vectors(self, photo: str) -> np.ndarray:
        """(views, D)."""
        with self._database.transaction() as db:
            query = "SELECT data FROM vectors WHERE photo = ? AND model = ?"
            (data,) = db.execute(query, [photo, self._bundle.model_id]).fetchone()
        return self._numbers(data).reshape(-1, self._bundle.width)

    def put_vectors(self, vectors: Mapping[str, np.ndarray]) -> None:
        with self._database.transaction(write=True) as db:
            db.executemany(
                "INSERT OR IGNORE INTO vectors SELECT id, ?, ? FROM photos WHERE id = ?",
                ((self._bundle.model_id, _sealed_rows(rows), photo) for photo, rows in vectors.items()),
            )

    def looks(self, names: Iterable[str], head: str) -> dict[str, list[Look]]:
        """Of those classes' shots alone, where they are cached."""
        query = "SELECT data FROM prototypes WHERE class = ? AND model = ? AND head = ?"
        with self._database.transaction() as db:
            return {
                name: list(map(Look.unpacked, self._numbers(data).reshape(-1, Look.packed_length(self._bundle.width))))
                for name in names
                for (data,) in db.execute(query, [name, self._bundle.model_id, head])
            }

    def put_looks(self, classes: Mapping[str, Sequence[Look]], head: str) -> None:
        with self._database.transaction(write=True) as db:
            for name, looks in classes.items():
                shots, data = sum(look.prototype.photos for look in looks), np.stack([look.packed() for look in looks])
                row = name, self._bundle.model_id, head, shots, _sealed_rows(data)
                db.execute("REPLACE INTO prototypes VALUES (?, ?, ?, ?, ?)", row)

    def calibration(self, head: str) -> Calibration | None:
        with self._database.transaction() as db:
            query = "SELECT data FROM calibrations WHERE model = ? AND head = ?"
            row = db.execute(query, [self._bundle.model_id, head]).fetchone()
        return Calibration.from_arrays(np.load(io.BytesIO(self._database.unsealed(row[0])))) if row else None

    def put_calibration(self, calibration: Calibration, head: str) -> None:
        np.savez(buffer := io.BytesIO(), **calibration.arrays())  # type: ignore[arg-type]
        with self._database.transaction(write=True) as db:
            row = [self._bundle.model_id, head, sealed(buffer.getvalue())]
            db.execute("REPLACE INTO calibrations VALUES (?, ?, ?)", row)

    def lost_base_classes(self) -> str | None:
        """A notice that names the classes which only other models of this gallery know, if there are any."""
        with self._database.transaction() as db:
            others = {name for (names,) in db.execute("SELECT base_classes FROM models") for name in json.loads(names)}
            lost = self._gallery.bases(others).keys() - self._gallery.bases().keys()
        if not lost:
            return None
        return (
            f"This model lacks base classes that an earlier one had: {', '.join(sorted(lost, key=natural_order))}. "
            "Only their enrolled shots count now; --base at export brings them back."
        )

    def is_registered(self) -> bool:
        with self._database.transaction() as db:
            return bool(db.execute("SELECT 1 FROM models WHERE id = ? AND base_classes = ?", self._entry()).fetchone())

    def register(self) -> None:
        with self._database.transaction(write=True) as db:
            db.execute("INSERT OR IGNORE INTO models VALUES (?, ?)", self._entry())

    def _entry(self) -> tuple[str, str]:
        return self._bundle.model_id, json.dumps(sorted(self._bundle.base_classes, key=natural_order))

    def _numbers(self, blob: bytes) -> np.ndarray:
        return np.frombuffer(self._database.unsealed(blob), "<f4")


def _sealed_rows(rows: np.ndarray) -> bytes:
    return sealed(rows.astype("<f4").tobytes())
