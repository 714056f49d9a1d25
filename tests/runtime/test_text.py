"""Users' own text, in names and paths, on its way to every output."""

import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from fbn_runtime import FbnError
from fbn_runtime.data.boxes import Box
from fbn_runtime.evaluation import fonts
from fbn_runtime.evaluation.drawing import draw
from fbn_runtime.head.detections import Detection
from tests.bundles import photos, save_photos


@pytest.mark.parametrize(
    "name", ["\u200b", "\ufeff \u2060", "\u3164", "\ufe0f", "\u2800", "\xad", "a\u2028b"], ids=ascii
)
def test_a_name_that_cannot_be_seen_is_refused(fbn, name):
    for give in (lambda: fbn.enroll(name, photos("pike", 1)), lambda: fbn.gallery.rename("cod", name)):
        with pytest.raises(FbnError, match="cannot name a class"):
            give()


def test_joiners_and_marks_may_be_part_of_a_name(fbn):
    for name in ("می\u200cرود", "👩\u200d🔬", "मछली", "-"):
        assert fbn.enroll(name, photos("pike", 1), dry_run=True).name == name


def test_a_released_gallery_with_an_invisible_name_opens_and_can_be_mended(edge):
    shutil.copy(Path(__file__).with_name("fixtures") / "gallery-1.db", "gallery.db")
    with closing(sqlite3.connect("gallery.db")) as db, db:
        assert db.execute("UPDATE shots SET class = '\u200b' WHERE class = 'pike'").rowcount
    save_photos(Path("shots"), "pike", 1)
    assert "\\u200b" in edge("list").stdout and "\\u200b" in edge("predict", "shots").stdout
    edge("pack", "--out", "a.pack")
    edge("import", "a.pack", "--gallery", "other.db")
    edge("rename", "\u200b", "pike")
    assert "pike" in edge("predict", "shots").stdout


def test_a_path_stays_one_field_of_one_line(edge):
    folder = Path("set/pike")
    save_photos(folder, "pike", 1)
    name, escaped = "a\tb\nc\rd\x1b[2Je\u2028f", r"a\tb\nc\rd\x1b[2Je\u2028f"
    next(folder.iterdir()).rename(folder / f"{name}.png")
    (folder / f"{name}.jpg").touch()
    (folder / f"{name}.avi").touch()
    outputs = [
        edge("enroll", "set").output,
        edge("list", "pike").output,
        edge("evaluate", "set").output,
        edge("predict", "set", "--csv", code=1).output,
        (text := edge("predict", "set", code=1)).output,
    ]
    for output in outputs:
        assert output.count("a\\tb") == output.count(escaped) > 0 and "\x1b" not in output and "\u2028" not in output
    assert [len(line.split("\t")) for line in text.stdout.splitlines()] == [2, 3]


def ink(label):
    """Where the black text is, as each class has a colour of its own."""
    image = draw(np.full((400, 800, 3), 255, np.uint8), [Detection(label, 1.0, (), Box(0, 100, 400, 300))])
    return np.asarray(image).max(2) < 128


@pytest.mark.parametrize(
    ("language", "one", "other"), [("fr", "é", "ç"), ("ru", "Жук", "Кот"), ("zh-cn", "金鱼", "山猫")]
)
def test_names_are_drawn_in_their_own_script(caplog, language, one, other):
    if not shutil.which("fc-list") or not subprocess.check_output(["fc-list", f":lang={language}"]):
        pytest.skip(f"this machine has no font for {language}")
    assert fonts.font_for(one)[1] == one and not caplog.text
    assert not np.array_equal(ink(one), ink(other))  # as empty boxes would be


def test_with_no_font_for_a_name_its_codes_are_drawn_and_the_user_is_told(monkeypatch, caplog):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(fonts, "FILES", ())
    assert fonts.font_for("a鲨")[1] == r"a\u9ca8" and "apt install" in caplog.text
