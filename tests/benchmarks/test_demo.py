import re

import pytest
from click.testing import CliRunner

from fbn_benchmarks import demo
from fbn_benchmarks.drawn_fish import KINDS, draw_folders


def run(*arguments):
    return CliRunner().invoke(demo.main, list(map(str, arguments)), catch_exceptions=False)


def test_the_real_commands_learn_a_new_class_and_leave_the_users_gallery_alone(tmp_path, monkeypatch):
    data = draw_folders(tmp_path / "data", ["barred_orange", "barred_yellow", "new_fish"], 15, size=48)
    monkeypatch.setattr(demo, "MAX_EPOCHS", 8)
    monkeypatch.setenv("FBN_GALLERY", str(tmp_path / "mine.db"))
    result = run("--data", data, "--out", tmp_path / "demo")
    before, after = map(float, re.search(r"new_fish \(new\) +(\S+)% +(\S+)%", result.stdout).groups())
    assert before == 0 and after > 50
    assert "$ fbn-edge enroll --class new_fish --images ./shots" in result.stdout
    assert not (tmp_path / "mine.db").exists()


def test_drawing_again_clears_only_the_demos_own_files(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(demo, "TRAIN_PHOTOS", 1)
    monkeypatch.setattr(demo, "TEST_PHOTOS", 1)
    demo._draw_photos(tmp_path)
    (tmp_path / "gallery.db").touch()
    (tmp_path / "notes.txt").touch()
    new = demo._draw_photos(tmp_path)
    assert "drawn" in capsys.readouterr().out
    assert {path.name for path in (tmp_path / "base").iterdir()} == set(KINDS) - {new}
    assert len(list((tmp_path / "shots").iterdir())) == 5
    assert (tmp_path / "notes.txt").exists() and not (tmp_path / "gallery.db").exists()


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "model.fbn").touch()
    assert "not the demo's" in run("--out", tmp_path).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["model.fbn"]


@pytest.mark.parametrize(("classes", "count"), [(2, 8), (3, 5)], ids=["one-base-class", "no-photo-to-test"])
def test_too_little_data_is_refused(tmp_path, classes, count):
    data = draw_folders(tmp_path / "data", list(KINDS)[:classes], count, size=8)
    assert "too small for the demo" in run("--data", data, "--out", tmp_path / "demo").stderr
    assert not (tmp_path / "demo").exists()
