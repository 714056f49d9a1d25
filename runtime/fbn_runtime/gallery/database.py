"""The gallery's SQLite file: its schema, its transactions, and its failures in the user's words."""

import sqlite3
import threading
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from fbn_runtime.errors import FbnError, check_version

APPLICATION_ID = int.from_bytes(b"FBNg", "big")
BUSY_SECONDS = 60
CHECKED_BYTES = 32 * 2**20  # a larger file takes too long to check at each start; `doctor` checks it
COPIED_PAGES = 1024  # at a time; in between, others may write

# What each format adds to the one before. history.py explains `added`, `removed` and the `undone` tables.
FORMAT_1 = """
CREATE TABLE photos (id TEXT PRIMARY KEY, png BLOB NOT NULL);
CREATE TABLE shots (
    class TEXT NOT NULL, photo TEXT NOT NULL, source TEXT, added INTEGER NOT NULL, removed INTEGER);
CREATE UNIQUE INDEX shots_of_class ON shots (class, photo) WHERE removed IS NULL;
CREATE INDEX shots_of_photo ON shots (photo);
CREATE INDEX shots_added ON shots (added);
CREATE INDEX shots_removed ON shots (removed) WHERE removed IS NOT NULL;
CREATE TABLE base_edits (base TEXT NOT NULL, class TEXT, added INTEGER NOT NULL, removed INTEGER);
CREATE TABLE changes (number INTEGER PRIMARY KEY, summary TEXT NOT NULL);
CREATE TABLE revisions (number INTEGER PRIMARY KEY, class TEXT NOT NULL, token INTEGER NOT NULL);
CREATE TABLE models (id TEXT, base_classes TEXT, PRIMARY KEY (id, base_classes));
CREATE TABLE vectors (photo TEXT, model TEXT, data BLOB NOT NULL, PRIMARY KEY (photo, model));
CREATE TABLE prototypes (
    class TEXT, model TEXT, head TEXT NOT NULL, shots INTEGER NOT NULL, data BLOB NOT NULL,
    PRIMARY KEY (class, model));
CREATE TABLE calibrations (model TEXT PRIMARY KEY, head TEXT NOT NULL, data BLOB NOT NULL);
"""
FORMAT_2 = """
CREATE TABLE undone (place INTEGER PRIMARY KEY, number INTEGER NOT NULL, summary TEXT NOT NULL);
CREATE TABLE undone_shots (
    class TEXT NOT NULL, photo TEXT NOT NULL, source TEXT, change INTEGER NOT NULL, is_added INTEGER NOT NULL);
CREATE INDEX undone_shots_of_photo ON undone_shots (photo);
CREATE INDEX undone_shots_of_change ON undone_shots (change, is_added);
CREATE TABLE undone_base_edits (base TEXT NOT NULL, class TEXT, change INTEGER NOT NULL, is_added INTEGER NOT NULL);
"""
SCHEMAS = [FORMAT_1, FORMAT_2]
FORMAT = len(SCHEMAS)


class GalleryUnwritable(FbnError):
    """The gallery is sound, but its disk is full, read-only or busy."""


class GalleryDamaged(FbnError):
    """The file is no gallery, or no longer a sound one."""

    cause: object = None


def journal_of(path: Path) -> Path:
    """Where SQLite keeps a write's old pages until it has ended."""
    return Path(f"{path.resolve()}-journal")


def sealed(data: bytes) -> bytes:
    """With a checksum. SQLite checks its own structure, but not the bytes that it holds."""
    return data + zlib.crc32(data).to_bytes(4, "little")


class Database:
    """One connection, shared by threads in turn. The file is not made, or brought up to date, until a write."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        self._stamp: tuple[int, ...] | None = None
        self._blank = sqlite3.connect(":memory:", check_same_thread=False)
        self._blank.executescript("".join(SCHEMAS))
        self._active: sqlite3.Connection | None = None

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        """One consistent view; with `write`, a change that is whole or absent. An inner one joins the outer."""
        with self._lock:
            if self._active:
                yield self._active
                return
            try:
                with self._begin(write) as self._active:
                    yield self._active
                if write:
                    self._stamp = self._look()
            except sqlite3.OperationalError as error:
                if str(error).startswith(("no such", "unsupported file format")):
                    raise self.damaged(error) from error
                raise GalleryUnwritable(f"{self.path} cannot be used: {error}. {self._roll_back()}") from error
            except sqlite3.ProgrammingError:
                raise
            except sqlite3.DatabaseError as error:
                raise self.damaged(error) from error
            finally:
                self._active = None

    @contextmanager
    def _begin(self, write: bool) -> Iterator[sqlite3.Connection]:
        connection = self._connect(write)
        if connection is None:
            yield self._blank
            return
        with connection:  # commits, or rolls back
            connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            found = self._format(connection)
            if write and found < FORMAT:
                for statement in "".join(SCHEMAS[found:]).split(";"):  # executescript would commit
                    connection.execute(statement)
                connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                connection.execute(f"PRAGMA user_version = {FORMAT}")
            yield connection if found or write else self._blank

    def _roll_back(self) -> str:
        """After a failure, say how things stand. SQLite leaves a write that hit a full disk for the next reader."""
        if journal_of(self.path).exists():
            self.close()
            try:
                with closing(sqlite3.connect(self.path, timeout=0)) as reader:
                    reader.execute("SELECT 1 FROM sqlite_master")
            except sqlite3.DatabaseError as error:
                if "locked" not in str(error):  # or the journal is another process's, and in use
                    return (
                        f"An unfinished write is undone as soon as fbn may write there. Until then, "
                        f"keep {journal_of(self.path).name} beside it, in any copy too."
                    )
        return "Nothing was changed."

    def compact(self) -> None:
        """Write the file anew, so that nothing is left of deleted rows."""
        with self._lock:
            try:
                if connection := self._connect(False):
                    connection.execute("VACUUM")
            except sqlite3.OperationalError as error:
                self._roll_back()
                raise GalleryUnwritable(
                    f"{self.path} could not be written anew ({error}), so it may still hold what was deleted. "
                    "That takes twice its size in free space. Purge it again."
                ) from error

    def copy_to(self, target: sqlite3.Connection) -> None:
        """As it was at one moment. The copy has its own connection, so this process's other threads need not wait."""
        with closing(sqlite3.connect(self.path, timeout=BUSY_SECONDS)) as source:
            source.backup(target, pages=COPIED_PAGES)

    def _connect(self, create: bool) -> sqlite3.Connection | None:
        # SQLite notices other connections' changes, but not a backup that was copied over the file.
        if (stamp := self._look()) != self._stamp:
            self.close()
        if self._connection is None and (create or stamp):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            connection = sqlite3.connect(self.path, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False)
            try:
                connection.execute("PRAGMA synchronous = EXTRA")  # these boards lose power
                if self.path.stat().st_size <= CHECKED_BYTES:
                    self.verify(connection)
            except BaseException:
                connection.close()
                raise
            self._connection, self._stamp = connection, stamp
        return self._connection

    def _look(self) -> tuple[int, ...] | None:
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns  # compared only for equality

    def version(self) -> object:
        """Differs whenever the contents may. Much quicker than a transaction, for asking before every frame."""
        with self._lock, suppress(sqlite3.Error):  # the transaction that follows will report it
            if self._connection and self._look() == self._stamp:
                others = self._connection.execute("PRAGMA data_version").fetchone()
                return self._connection, self._connection.total_changes, others
        return object()

    def _format(self, connection: sqlite3.Connection) -> int:
        """0 for a file that is still empty."""
        (application,) = connection.execute("PRAGMA application_id").fetchone()
        if application == APPLICATION_ID:
            (found,) = connection.execute("PRAGMA user_version").fetchone()
            check_version(self.path, "gallery", found, FORMAT)
            return found
        if connection.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise FbnError(f"{self.path} is a database, but no fbn gallery. It was left as it is.")
        return 0

    def verify(self, connection: sqlite3.Connection) -> None:
        """Check the structure of every page and index."""
        (verdict,) = connection.execute("PRAGMA integrity_check(1)").fetchone()
        if verdict != "ok":
            raise self.damaged(verdict.splitlines()[-1])

    def unsealed(self, blob: bytes) -> bytes:
        if sealed(data := blob[:-4]) != blob:
            raise self.damaged("a stored vector fails its checksum")
        return data

    def damaged(self, cause: object) -> GalleryDamaged:
        error = GalleryDamaged(
            f"{self.path} is damaged, or is no gallery ({cause}). It was left as it is; "
            "`fbn-edge restore FILE` brings back a backup."
        )
        error.cause = cause
        return error

    def close(self) -> None:
        """Let go of the file. The next transaction opens it again."""
        with self._lock:
            if self._connection:
                self._connection.close()
                self._connection = None
