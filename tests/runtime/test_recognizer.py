import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from fbn_runtime import FbnError, ImageError, Recognizer
from fbn_runtime.backends import open_backend
from fbn_runtime.live.decoders import Decoded
from fbn_runtime.live.frames import Frame
from fbn_runtime.live.watcher import Watcher
from tests.bundles import BASE, encoded, make_bundle, photo, photos, save_photos

QUERIES = [photo(kind, 900) for kind in ("cod", "eel", "pike", "perch", "tench")]


def firsts(recognizer, images):
    return [prediction.top[0].label for prediction in recognizer.predict(images)]


def test_a_class_is_unknown_until_it_is_enrolled(fbn, gallery):
    queries = photos("pike", 20, first=100)
    assert {prediction.label for prediction in fbn.predict(queries)} == {None}
    assert not gallery.exists()
    fbn.enroll("pike", photos("pike", 5))
    assert [prediction.label for prediction in fbn.predict(queries)].count("pike") >= 17
    assert firsts(fbn, [photo(name, 900) for name in BASE]) == list(BASE)


def test_turned_queries_are_recognised(fbn):
    fbn.enroll("pike", photos("pike", 5))
    assert firsts(fbn, [np.rot90(query) for query in QUERIES[:3]]) == ["cod", "eel", "pike"]


@pytest.mark.parametrize("counts", [(1,), (5,), (1, 1), (500, 1, 5)], ids=str)
def test_any_counts_of_shots_work(either, counts):
    kinds = ["pike", "perch", "tench"][: len(counts)]
    either.enroll_classes({kind: photos(kind, count) for kind, count in zip(kinds, counts, strict=True)})
    assert firsts(either, QUERIES[2 : 2 + len(counts)]) == kinds
    for level in (0, 128, 255):
        assert either.predict(np.full((30, 30, 3), level, np.uint8))[0].label is None


def test_without_base_classes_strangers_are_unknown(bare_bundle, gallery):
    fbn = Recognizer(bare_bundle, gallery, "cpu")
    assert fbn.predict(QUERIES[0])[0].top == ()
    fbn.enroll("pike", photos("pike", 8))
    assert [prediction.label for prediction in fbn.predict(QUERIES[:3])] == [None, None, "pike"]


def test_a_burst_counts_as_one_view_and_still_rejects_strangers(bare_bundle, gallery):
    fbn, shot = Recognizer(bare_bundle, gallery, "cpu"), photo("pike", 0)
    notices = " ".join(fbn.enroll("pike", [shot, shot ^ 1]).notices)
    assert "only one view" in notices and "--strangers" in notices
    assert [prediction.label for prediction in fbn.predict(QUERIES[:3])] == [None, None, "pike"]


def test_every_form_of_an_image_gives_one_embedding(fbn, tmp_path):
    image = Image.fromarray(array := photo("cod", 0))
    image.save(path := tmp_path / "a.png")
    vectors = fbn.embed([array, image, path, str(path), encoded(image, "PNG")])
    assert vectors == pytest.approx(np.tile(fbn.embed(array), (5, 1)), abs=1e-6)
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-5)
    assert fbn.embed([]).shape == (0, 48)


def test_a_long_job_gives_the_vectors_of_a_short_one(fbn):
    """From its ninth batch on, each image has a thread of its own."""
    np.testing.assert_allclose(
        fbn.embed(photos("cod", 7) * 14), np.tile(fbn.embed(photos("cod", 7)), (14, 1)), atol=1e-6
    )


def test_a_camera_may_reuse_its_buffer(fbn):
    def frames(buffer):
        for query in QUERIES:
            buffer[:] = query
            yield buffer

    assert np.array_equal(fbn.embed(frames(QUERIES[0].copy())), fbn.embed(QUERIES))


def test_a_backend_that_resizes_gets_the_whole_frames(fbn, gallery):
    class Resizing:
        name, batch, embed, shapes = "resizing", 8, fbn.backend.embed, []

        def embed_frame(self, frame):
            self.shapes.append(frame.shape)
            return fbn.embed(frame)

    large = photo("cod", 900, (640, 480))
    images = [large, QUERIES[1][..., 0]]
    assert Recognizer(fbn.bundle, gallery, Resizing()).embed(images) == pytest.approx(fbn.embed(images), abs=1e-6)
    assert Resizing.shapes == [(480, 640, 3), (16, 16, 3)]

    Resizing.shapes.clear()
    frame = Frame(0, 0, Decoded.of(large), fbn.bundle.preprocessing)
    (event,) = Watcher(Recognizer(fbn.bundle, gallery, Resizing()), steady=1).events([frame])
    assert Resizing.shapes == [(480, 640, 3)] and event.seen.top[0].label == "cod"


def test_a_bad_file_is_a_record_but_a_bad_array_is_raised(fbn, tmp_path):
    missing, good = fbn.predict([tmp_path / "no.jpg", QUERIES[0]])
    assert "No such file" in missing.error and good.top[0].label == "cod"
    with pytest.raises(ImageError, match="expected uint8"):
        fbn.predict([QUERIES[0] / 255])


def test_predictions_depend_on_contents_and_not_on_history(either, tmp_path):
    pike, perch = photos("pike", 5), photos("perch", 4)
    either.enroll_classes({"pike": pike, "perch": perch})
    expected = either.predict(QUERIES)

    other = Recognizer(either.bundle, tmp_path / "other.db", "cpu")
    other.enroll("tench", photos("tench", 3))
    other.enroll("typo", perch[::-1])
    other.enroll("pike", pike[3:])
    other.enroll("pike", pike[:3])
    other.gallery.rename("typo", "perch")
    other.gallery.remove("tench")
    assert other.predict(QUERIES) == expected
    assert Recognizer(either.bundle, tmp_path / "other.db", "cpu").predict(QUERIES) == expected


def test_the_report_tells_what_happened(fbn, tmp_path):
    folder = save_photos(tmp_path / "shots", "pike", 5)
    Image.fromarray(photo("pike", 0)).save(folder / "copy.bmp")
    Image.fromarray(photo("eel", 900)).save(folder / "eel.png")
    Image.new("RGB", (30, 30)).save(folder / "cap.png")
    (folder / "empty.jpg").touch()
    rehearsal = fbn.enroll("pike", folder, dry_run=True)
    assert not fbn.gallery.path.exists()

    report = fbn.enroll("pike", folder)
    assert report == rehearsal
    assert (len(report.taken), report.shots) == (6, 6)
    assert (report.duplicates, report.outliers) == ([str(folder / "copy.bmp")], [str(folder / "eel.png")])
    assert [skip.reason for skip in report.skipped] == ["is blank", "is empty"]


def test_the_report_names_the_class_that_is_most_alike(fbn):
    assert fbn.enroll("codling", photos("cod", 3, first=100)).nearest.label == "cod"
    assert fbn.enroll("twin", photos("cod", 1, first=100)).shared == [("image 1", "codling")]
    assert fbn.enroll("eel", [photo("eel", 100), photo("sole", 100)]).outliers == ["image 2"]


def test_enrolling_twice_changes_nothing(either, gallery):
    either.enroll("pike", photos("pike", 5))
    before = gallery.read_bytes()
    assert len(Recognizer(either.bundle, gallery, "cpu").enroll("pike", photos("pike", 5)).duplicates) == 5
    assert gallery.read_bytes() == before


def test_another_model_of_the_same_width_embeds_the_shots_again(fbn, gallery, tmp_path, caplog):
    fbn.enroll("pike", photos("pike", 5))
    expected = fbn.predict(QUERIES)
    newer = make_bundle(seed=1, base=BASE[:-2])
    fresh = Recognizer(newer, tmp_path / "fresh.db", "cpu")
    fresh.enroll_classes({"pike": photos("pike", 5), "perch": photos("perch", 5)})

    moved = Recognizer(newer, gallery, "cpu")
    moved.enroll("perch", photos("perch", 5))
    assert moved.predict(QUERIES) == fresh.predict(QUERIES)
    assert "ling, sole" in caplog.text
    assert firsts(fbn, QUERIES[2:4]) == ["pike", "perch"]
    fbn.gallery.remove("perch")
    assert fbn.predict(QUERIES) == expected


@pytest.mark.parametrize("restore", [shutil.move, shutil.copyfile])
def test_a_restored_backup_is_seen(fbn, gallery, tmp_path, restore):
    fbn.enroll("pike", photos("pike", 5))
    Recognizer(fbn.bundle, tmp_path / "backup.db", "cpu").enroll("perch", photos("perch", 5))
    restore(tmp_path / "backup.db", gallery)
    labels = firsts(fbn, QUERIES)
    assert "perch" in labels and "pike" not in labels


def test_threads_share_a_recognizer(either):
    def work(kind):
        either.enroll(kind, photos(kind, 3))
        return firsts(either, photos(kind, 1))[0]

    kinds = [f"kind {number}" for number in range(8)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, kinds)) == kinds


def test_the_default_backend_says_once_what_it_passed_over(bundle, caplog):
    backend = open_backend("auto", bundle)
    assert len(caplog.records) == (backend.name != "tensorrt")
    with pytest.raises(FbnError, match="no backend 'tpu'"):
        open_backend("tpu", bundle)


def test_the_runtime_never_imports_torch(bundle, tmp_path):
    bundle.save(tmp_path / "model.fbn")
    save_photos(tmp_path / "shots", "pike", 2)
    program = """
import sys, fbn_runtime, fbn_runtime.cli
fbn = fbn_runtime.Recognizer()
fbn.enroll("pike", "shots")
assert fbn.predict("shots")[0].label == "pike"
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
