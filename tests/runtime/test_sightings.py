import json
import os
from pathlib import Path

import numpy as np
import pytest

from fbn_runtime import Recognizer
from fbn_runtime.live import sightings as module
from fbn_runtime.live.sightings import Sightings
from tests.bundles import make_bundle, photo, photos
from tests.runtime.cameras import keep_each, write_video


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "unknown"


def offer(sightings, fbn, pixels):
    return sightings.offer(pixels, fbn.embed(pixels)[0])


def test_watch_keeps_each_stranger_once_and_they_can_be_enrolled(edge):
    blank = np.full_like(photo("cod", 0), 9)
    shown = [photo("pike", 0), photo("cod", 1), blank, photo("perch", 0), photo("pike", 0)]
    write_video("a.avi", [frame for frame in shown for _ in range(25)])
    for _ in range(2):  # a restart remembers them
        edge("watch", "a.avi", "--unknowns", "unknown")
        pike, _perch = sorted(Path("unknown").iterdir())
    edge("enroll", "--class", "pike", "--images", pike)
    assert json.loads(edge("watch", "a.avi").stdout.splitlines()[0])["label"] == "pike"


def test_a_sighting_is_not_cropped_again(edge, monkeypatch):
    write_video("a.avi", [photo("pike", 0, (64, 48))] * 25)
    monkeypatch.setenv("FBN_CROP", "8,0,64,40")
    edge("watch", "a.avi", "--unknowns", "unknown")
    edge("enroll", "--class", "pike", "--images", "unknown")
    assert json.loads(edge("predict", "unknown", "--json").stdout)["label"] == "pike"
    assert next(Path("unknown").iterdir()).stem.endswith(edge("list", "pike").stdout.split()[0])


def test_noise_and_exposure_do_not_make_a_new_sighting(either, folder):
    sightings, still = Sightings(folder, either), photo("pike", 0, (320, 240))
    again = (still + 6 + np.random.default_rng(0).normal(0, 4, still.shape)).clip(0, 255).astype(np.uint8)
    assert [offer(sightings, either, each) for each in (still, again, photo("perch", 0))] == [True, False, True]


def test_a_scene_that_has_only_moved_is_a_duplicate_too(fbn, folder):
    sightings, still = Sightings(folder, fbn), photo("pike", 0, (16, 16))
    assert [offer(sightings, fbn, each) for each in (still, np.roll(still, 8, 0)[:, ::-1].copy())] == [True, False]


def test_the_cap_holds_and_spares_other_files(fbn, folder):
    sightings = Sightings(folder, fbn, megabytes=0.02)
    (folder / "holiday.png").write_bytes(bytes(50_000))
    for number in range(12):
        assert offer(sightings, fbn, photo(f"stranger {number}", 0))
        assert sum(path.stat().st_size for path in folder.glob("unknown-*")) <= 20_000
    assert [each.serial for each in sightings.all()] in ([10, 11, 12], [9, 10, 11, 12])  # by how well PNG compresses
    assert (folder / "holiday.png").exists()


def test_tiny_sightings_are_bounded_in_number(fbn, folder, monkeypatch):
    monkeypatch.setattr(module, "MOST_FILES", 3)
    sightings = Sightings(folder, fbn)
    assert all(offer(sightings, fbn, photo(f"stranger {number}", 0)) for number in range(5))
    assert len(list(folder.iterdir())) == 3


def test_a_folder_that_cannot_be_written_is_reported_once(fbn, folder, caplog):
    sightings = Sightings(folder, fbn)
    folder.rmdir()
    folder.touch()
    assert not any(offer(sightings, fbn, each) for each in photos("pike", 2))
    assert caplog.text.count("cannot be kept") == 1


def test_groups_hold_one_kind_and_leave_once_named(either, folder):
    sightings = Sightings(folder, either)
    kinds = {kind: keep_each(sightings, either, photos(kind, count)) for kind, count in (("pike", 4), ("perch", 3))}

    def groups():
        return [[each.id for each in group.sightings] for group in sightings.groups()]

    assert all(set(group) <= set(kinds["pike"]) or set(group) <= set(kinds["perch"]) for group in groups())
    assert len(groups()[0]) >= 3
    either.enroll("pike", [each.path for each in sightings.find(kinds["pike"])])
    assert sorted(each for group in groups() for each in group) == sorted(kinds["perch"])
    either.gallery.undo()
    assert sum(map(len, groups())) == 7


def test_another_model_and_a_damaged_file_do_no_harm(fbn, folder, gallery):
    keep_each(Sightings(folder, fbn), fbn, photos("pike", 2))
    os.truncate(min(folder.iterdir()), 40)
    other = Recognizer(make_bundle(seed=1, base=(), width=24), gallery, "cpu")
    (sighting,) = Sightings(folder, other).all()
    assert np.allclose(sighting.vector, other.embed(photo("pike", 1))[0])
