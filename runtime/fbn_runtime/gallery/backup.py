"""Backups. They go through SQLite's locks and journal, which a plain copy of the file knows nothing of."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from typing import NamedTuple

from fbn_plugins.files import atomic_write
from fbn_runtime.errors import FbnError
from fbn_runtime.gallery import history
from fbn_runtime.gallery.classes import Gallery
from fbn_runtime.gallery.database import GalleryDamaged, GalleryUnwritable, journal_of
from fbn_runtime.outputs import GALLERY, check_output

# A backup is a gallery that notes its own revision. Once it has been changed, it holds work of its own.
_MARK = "CREATE TABLE backup AS SELECT token FROM revisions ORDER BY number DESC LIMIT 1"


class Restored(NamedTuple):
    """A sound gallery takes the backup as a `change`, unless they are equal.

    Any other `is_copy` of it now, history and all, and a damaged one was first moved `aside`.
    """

    change: history.Change | None = None
    aside: Path | None = None
    is_copy: bool = False


def write_backup(gallery: Gallery, path: str | os.PathLike[str]) -> None:
    """Copy the gallery with its history. An earlier backup at `path` is replaced once the copy has proved sound."""
    path = Path(path)
    _check_distinct(gallery, path)
    if not gallery.revision().number:
        raise FbnError(f"There is nothing to back up in {gallery.path}.")
    check_output(path, GALLERY._replace(noun="backup"))
    if _has_bytes(path) and not _is_backup(path):
        raise FbnError(f"{path} is a gallery, and no backup, so it was left as it is. Choose another name.")
    with _replacing(path, gallery, _MARK):
        journal_of(path).unlink(missing_ok=True)


def restore_backup(gallery: Gallery, path: str | os.PathLike[str]) -> Restored:
    """Give the gallery the classes and shots of the backup, or of any gallery, at `path`. That is only read."""
    path = Path(path)
    _check_distinct(gallery, path)
    if not _has_bytes(path):
        raise FbnError(f"There is no backup at {path}. `fbn-edge backup FILE` makes one.")
    check_output(gallery.path, GALLERY)
    with closing(Gallery(path)) as backup:
        try:
            backup.verify()
        except GalleryDamaged as error:
            raise FbnError(f"{path} is damaged, or is no backup ({error.cause}). Nothing was changed.") from error
        if _has_bytes(gallery.path) and _is_sound(gallery):
            return Restored(change=_adopt(gallery, backup))
        gallery.close()
        target = gallery.path.resolve() if gallery.path.is_symlink() else gallery.path  # a link to a card stays one
        with _replacing(target, backup):
            aside = _move_aside(target)
    return Restored(aside=aside, is_copy=True)


def _adopt(gallery: Gallery, backup: Gallery) -> history.Change | None:
    """As an ordinary change, so that running processes follow it, and what it displaces can be had back."""
    with backup.database.transaction() as source, gallery.database.transaction(write=True) as db:
        number = history.next_number(db)
        for table, columns in history.COLUMNS.items():
            query = f"SELECT rowid, {columns} FROM {table} WHERE removed IS NULL"
            now, then = ({row[1:3]: row for row in each.execute(query)} for each in (db, source))
            surplus = [(number, row[0]) for key, row in now.items() if key not in then]
            db.executemany(f"UPDATE {table} SET removed = ? WHERE rowid = ?", surplus)
            missing = [(*row[1:], number) for key, row in then.items() if key not in now]
            db.executemany(f"INSERT INTO {table} VALUES ({'?, ' * len(columns.split())}?, NULL)", missing)
        for photo in db.execute("SELECT photo FROM shots WHERE added = ?", [number]).fetchall():
            for table, key, slots in (("photos", "id", "?, ?"), ("vectors", "photo", "?, ?, ?")):
                rows = source.execute(f"SELECT * FROM {table} WHERE {key} = ?", photo)
                db.executemany(f"INSERT OR IGNORE INTO {table} VALUES ({slots})", rows)
        return history.record(db, number, f"restore {backup.path.name!r}")


@contextmanager
def _replacing(path: Path, source: Gallery, *statements: str) -> Iterator[None]:
    """The block runs once a sound copy of `source` is ready, and then that takes the place of `path`."""
    with atomic_write(path) as file:
        try:
            with closing(sqlite3.connect(file.name, isolation_level=None)) as copy:
                copy.execute("PRAGMA journal_mode = OFF")  # a copy that fails is deleted
                source.database.copy_to(copy)
                for statement in ("DROP TABLE IF EXISTS backup", *statements):
                    copy.execute(statement)
            with closing(Gallery(file.name)) as copied:
                copied.verify()
        except sqlite3.OperationalError as error:
            raise GalleryUnwritable(f"{path} cannot be written: {error}. Nothing was changed.") from error
        except (sqlite3.DatabaseError, GalleryDamaged) as error:
            raise source.database.damaged(getattr(error, "cause", error)) from error
        yield


def _move_aside(path: Path) -> Path | None:
    """With its journal, which would be played into whatever file takes its name."""
    if not _has_bytes(path):
        journal_of(path).unlink(missing_ok=True)
        return None
    names = (path.with_name(f"{path.name}.damaged{f'-{number}' if number > 1 else ''}") for number in count(1))
    aside = path.rename(next(name for name in names if not name.exists()))
    if journal_of(path).exists():
        journal_of(path).rename(journal_of(aside))
    return aside


def _check_distinct(gallery: Gallery, path: Path) -> None:
    if path.exists() and gallery.path.exists() and path.samefile(gallery.path):
        raise FbnError(f"{path} is the gallery itself. Name the backup's file.")


def _has_bytes(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _is_sound(gallery: Gallery) -> bool:
    try:
        gallery.verify()
    except GalleryDamaged:
        return False
    return True


def _is_backup(path: Path) -> bool:
    with closing(Gallery(path)) as other, other.database.transaction() as db:
        is_marked = db.execute("SELECT 1 FROM sqlite_master WHERE name = 'backup'").fetchone()
        return bool(is_marked) and db.execute("SELECT token FROM backup").fetchone() == (other.revision().token,)
