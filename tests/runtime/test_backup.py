import shutil
import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import pytest

from fbn_runtime import NOT_THIS, FbnError
from fbn_runtime.gallery import Gallery, database
from fbn_runtime.gallery.backup import restore_backup, write_backup
from tests.bundles import photo, photos

QUERIES = [photo(kind, 900) for kind in ("cod", "eel", "pike", "perch", "weed")]


def state(fbn):
    return fbn.gallery.classes(), fbn.gallery.shots(NOT_THIS), fbn.predict(QUERIES)


@pytest.fixture
def backup(fbn, tmp_path):
    fbn.enroll_classes({"pike": photos("pike", 3), NOT_THIS: photos("weed", 2)})
    fbn.gallery.rename("cod", "torsk")
    write_backup(fbn.gallery, path := tmp_path / "backup.db")
    return path


def test_restoring_is_a_change_that_a_running_process_follows_and_undo_takes_back(fbn, gallery, backup):
    then, saved = state(fbn), backup.read_bytes()
    fbn.gallery.remove("pike")
    fbn.gallery.remove(NOT_THIS)
    fbn.gallery.purge()
    fbn.gallery.rename("torsk", "eel", merge=True)
    fbn.enroll("perch", photos("perch", 2))
    now = state(fbn)
    change = restore_backup(Gallery(gallery), backup).change
    assert state(fbn) == then and restore_backup(Gallery(gallery), backup).change is None
    fbn.gallery.undo(change.number)
    assert state(fbn) == now and backup.read_bytes() == saved


def leave_a_journal(path):
    """As a kill in mid-write does."""
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA cache_size = 1")
        db.execute("UPDATE photos SET png = zeroblob(99999)")
        files = {each: each.read_bytes() for each in (path, Path(f"{path}-journal"))}
    for each, content in files.items():
        each.write_bytes(content)


@pytest.mark.parametrize(
    ("harm", "is_kept"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:20_000]), True),
        (lambda path: (leave_a_journal(path), path.unlink()), False),
        (lambda path: (leave_a_journal(path), shutil.copy(path.with_name("backup.db"), path)), True),
    ],
    ids=["cut-short", "deleted-beside-a-journal", "copied-back-beside-a-journal"],
)
def test_a_lost_gallery_comes_back_with_its_history(fbn, gallery, backup, harm, is_kept):
    then = state(fbn)
    fbn.enroll("perch", photos("perch", 20))
    harm(gallery)
    aside = restore_backup(Gallery(gallery), backup).aside
    assert state(fbn) == then and bool(aside and aside.exists()) == is_kept
    assert fbn.gallery.undo() == "rename 'cod' to 'torsk'"


def test_a_backup_after_a_kill_is_of_the_last_whole_state(fbn, gallery, backup):
    fbn.enroll("perch", photos("perch", 20))
    expected = fbn.gallery.photos_by_class()
    leave_a_journal(gallery)
    write_backup(Gallery(gallery), backup)
    assert Gallery(backup).photos_by_class() == expected


def test_a_backup_is_whole_while_another_writes(fbn, gallery, backup, monkeypatch):
    monkeypatch.setattr(database, "COPIED_PAGES", 2)
    writer = threading.Thread(target=lambda: [fbn.enroll(f"fish {n}", photos(f"fish {n}", 3)) for n in range(8)])
    writer.start()
    while writer.is_alive():
        write_backup(Gallery(gallery), backup)
        assert {len(ids) for ids in Gallery(backup).photos_by_class().values()} == {3}


def test_a_good_backup_and_a_gallery_are_never_replaced_by_mistake(fbn, gallery, backup, tmp_path):
    files = {path: path.read_bytes() for path in (gallery, backup)}
    (damaged := tmp_path / "damaged.db").write_bytes(files[backup].replace(b"IDAT", b"IDAX", 1))
    shutil.copy(backup, in_use := tmp_path / "in-use.db")
    Gallery(in_use).remove("pike")
    for action, source, path, message in [
        (write_backup, gallery, gallery, "gallery itself"),
        (write_backup, backup, gallery, "a gallery, and no backup"),
        (write_backup, gallery, in_use, "a gallery, and no backup"),
        (write_backup, tmp_path / "mistyped.db", backup, "nothing to back up"),
        (write_backup, damaged, backup, "damaged.db is damaged"),
        (restore_backup, gallery, damaged, "damaged, or is no backup"),
        (restore_backup, gallery, tmp_path / "mistyped.db", "no backup at"),
    ]:
        with pytest.raises(FbnError, match=message):
            action(Gallery(source), path)
    assert {path: path.read_bytes() for path in files} == files and len(list(tmp_path.iterdir())) == 4
