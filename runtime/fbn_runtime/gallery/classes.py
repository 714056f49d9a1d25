"""Classes and their shots, and every change to them. None of this needs to run a model."""

import difflib
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from fbn_runtime.data.images import read_image
from fbn_runtime.data.names import NOT_THIS, class_name, class_or_not_this, natural_order, quoted, spelling
from fbn_runtime.errors import FbnError, ImageError
from fbn_runtime.gallery.database import Database
from fbn_runtime.gallery.photos import Photo, box_of

UNDO_DEPTH = 100
REVISIONS_KEPT = 1000


@dataclass(frozen=True)
class ClassInfo:
    """`shots` counts enrolled photos. A `base` class also rests on the photos that the model came with."""

    name: str
    shots: int
    base: bool


@dataclass(frozen=True)
class ShotInfo:
    """`source` is the path that it was enrolled from, if it had one."""

    id: str
    source: str | None


class Revision(NamedTuple):
    """`number` grows with every change, undoing too. The random `token` tells one file's history from another's."""

    number: int = 0
    token: int = 0


class Gallery:
    """The file at `path`, as seen by a model with these `base_classes`."""

    def __init__(self, path: str | os.PathLike[str], base_classes: Sequence[str] = ()) -> None:
        self.path = Path(path)
        self.database = Database(self.path)
        self.base_classes = frozenset(base_classes)

    def classes(self) -> list[ClassInfo]:
        with self.database.transaction():
            photos, bases = self.photos_by_class(), self.bases()
        names = sorted(photos.keys() | bases.keys(), key=natural_order)
        return [ClassInfo(name, len(photos.get(name, ())), name in bases) for name in names]

    def photos_by_class(self) -> dict[str, list[str]]:
        photos: dict[str, list[str]] = {}
        with self.database.transaction() as db:
            query = "SELECT class, photo FROM shots WHERE removed IS NULL AND class != ? ORDER BY 1, 2"
            for name, photo in db.execute(query, [NOT_THIS]):
                photos.setdefault(name, []).append(photo)
        return photos

    def revision(self) -> Revision:
        with self.database.transaction() as db:
            last = db.execute("SELECT number, token FROM revisions ORDER BY number DESC LIMIT 1").fetchone()
        return Revision(*last or ())

    def changed_since(self, earlier: Revision) -> list[str] | None:
        """The classes that changed, `NOT_THIS` too. None if `earlier` is long ago, or of a file since replaced."""
        with self.database.transaction() as db:
            if not db.execute("SELECT 1 FROM revisions WHERE number = ? AND token = ?", earlier).fetchone():
                return None
            query = "SELECT DISTINCT class FROM revisions WHERE number > ?"
            return [name for (name,) in db.execute(query, [earlier.number])]

    def bases(self, base_classes: Iterable[str] | None = None) -> dict[str, list[str]]:
        """For each class that has any, the base classes that go by its name; by default, the model's."""
        with self.database.transaction() as db:
            edits = dict(db.execute("SELECT base, class FROM base_edits WHERE removed IS NULL"))
        bases: dict[str, list[str]] = {}
        for base in sorted(self.base_classes if base_classes is None else base_classes):
            if (name := edits.get(base, base)) is not None:
                bases.setdefault(name, []).append(base)
        return bases

    def shots(self, name: str) -> list[ShotInfo]:
        """Of a class or of `NOT_THIS`, in the order of their ids, which does not depend on the order of enrolment."""
        with self.database.transaction() as db:
            query = "SELECT photo, source FROM shots WHERE class = ? AND removed IS NULL ORDER BY photo"
            return [ShotInfo(*row) for row in db.execute(query, [class_or_not_this(name)])]

    def classes_with(self, photo: str) -> list[str]:
        with self.database.transaction() as db:
            query = "SELECT class FROM shots WHERE photo = ? AND removed IS NULL ORDER BY class"
            return [name for (name,) in db.execute(query, [photo])]

    def photo(self, photo: str) -> bytes | None:
        """The stored copy of a shot, as a PNG."""
        with self.database.transaction() as db:
            row = db.execute("SELECT png FROM photos WHERE id = ?", [photo]).fetchone()
        return row[0] if row else None

    def copy(self, photo: str) -> Image.Image | None:
        """`photo`, decoded."""
        if (png := self.photo(photo)) is None:
            return None
        try:
            box_of(copy := read_image(png))
        except ImageError as error:
            raise self.database.damaged(f"the stored photo {photo} {error}") from error
        return copy

    def add(self, shots: Iterable[tuple[str, Photo, str | None]], summary: str) -> None:
        """Add each (class, photo, source) that is not there yet, as one change."""
        with self._change(summary) as (db, change):
            for name, photo, source in shots:
                db.execute("INSERT OR IGNORE INTO photos VALUES (?, ?)", photo)
                source = source and _absolute(source)
                db.execute("INSERT OR IGNORE INTO shots VALUES (?, ?, ?, ?, NULL)", [name, photo.id, source, change])

    def rename(self, old: str, new: str, *, merge: bool = False) -> bool:
        """With `merge`, `new` may be a class already, and gains all that `old` had. False if they are one."""
        old, new = self.existing(spelling(old)), class_name(new)
        if old == new:
            return False

        def check() -> None:
            if self.existing(old) and not merge and self._exists(new):
                raise FbnError(f"There is already a class {new!r}. To join the two, ask for a merge (--merge).")

        check()  # before a change makes the file, and again once no other writer can interfere
        with self._change(f"rename {old!r} to {new!r}") as (db, change):
            check()
            db.execute(
                "INSERT OR IGNORE INTO shots SELECT ?, photo, source, ?, NULL FROM shots"
                " WHERE class = ? AND removed IS NULL",
                [new, change, old],
            )
            self._vacate(db, change, old, new)
        return True

    def remove(self, name: str) -> None:
        """Remove a class, base or enrolled, with its shots; or all the shots of `NOT_THIS`."""
        name = self.existing(name)
        with self._change(f"remove {quoted(name)}") as (db, change):
            self._vacate(db, change, self.existing(name), None)

    def remove_shots(self, name: str, shots: Iterable[str]) -> int:
        """Each of `shots` is an id, its start, or the path or file name that the shot was enrolled from."""
        name = self.existing(name)
        photos = {self._find_shot(name, shot) for shot in shots}
        with self._change(f"remove {len(photos)} of the shots of {quoted(name)}") as (db, change):
            query = "UPDATE shots SET removed = ? WHERE class = ? AND photo = ? AND removed IS NULL"
            return db.executemany(query, [(change, name, photo) for photo in photos]).rowcount

    def last_change(self) -> str | None:
        """The summary of what `undo` would take back."""
        with self.database.transaction() as db:
            last = db.execute("SELECT summary FROM changes ORDER BY number DESC LIMIT 1").fetchone()
        return last[0] if last else None

    def undo(self) -> str:
        """Take back the last change that still stands, and return its summary."""
        with self.database.transaction(write=self.path.exists()) as db:
            last = db.execute("SELECT number, summary FROM changes ORDER BY number DESC LIMIT 1").fetchone()
            if last is None:
                raise FbnError(f"There is nothing to undo in {self.path}.")
            change, summary = last
            _announce(db, change)
            _delete(db, "added = ?", change)
            for table in ("shots", "base_edits"):
                db.execute(f"UPDATE {table} SET removed = NULL WHERE removed = ?", [change])
            db.execute("DELETE FROM changes WHERE number = ?", [change])
        return summary

    def existing(self, name: str) -> str:
        """The stored spelling of `name`, which must be a class, or `NOT_THIS` with some shots."""
        name = class_or_not_this(name)
        if not self._exists(name):
            if name == NOT_THIS:
                raise FbnError(f"There are no shots of {quoted(name)}. `fbn-edge enroll --unknown` adds some.")
            nearest = difflib.get_close_matches(name, [info.name for info in self.classes()], 1)
            advice = f"Did you mean {nearest[0]!r}?" if nearest else "`fbn-edge list` shows them all."
            raise FbnError(f"There is no class {name!r}. {advice}")
        return name

    def verify(self) -> None:
        """Read the whole file, and raise if any of it or any photo is damaged."""
        with self.database.transaction() as db:
            self.database.verify(db)
            for photo in map(Photo._make, db.execute("SELECT id, png FROM photos")):
                if not photo.is_whole():
                    raise self.database.damaged(f"the stored photo {photo.id} has changed")

    def close(self) -> None:
        self.database.close()

    def _exists(self, name: str) -> bool:
        return bool(self.shots(name)) or name in self.bases()

    def _find_shot(self, name: str, text: str) -> str:
        shots = self.shots(name)
        ends = Path(text).parts
        found = [shot.id for shot in shots if shot.source and ends and Path(shot.source).parts[-len(ends) :] == ends]
        found = found or [shot.id for shot in shots if shot.source == _absolute(text)]
        found = found or [shot.id for shot in shots if len(text) >= 4 and shot.id.startswith(text)]
        if len(found) != 1:
            raise FbnError(
                f"{text!r} names {len(found) or 'none'} of the shots of {quoted(name)}; expected one. "
                f"`fbn-edge list {'--unknown' if name == NOT_THIS else 'NAME'}` shows their ids."
            )
        return found[0]

    def _vacate(self, db: sqlite3.Connection, change: int, old: str, new: str | None) -> None:
        """End the shots of `old`, and point its base classes, those of other models too, at `new`."""
        db.execute("UPDATE shots SET removed = ? WHERE class = ? AND removed IS NULL", [change, old])
        bases = {
            base for (base,) in db.execute("SELECT base FROM base_edits WHERE class = ? AND removed IS NULL", [old])
        }
        bases.update(self.bases().get(old, ()))
        db.execute("UPDATE base_edits SET removed = ? WHERE class = ? AND removed IS NULL", [change, old])
        db.executemany("INSERT INTO base_edits VALUES (?, ?, ?, NULL)", [(base, new, change) for base in bases])

    @contextmanager
    def _change(self, summary: str) -> Iterator[tuple[sqlite3.Connection, int]]:
        with self.database.transaction(write=True) as db:
            # Above every row's number too, since the oldest changes are forgotten.
            (change,) = db.execute(
                "SELECT 1 + coalesce(max(last), 0) FROM (SELECT max(number) AS last FROM changes"
                " UNION SELECT max(added) FROM shots UNION SELECT max(added) FROM base_edits)"
            ).fetchone()
            yield db, change
            if _announce(db, change):
                db.execute("INSERT INTO changes VALUES (?, ?)", [change, summary])
                db.execute("DELETE FROM changes WHERE number <= ?", [change - UNDO_DEPTH])
                _delete(db, "removed <= ?", change - UNDO_DEPTH)


def _absolute(path: str) -> str:
    return os.path.abspath(path).encode(errors="replace").decode()  # noqa: PTH100 (a name may not be Unicode)


def _announce(db: sqlite3.Connection, change: int) -> bool:
    """Tell every reader which classes a change touched, if any, and drop their cached prototypes."""
    touched = db.execute(
        "SELECT class FROM shots WHERE added = :n OR removed = :n"
        " UNION SELECT base FROM base_edits WHERE added = :n OR removed = :n"
        " UNION SELECT class FROM base_edits WHERE (added = :n OR removed = :n) AND class IS NOT NULL",
        {"n": change},
    ).fetchall()
    db.executemany("INSERT INTO revisions (class, token) VALUES (?, random())", touched)
    db.execute("DELETE FROM revisions WHERE number <= (SELECT max(number) FROM revisions) - ?", [REVISIONS_KEPT])
    db.executemany("DELETE FROM prototypes WHERE class = ?", touched)
    return bool(touched)


def _delete(db: sqlite3.Connection, condition: str, change: int) -> None:
    """Delete rows for good, with the photos that only they held."""
    photos = db.execute(f"SELECT photo FROM shots WHERE {condition}", [change]).fetchall()
    for table in ("shots", "base_edits"):
        db.execute(f"DELETE FROM {table} WHERE {condition}", [change])
    orphans = [row for row in photos if not db.execute("SELECT 1 FROM shots WHERE photo = ?", row).fetchone()]
    db.executemany("DELETE FROM photos WHERE id = ?", orphans)
    db.executemany("DELETE FROM vectors WHERE photo = ?", orphans)
