"""The gallery's history: recording a change, undoing it, redoing it, and forgetting it.

Each row of `shots` and `base_edits` has the numbers of the changes that added and removed it. Undoing a change
moves what it did to the `undone` tables. Every function works inside its caller's transaction.
"""

from sqlite3 import Connection
from typing import NamedTuple

from fbn_runtime.errors import FbnError

UNDO_DEPTH = 100  # so many changes are kept, and so many undone ones
REVISIONS_KEPT = 1000

COLUMNS = {"shots": "class, photo, source", "base_edits": "base, class"}


class Change(NamedTuple):
    """No two changes of a gallery have the same `number`, so `undo` and `redo` can be told which is meant."""

    number: int
    summary: str


def changes(db: Connection) -> list[Change]:
    """Those that can be undone, newest first."""
    return list(map(Change._make, db.execute("SELECT number, summary FROM changes ORDER BY number DESC")))


def undone(db: Connection) -> list[Change]:
    """Those that can be redone, the last to be undone first."""
    if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'undone'").fetchone():
        return []  # format 1, which only a write migrates
    return list(map(Change._make, db.execute("SELECT number, summary FROM undone ORDER BY place DESC")))


def next_number(db: Connection) -> int:
    """For the rows of a new change. Revisions only grow, and each change makes at least one."""
    return db.execute("SELECT 1 + coalesce(max(number), 0) FROM revisions").fetchone()[0]


def record(db: Connection, number: int, summary: str, *, retraces: bool = False) -> Change | None:
    """End a change. None if no row has its number. One that `retraces` leads back to where the last undo began."""
    if not _announce(db, number):
        return None
    db.execute("INSERT INTO changes VALUES (?, ?)", [number, summary])
    for old in changes(db)[UNDO_DEPTH:]:
        db.execute("DELETE FROM changes WHERE number = ?", [old.number])
        _delete(db, "removed = ?", old.number)
    if not retraces:
        for stale in undone(db):
            if not _only_adds(db, stale.number):
                _forget_undone(db, stale.number)
    return Change(number, summary)


def undo(db: Connection, number: int | None) -> Change:
    standing = changes(db)
    if number is not None and number not in (change.number for change in standing):
        raise FbnError(f"Change {number} was undone already, or is not in the history. Nothing was changed.")
    if not standing:
        raise FbnError("There is nothing to undo.")
    last = standing[0]
    if number not in (None, last.number):
        raise FbnError(f"Another change has come since: {last.summary} (change {last.number}). Nothing was undone.")

    _announce(db, last.number)
    db.execute("DELETE FROM changes WHERE number = ?", [last.number])
    db.execute("INSERT INTO undone (number, summary) VALUES (?, ?)", last)
    for table, columns in COLUMNS.items():
        touched = f"SELECT {columns}, :n, added = :n FROM {table} WHERE added = :n OR removed = :n"
        db.execute(f"INSERT INTO undone_{table} {touched}", {"n": last.number})
    _delete(db, "added = ?", last.number)
    for table in COLUMNS:
        db.execute(f"UPDATE {table} SET removed = NULL WHERE removed = ?", [last.number])
    for old in undone(db)[UNDO_DEPTH:]:
        _forget_undone(db, old.number)
    return last


def redo(db: Connection, number: int | None) -> Change | None:
    """As a new change. None if all its shots have been enrolled again meanwhile."""
    waiting = undone(db)
    wanted = next((change for change in waiting if number in (None, change.number)), None)
    if wanted is None:
        raise FbnError("There is nothing to redo." if number is None else f"There is no undone change {number}.")
    if wanted != waiting[0] and not _only_adds(db, wanted.number):
        raise FbnError(f"Redo change {waiting[0].number} first ({waiting[0].summary}), as it was undone later.")

    numbers = {"old": wanted.number, "new": next_number(db)}
    for table, key in (("shots", "class, photo"), ("base_edits", "base")):
        rows = f"FROM undone_{table} WHERE change = :old"
        ended = f"({key}) IN (SELECT {key} {rows} AND NOT is_added)"
        db.execute(f"UPDATE {table} SET removed = :new WHERE removed IS NULL AND {ended}", numbers)
        db.execute(f"INSERT OR IGNORE INTO {table} SELECT {COLUMNS[table]}, :new, NULL {rows} AND is_added", numbers)
    _forget_undone(db, wanted.number)
    return record(db, numbers["new"], wanted.summary, retraces=wanted == waiting[0])


def forget(db: Connection) -> int:
    """Delete all that is not in use now, names included, and return the number of photos."""
    number = next_number(db)
    for table in COLUMNS:
        db.execute(f"DELETE FROM {table} WHERE removed IS NOT NULL")
        db.execute(f"DELETE FROM undone_{table}")
    for table in ("changes", "undone", "revisions", "calibrations"):  # the last were fitted to shots, old ones too
        db.execute(f"DELETE FROM {table}")
    db.execute("INSERT INTO revisions VALUES (?, '', random())", [number])  # with no earlier one, readers start afresh
    db.execute("DELETE FROM vectors WHERE photo NOT IN (SELECT photo FROM shots)")
    return db.execute("DELETE FROM photos WHERE id NOT IN (SELECT photo FROM shots)").rowcount


def _only_adds(db: Connection, number: int) -> bool:
    """Whether an undone change means the same whatever has happened since. A rename or a removal does not."""
    query = (
        "SELECT 1 FROM undone_shots WHERE change = :n AND NOT is_added"
        " UNION ALL SELECT 1 FROM undone_base_edits WHERE change = :n"
    )
    return not db.execute(query, {"n": number}).fetchone()


def _announce(db: Connection, number: int) -> bool:
    """Tell every reader which classes a change touched, if any, and drop their cached prototypes."""
    touched = db.execute(
        "SELECT class FROM shots WHERE added = :n OR removed = :n"
        " UNION SELECT base FROM base_edits WHERE added = :n OR removed = :n"
        " UNION SELECT class FROM base_edits WHERE (added = :n OR removed = :n) AND class IS NOT NULL",
        {"n": number},
    ).fetchall()
    db.executemany("INSERT INTO revisions (class, token) VALUES (?, random())", touched)
    db.execute("DELETE FROM revisions WHERE number <= (SELECT max(number) FROM revisions) - ?", [REVISIONS_KEPT])
    db.executemany("DELETE FROM prototypes WHERE class = ?", touched)
    return bool(touched)


def _forget_undone(db: Connection, number: int) -> None:
    db.execute("DELETE FROM undone WHERE number = ?", [number])
    _delete(db, "change = ?", number, prefix="undone_")


def _delete(db: Connection, condition: str, number: int, prefix: str = "") -> None:
    """Delete rows for good, with the photos that only they held."""
    photos = db.execute(f"SELECT photo FROM {prefix}shots WHERE {condition}", [number]).fetchall()
    for table in COLUMNS:
        db.execute(f"DELETE FROM {prefix}{table} WHERE {condition}", [number])
    holders = "SELECT 1 FROM shots WHERE photo = :id UNION ALL SELECT 1 FROM undone_shots WHERE photo = :id"
    orphans = [row for row in photos if not db.execute(holders, {"id": row[0]}).fetchone()]
    db.executemany("DELETE FROM photos WHERE id = ?", orphans)
    db.executemany("DELETE FROM vectors WHERE photo = ?", orphans)
