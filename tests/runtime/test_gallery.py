import io
import shutil
import sqlite3
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from fbn_runtime import Boxed, FbnError, Recognizer
from fbn_runtime.data import crops
from fbn_runtime.data.names import NOT_THIS
from fbn_runtime.gallery import Gallery, spool
from fbn_runtime.gallery.photos import box_of, cut_out, encode
from tests.bundles import encoded, photo, photos, save_photos

FIXTURES = Path(__file__).parent / "fixtures"
QUERIES = [photo(kind, 900) for kind in ("cod", "eel", "pike", "perch")]


def contents(gallery):
    return {info.name: (info.shots, info.base) for info in gallery.classes()}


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
        (lambda path: run_sql(path, "PRAGMA user_version = 3"), "Upgrade"),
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


def test_a_gallery_is_a_file(bundle):
    with pytest.raises(FbnError, match="A gallery is a file"):
        Recognizer(bundle, ":memory:", "cpu")


@pytest.mark.parametrize(
    "embeddings", [np.ones((2, 47)), np.ones(48), np.full((1, 48), np.nan), "cod"], ids=["width", "rank", "nan", "text"]
)
def test_classify_says_what_it_expects(fbn, embeddings):
    with pytest.raises(FbnError, match=r"shape \(N, 48\)"):
        fbn.classify(embeddings)


def test_an_enrolment_that_waits_on_disk_stores_the_same(fbn, tmp_path, monkeypatch):
    shots = {"pike": photos("pike", 4), "perch": photos("perch", 3)}
    fbn.enroll_classes(shots)
    monkeypatch.setattr(spool, "MEMORY_BYTES", 5000)
    with Recognizer(fbn.bundle, tmp_path / "new/other.db", "cpu") as other:
        other.enroll_classes(shots)
        other.gallery.verify()
        assert other.gallery.photos_by_class() == fbn.gallery.photos_by_class()
        assert other.predict(QUERIES) == fbn.predict(QUERIES)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["gallery.db", "new", "other.db"]


@pytest.mark.parametrize("orientation", [1, 6], ids=["upright", "sideways"])
def test_a_huge_jpeg_is_decoded_only_as_large_as_its_box_needs(fbn, monkeypatch, orientation):
    scene = Image.new("RGB", (800, 600), "grey")
    scene.paste(Image.fromarray(photo("cod", 1)).resize((160, 128)), (560, 80))
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    jpeg = encoded(scene.rotate(90 * (orientation == 6), expand=True), "JPEG", quality=95, exif=exif)
    shot = Boxed(jpeg, (560, 80, 720, 208))
    whole, (expected,) = cut_out(shot), fbn.predict(shot)

    monkeypatch.setattr(crops, "FULL_PIXELS", 10_000)
    monkeypatch.setattr(crops, "BOX_SIDE", 32)
    assert crops.read_for([shot])[0].size == (200, 150)
    assert box_of(cut_out(shot)) == pytest.approx(box_of(whole), abs=0.01)
    assert fbn.embed(shot)[0] @ fbn.embed(scene.crop(shot.box))[0] > 0.999
    assert (fbn.predict(shot)[0].label, fbn.predict(shot)[0].box) == (expected.label, expected.box)
    small = Boxed(jpeg, (0, 0, 20, 20))
    assert crops.read_for([shot, small])[0].size == (800, 600)
    monkeypatch.setattr(crops, "MOST_PIXELS", 400_000)
    assert crops.read_for([small])[0].size == (400, 300)
