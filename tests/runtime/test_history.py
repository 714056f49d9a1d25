import random
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import pytest

from fbn_runtime import FbnError, Recognizer
from fbn_runtime.gallery import Gallery, history
from tests.bundles import BASE, photo, photos, save_photos

FIXTURES = Path(__file__).parent / "fixtures"
QUERIES = [photo(kind, 900) for kind in ("cod", "eel", "pike", "perch")]


def contents(gallery):
    return {info.name: (info.shots, info.base) for info in gallery.classes()}


def test_undo_and_redo_retrace_each_kind_of_change_exactly(fbn):
    gallery = fbn.gallery
    changes = [
        lambda: fbn.enroll("pike", photos("pike", 3)),
        lambda: fbn.enroll("cod", photos("cod", 2, first=100)),
        lambda: gallery.rename("cod", "torsk"),
        lambda: fbn.enroll("cod", photos("perch", 2)),
        lambda: gallery.rename("eel", "pike", merge=True),
        lambda: gallery.remove_shots("pike", [gallery.shots("pike")[0].id]),
        lambda: gallery.remove("torsk"),
    ]

    def state():
        return contents(gallery), fbn.predict(QUERIES)

    states = [state()]
    for change in changes:
        change()
        assert state() != states[-1]
        states.append(state())
    untouched = dict.fromkeys(("bass", "bream", "ling", "sole"), (0, True))
    assert contents(gallery) == untouched | {"cod": (2, False), "pike": (2, True)}
    for step, expected in ((gallery.undo, states[-2::-1]), (gallery.redo, states[1:]), (gallery.undo, states[-2::-1])):
        for each in expected:
            step()
            assert state() == each
        with pytest.raises(FbnError, match=f"nothing to {step.__name__}"):
            step()


def test_undo_refuses_unless_its_change_is_the_last(fbn):
    mine = fbn.gallery.remove("cod")
    theirs = fbn.enroll("pike", photos("pike", 2)).change
    with pytest.raises(FbnError, match="come since: enrol 'pike'"):
        fbn.gallery.undo(mine.number)
    fbn.gallery.undo(theirs.number)
    fbn.enroll("perch", photos("perch", 1))  # which must not get the number of the one that was undone
    with pytest.raises(FbnError, match="undone already"):
        fbn.gallery.undo(theirs.number)
    fbn.gallery.undo()
    assert fbn.gallery.undo(mine.number) == "remove 'cod'"


def test_an_undone_enrolment_outlasts_later_changes_and_an_undone_removal_does_not(fbn):
    pike = fbn.enroll("pike", photos("pike", 3)).change
    fbn.gallery.remove("cod")
    fbn.gallery.undo()
    fbn.gallery.undo()
    with pytest.raises(FbnError, match=f"Redo change {pike.number} first"):
        fbn.gallery.redo(fbn.gallery.undone()[1].number)
    fbn.enroll("pike", photos("pike", 1))
    fbn.enroll("perch", photos("perch", 1))
    assert fbn.gallery.undone() == [pike]
    fbn.gallery.undo()
    fbn.gallery.redo(pike.number)
    assert contents(fbn.gallery) == dict.fromkeys(BASE, (0, True)) | {"pike": (3, False)}
    fbn.gallery.undo()
    assert contents(fbn.gallery)["pike"] == (1, False)


def test_old_changes_are_forgotten_with_their_photos(fbn, gallery, monkeypatch):
    monkeypatch.setattr(history, "UNDO_DEPTH", 2)
    fbn.enroll("pike", photos("pike", 1))
    fbn.gallery.remove("pike")
    for kind in ("perch", "tench", "roach"):
        fbn.enroll(kind, photos(kind, 1))
    assert [fbn.gallery.undo(), fbn.gallery.undo()] == ["enrol 'roach'", "enrol 'tench'"]
    for kind in ("rudd", "dace", "chub"):
        fbn.enroll(kind, photos(kind, 1))
    fbn.gallery.undo()
    assert contents(fbn.gallery).keys() - BASE == {"perch", "rudd", "dace"}
    assert [change.summary for change in fbn.gallery.undone()] == ["enrol 'chub'", "enrol 'tench'"]
    with closing(sqlite3.connect(gallery)) as db:
        assert db.execute("SELECT count(*) FROM photos").fetchone() == (5,)


def test_in_any_sequence_undo_is_exact_and_no_photo_is_lost(fbn, monkeypatch):
    monkeypatch.setattr(history, "UNDO_DEPTH", 6)
    gallery, chance, before = fbn.gallery, random.Random(0), {}

    def state():
        return gallery.photos_by_class(), gallery.bases()

    names = ["cod", "eel", "a", "b"]
    steps = [
        lambda: fbn.enroll(chance.choice(names), photos("pike", 2, chance.randrange(5))).change,
        lambda: gallery.rename(*chance.sample(names, 2), merge=True),
        lambda: gallery.remove(chance.choice(names)),
        lambda: gallery.redo(),
        lambda: gallery.redo(chance.choice([*gallery.undone(), history.Change(0, "")]).number),
    ]
    for _ in range(100):
        if chance.random() < 0.4 and (changes := gallery.changes()):
            gallery.undo()
            assert state() == before[changes[0].number]
        else:
            earlier = state()
            with suppress(FbnError):
                if change := chance.choice(steps)():
                    assert before.setdefault(change.number, earlier) is earlier
        assert all(gallery.photo(id) for ids in state()[0].values() for id in ids)
    assert len(before) > 20


def test_purge_leaves_no_byte_of_what_was_removed_or_undone(either, gallery, tmp_path):
    fbn = either
    fbn.enroll("pike", photos("pike", 3))
    expected, secrets = fbn.predict(QUERIES), [b"secret"]
    with fbn.gallery.database.transaction() as db:
        db.execute("PRAGMA secure_delete = OFF")  # which some builds of SQLite have on, and others not
    for name, take_out in (("secret 1", lambda: fbn.gallery.remove("secret 1")), ("secret 2", fbn.gallery.undo)):
        for id in fbn.enroll(name, save_photos(tmp_path / name, name, 3)).ids:
            secrets += [id.encode(), fbn.gallery.photo(id)[500:520]]
        take_out()
    assert sum(secret in gallery.read_bytes() for secret in secrets) > len(secrets) / 2
    assert fbn.gallery.purge() == 6
    assert not any(secret in gallery.read_bytes() for secret in secrets)
    assert fbn.gallery.changes() == fbn.gallery.undone() == [] and fbn.predict(QUERIES) == expected
    fbn.gallery.undo(fbn.gallery.remove("pike").number)
    assert fbn.predict(QUERIES) == expected


def test_a_released_gallery_migrates_with_its_history(gallery):
    shutil.copy(FIXTURES / "gallery-1.db", gallery)
    old = Gallery(gallery, ["cod", "eel"])
    states, changes = [contents(old)], old.changes()
    assert len(changes) >= 3 and old.undone() == []
    assert gallery.read_bytes() == (FIXTURES / "gallery-1.db").read_bytes()
    for change in changes:
        assert old.undo(change.number) == change.summary
        states.append(contents(old))
    assert states.pop() == {"cod": (0, True), "eel": (0, True)}
    for state in reversed(states):
        old.redo()
        assert contents(old) == state
    old.verify()


def test_a_released_gallery_predicts_where_it_cannot_be_written(gallery, monkeypatch):
    shutil.copy(FIXTURES / "gallery-1.db", gallery)
    connect = sqlite3.connect  # as it opens a file on a read-only card; root may write whatever the permissions say
    monkeypatch.setattr(
        sqlite3,
        "connect",
        lambda path, **more: connect(f"file:{path}{'?mode=ro' * (path == gallery)}", uri=True, **more),
    )
    fbn = Recognizer(FIXTURES / "bundle-1.fbn", gallery, "cpu")
    assert [prediction.top[0].label for prediction in fbn.predict(QUERIES[:3])] == ["torsk", "eel", "pike"]
    with pytest.raises(FbnError, match=r"readonly.*Nothing was changed"):
        fbn.gallery.undo()
    assert fbn.gallery.undone() == [] and gallery.read_bytes() == (FIXTURES / "gallery-1.db").read_bytes()
