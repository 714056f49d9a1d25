import io
import shutil
import sqlite3
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fbn_runtime import FbnError, Recognizer
from fbn_runtime.data.names import NOT_THIS
from fbn_runtime.gallery import Gallery, classes
from fbn_runtime.gallery.photos import encode
from tests.bundles import BASE, photo, photos, save_photos

FIXTURES = Path(__file__).parent / "fixtures"
QUERIES = [photo(kind, 900) for kind in ("cod", "eel", "pike", "perch")]


def contents(gallery):
    return {info.name: (info.shots, info.base) for info in gallery.classes()}


def test_undo_takes_back_each_kind_of_change_exactly(fbn):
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
    states = []
    for change in changes:
        states.append((contents(gallery), fbn.predict(QUERIES)))
        change()
    untouched = dict.fromkeys(("bass", "bream", "ling", "sole"), (0, True))
    assert contents(gallery) == untouched | {"cod": (2, False), "pike": (2, True)}
    for state in reversed(states):
        assert (contents(gallery), fbn.predict(QUERIES)) != state
        gallery.undo()
        assert (contents(gallery), fbn.predict(QUERIES)) == state
    with pytest.raises(FbnError, match="nothing to undo"):
        gallery.undo()


def test_old_changes_are_forgotten_with_their_photos(fbn, monkeypatch):
    monkeypatch.setattr(classes, "UNDO_DEPTH", 2)
    fbn.enroll("pike", photos("pike", 1))
    removed = fbn.gallery.shots("pike")[0].id
    fbn.gallery.remove("pike")
    for kind in ("perch", "tench", "roach"):
        fbn.enroll(kind, photos(kind, 1))
    assert fbn.gallery.photo(removed) is None
    assert [fbn.gallery.undo(), fbn.gallery.undo()] == ["enrol 'roach'", "enrol 'tench'"]
    for kind in ("rudd", "dace", "chub"):  # their numbers must not be those of forgotten changes
        fbn.enroll(kind, photos(kind, 1))
    fbn.gallery.undo()
    assert contents(fbn.gallery).keys() - BASE == {"perch", "rudd", "dace"}


def test_a_merge_must_be_asked_for_and_keeps_one_of_each_photo(fbn):
    fbn.enroll_classes({"pike": photos("pike", 3), "jack": photos("pike", 3, first=2)})
    with pytest.raises(FbnError, match="--merge"):
        fbn.gallery.rename("jack", "pike")
    fbn.gallery.rename("jack", "pike", merge=True)
    assert contents(fbn.gallery)["pike"] == (5, False) and "jack" not in contents(fbn.gallery)


def test_edits_to_base_classes_follow_their_names_to_another_model(fbn, gallery):
    fbn.gallery.rename("cod", "torsk")
    fbn.gallery.remove("eel")
    assert list(contents(Gallery(gallery, ["eel", "hake", "cod"]))) == ["hake", "torsk"]


def test_a_shot_is_named_by_its_file_or_its_id(fbn, tmp_path):
    fbn.enroll("pike", [save_photos(tmp_path / "a", "pike", 3), save_photos(tmp_path / "b", "perch", 1)])
    with pytest.raises(FbnError, match="names 2 of"):
        fbn.gallery.remove_shots("pike", ["0.png"])
    fbn.gallery.remove_shots("pike", ["b/0.png", "1.png", str(tmp_path / "a/2.png")])
    (last,) = fbn.gallery.shots("pike")
    fbn.gallery.remove_shots("pike", [last.id[:6]])
    assert "pike" not in contents(fbn.gallery)


@pytest.mark.parametrize("name", ["cod/haddock", "金鱼", "007", "1e3", "\"; DROP TABLE shots; --'", "=1+1", "%"])
def test_names_are_text(fbn, name):
    fbn.enroll(name, photos("pike", 2))
    assert fbn.predict(QUERIES[2])[0].top[0].label == name


def test_both_spellings_of_a_name_are_one_class(fbn):
    fbn.enroll("caf\u00e9", photos("pike", 2))
    assert fbn.enroll("cafe\u0301 ", photos("pike", 3)).shots == 3


@pytest.mark.parametrize("name", ["", "  ", "a\nb", "\udcff", 7])
def test_what_is_no_name_is_refused(fbn, name):
    with pytest.raises(FbnError, match="name"):
        fbn.enroll(name, photos("pike", 1))


@pytest.mark.parametrize(("size", "kept"), [((40, 32), (40, 32)), ((896, 672), (448, 336)), ((4000, 300), (448, 256))])
def test_the_stored_copy_is_small_and_lossless(fbn, size, kept):
    fbn.enroll("pike", original := photo("pike", 0, size))
    copy = Image.open(io.BytesIO(fbn.gallery.photo(fbn.gallery.shots("pike")[0].id)))
    assert copy.size == kept
    assert size != kept or np.array_equal(copy, original)


def run_sql(path, statement):
    with sqlite3.connect(path) as db:
        db.execute(statement)
    db.close()


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:20_000]), "damaged"),
        (lambda path: path.write_bytes(b"notes" * 300), "damaged"),
        (lambda path: path.write_bytes((whole := path.read_bytes())[:8192] + bytes(8192) + whole[16384:]), "damaged"),
        (lambda path: run_sql(path, "UPDATE prototypes SET data = zeroblob(length(data))"), "checksum"),
        (lambda path: run_sql(path, "PRAGMA application_id = 0"), "no fbn gallery"),
        (lambda path: run_sql(path, "PRAGMA user_version = 2"), "Upgrade"),
    ],
    ids=["cut-short", "text", "lost-pages", "changed-vector", "foreign", "newer"],
)
def test_a_damaged_gallery_is_reported_and_left_alone(fbn, gallery, harm, message):
    fbn.enroll("pike", photos("pike", 3))
    fbn.gallery.close()
    harm(gallery)
    before = gallery.read_bytes()
    with pytest.raises(FbnError, match=message):
        Recognizer(fbn.bundle, gallery, "cpu").enroll("perch", photos("perch", 1))
    assert gallery.read_bytes() == before


def test_verify_finds_a_changed_photo(fbn, gallery):
    fbn.enroll("pike", photos("pike", 1))
    fbn.gallery.verify()
    run_sql(gallery, "UPDATE photos SET png = substr(png, 1, 99)")
    with pytest.raises(FbnError, match="stored photo"):
        fbn.gallery.verify()


@pytest.mark.parametrize("version", [1])
def test_files_of_every_format_open_whole(version, gallery):
    shutil.copy(FIXTURES / f"gallery-{version}.db", gallery)
    fbn = Recognizer(FIXTURES / f"bundle-{version}.fbn", gallery, "cpu")
    fbn.gallery.verify()
    fbn.bundle.check(fbn.backend.embed, "fp32")
    assert [prediction.top[0].label for prediction in fbn.predict(QUERIES[:3])] == ["torsk", "eel", "pike"]
    assert fbn.gallery.undo() == "remove 'perch'"
    assert fbn.predict(QUERIES[3])[0].top[0].label == "perch"


def test_examples_of_not_this_are_shots_of_no_class(tmp_path):
    gallery, photo = Gallery(tmp_path / "gallery.db"), encode(Image.new("RGB", (8, 8)))
    gallery.add([("cod", photo, None)], "enrol 'cod'")
    before = gallery.revision()
    gallery.add([(NOT_THIS, photo, None)], "not this")
    assert [shot.id for shot in gallery.shots(NOT_THIS)] == [photo.id]
    assert gallery.changed_since(before) == [NOT_THIS]
    assert [info.name for info in gallery.classes()] == list(gallery.photos_by_class()) == ["cod"]
    with pytest.raises(FbnError, match="cannot name a class"):
        gallery.rename("cod", NOT_THIS)


def test_released_vectors_are_what_the_shots_give_today(gallery):
    """A change to how a stored shot is resized must change `model_id`, so that galleries are embedded again."""
    shutil.copy(FIXTURES / "gallery-1.db", gallery)
    fbn = Recognizer(FIXTURES / "bundle-1.fbn", gallery, "cpu")
    with fbn.gallery.database.transaction() as db:
        stored = dict(db.execute("SELECT photo, data FROM vectors"))
    assert len(stored) == 5
    for shot, data in stored.items():
        upright = np.frombuffer(data, "<f4", fbn.bundle.width)
        assert fbn.intake.embed(fbn.gallery.copy(shot))[0] == pytest.approx(upright, abs=1e-5)
