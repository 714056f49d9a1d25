"""Classes and their shots, and every change to them. None of this needs to run a model."""

import difflib
import os
import sqlite3
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from fbn_runtime.console import count
from fbn_runtime.data.images import read_image
from fbn_runtime.data.names import NOT_THIS, class_name, class_or_not_this, natural_order, quoted, spelling
from fbn_runtime.errors import FbnError, ImageError
from fbn_runtime.gallery import history
from fbn_runtime.gallery.database import Database
from fbn_runtime.gallery.history import Change
from fbn_runtime.gallery.photos import Photo, box_of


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
    """The file at `path`, as seen by a model with these `base_classes`.

    A method that changes it returns the `Change`, or None if there was nothing to do.
    """

    def __init__(self, path: str | os.PathLike[str], base_classes: Sequence[str] = ()) -> None:
        if os.fspath(path) in (":memory:", ""):  # SQLite's names for a database that has no file
            raise FbnError(
                f"A gallery is a file, and {os.fspath(path)!r} names none. For a trial, use a temporary one."
            )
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
        """The stored copy of a shot, as a PNG, even if only the history holds it."""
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

    def add(self, shots: Iterable[tuple[str, Photo, str | None]], summary: str) -> Change | None:
        """Add each (class, photo, source) that is not there yet, as one change."""
        with self.database.transaction(write=True) as db:
            number = history.next_number(db)
            for name, photo, source in shots:
                db.execute("INSERT OR IGNORE INTO photos VALUES (?, ?)", photo)
                source = source and _absolute(source)
                db.execute("INSERT OR IGNORE INTO shots VALUES (?, ?, ?, ?, NULL)", [name, photo.id, source, number])
            return history.record(db, number, summary)

    def rename(self, old: str, new: str, *, merge: bool = False) -> Change | None:
        """With `merge`, `new` may be a class already, and gains all that `old` had."""
        old, new = self.existing(spelling(old)), class_name(new)
        if old == new:
            return None

        def check() -> None:
            if self.existing(old) and not merge and self._exists(new):
                raise FbnError(f"There is already a class {new!r}. To join the two, ask for a merge (--merge).")

        check()  # before a change makes the file, and again once no other writer can interfere
        with self.database.transaction(write=True) as db:
            check()
            number = history.next_number(db)
            db.execute(
                "INSERT OR IGNORE INTO shots SELECT ?, photo, source, ?, NULL FROM shots"
                " WHERE class = ? AND removed IS NULL",
                [new, number, old],
            )
            self._vacate(db, number, old, new)
            return history.record(db, number, f"rename {old!r} to {new!r}")

    def remove(self, name: str) -> Change | None:
        """Remove a class, base or enrolled, with its shots; or all the shots of `NOT_THIS`."""
        name = self.existing(name)
        with self.database.transaction(write=True) as db:
            self._vacate(db, number := history.next_number(db), self.existing(name), None)
            return history.record(db, number, f"remove {quoted(name)}")

    def remove_shots(self, name: str, shots: Iterable[str]) -> Change | None:
        """Each of `shots` is as for `find_shot`."""
        name = self.existing(name)
        photos = {self.find_shot(name, shot) for shot in shots}
        with self.database.transaction(write=True) as db:
            number = history.next_number(db)
            query = "UPDATE shots SET removed = ? WHERE class = ? AND photo = ? AND removed IS NULL"
            removed = db.executemany(query, [(number, name, photo) for photo in photos]).rowcount
            return history.record(db, number, f"remove {count(removed, 'shot')} of {quoted(name)}")

    def changes(self) -> list[Change]:
        """What `undo` would take back, in that order."""
        with self.database.transaction() as db:
            return history.changes(db)

    def undone(self) -> list[Change]:
        """What `redo` would bring back, in that order."""
        with self.database.transaction() as db:
            return history.undone(db)

    def last_change(self) -> str | None:
        """The summary of what `undo` would take back."""
        return next((change.summary for change in self.changes()), None)

    def undo(self, number: int | None = None) -> str:
        """Take back the last change that still stands, and return its summary. With `number`, only if it is that."""
        with self.database.transaction(write=self.path.exists()) as db:
            return history.undo(db, number).summary

    def redo(self, number: int | None = None) -> Change | None:
        """Bring back the change that was undone last, or that of this `number`, as a new one."""
        with self.database.transaction(write=self.path.exists()) as db:
            return history.redo(db, number)

    def purge(self) -> int:
        """Erase the history, and the photos that only it holds, from the file. Returns their number."""
        if not self.revision().number:
            return 0
        with self.database.transaction(write=True) as db:
            photos = history.forget(db)
        self.database.compact()
        return photos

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

    def find_shot(self, name: str, text: str) -> str:
        """The id of the one shot that `text` means: its id, the start of that, or its path or file name."""
        shots = self.shots(self.existing(name))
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

    def verify(self) -> None:
        """Read the whole file, and raise if any of it is damaged: its structure, a photo or a vector."""
        with self.database.transaction() as db:
            self.database.verify(db)
            for photo in map(Photo._make, db.execute("SELECT id, png FROM photos")):
                if not photo.is_whole():
                    raise self.database.damaged(f"the stored photo {photo.id} has changed")
            for table in ("vectors", "prototypes", "calibrations"):
                for (blob,) in db.execute(f"SELECT data FROM {table}"):
                    self.database.unsealed(blob)

    def close(self) -> None:
        self.database.close()

    def _exists(self, name: str) -> bool:
        return bool(self.shots(name)) or name in self.bases()

    def _vacate(self, db: sqlite3.Connection, change: int, old: str, new: str | None) -> None:
        """End the shots of `old`, and point its base classes, those of other models too, at `new`."""
        db.execute("UPDATE shots SET removed = ? WHERE class = ? AND removed IS NULL", [change, old])
        bases = {
            base for (base,) in db.execute("SELECT base FROM base_edits WHERE class = ? AND removed IS NULL", [old])
        }
        bases.update(self.bases().get(old, ()))
        db.execute("UPDATE base_edits SET removed = ? WHERE class = ? AND removed IS NULL", [change, old])
        db.executemany("INSERT INTO base_edits VALUES (?, ?, ?, NULL)", [(base, new, change) for base in bases])


def _absolute(path: str) -> str:
    return os.path.abspath(path).encode(errors="replace").decode()  # noqa: PTH100 (a name may not be Unicode)
