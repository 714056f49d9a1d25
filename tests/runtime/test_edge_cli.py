import csv
import fcntl
import io
import json
import os
import pty
import re
import shlex
import struct
import subprocess
import sys
import termios
from pathlib import Path

import pytest
from PIL import Image

from tests.bundles import photo, save_photos

EDGE = [sys.executable, "-m", "fbn_runtime.cli"]


def lines(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_enrol_list_predict_rename_remove_undo(edge):
    save_photos(Path("shots"), "pike", 5)
    bundle = Path("model.fbn").read_bytes()
    rehearsal = edge("enroll", "--class", "new_fish", "--images", "shots", "--dry-run").stdout
    assert not Path("gallery.db").exists()
    assert edge("enroll", "--class", "new_fish", "--images", *sorted(Path("shots").iterdir())).stdout == rehearsal
    assert "5 shots taken" in rehearsal and "confused with" in rehearsal
    assert {"name": "new_fish", "shots": 5, "base": False} in json.loads(edge("list", "--json").stdout)

    (row,) = lines(edge("predict", "shots/0.png", "--json"))
    assert list(row) == ["path", "label", "confidence", "top"] and list(row["top"][0]) == ["label", "score"]
    edge("rename", "new_fish", "pike")
    assert edge("predict", "shots/0.png").stdout.split("\t")[:2] == ["shots/0.png", "pike"]
    edge("remove", "pike", "--shot", "4.png")
    assert len(edge("list", "pike").stdout.splitlines()) == 4
    edge("remove", "pike")
    assert "unknown" in edge("predict", "shots/0.png").stdout
    assert "remove 'pike'" in edge("undo").stdout
    assert Path("model.fbn").read_bytes() == bundle


def test_shots_of_not_this_are_listed_removed_and_undone(edge):
    def listed():
        return [Path(shot["source"]).name for shot in json.loads(edge("list", "--unknown", "--json").stdout)]

    assert not listed() and "enroll --unknown" in edge("remove", "--unknown", code=1).stderr
    classes = edge("list", "--json").stdout
    save_photos(Path("others/weed"), "weed", 2)
    save_photos(Path("others/boot"), "boot", 1, first=2)
    (report,) = lines(edge("enroll", "--unknown", "--images", "others", "--json"))
    assert (report["name"], report["shots"], report["outliers"]) == (None, 3, [])
    assert edge("list", "--json").stdout == classes and '"Not this" has 3 shots' in edge("list").stdout
    assert 'also a shot of "Not this"' in edge("enroll", "--class", "boot", "--images", "others/boot").stdout
    edge("remove", "--unknown", "--shot", "1.png")
    assert sorted(listed()) == ["0.png", "2.png"]
    edge("remove", "--unknown")
    assert not listed() and 'remove "Not this"' in edge("undo").stdout and len(listed()) == 2


def test_the_commands_that_messages_suggest_run_as_they_are(edge):
    def paste(text, **options):
        return edge(*shlex.split(re.search("`fbn-edge (.*?)`", text)[1]), **options).output

    there = ["--gallery", "my gallery.db"]
    shots = [save_photos(Path("a"), "pike", 5), save_photos(Path("b"), "weed", 1)]  # both have a 0.png
    enrolled = edge("enroll", "--class", "-big pike", "--images", *shots, *there)
    removed = paste(enrolled.stdout)
    assert "b/0.png" not in edge("list", *there, "--", "-big pike").stdout
    assert "Another change has come since" in paste(enrolled.stderr, code=1)
    assert "Redone: remove 1 shot" in paste(paste(removed))
    assert len(json.loads(edge("history", "--json", *there).stdout)["changes"]) == 2
    assert "Erased 1 photo " in edge("purge", *there).stdout
    assert "already" in paste(edge("backup", "saved.db", *there).stdout)
    assert "5 shots of 1 class" in edge("restore", "saved.db").stdout


def test_each_notice_is_printed_once(edge):
    for kind, shots in (("cod", 4), ("perch", 1)):
        save_photos(Path("shots", kind), kind, shots)
    printed = edge("enroll", "--images", "shots").stdout
    assert printed.count("lean to unknown") == 1 and "Note: This model" in printed
    assert printed.count("only one view") == 1 and "Note on perch: There is only one view" in printed


def test_without_a_class_each_sub_folder_is_one(edge):
    for kind in ("pike", "perch"):
        save_photos(Path("shots", kind), kind, 2)
    reports = lines(edge("enroll", "--images", "shots", "--json"))
    assert [(report["name"], report["shots"]) for report in reports] == [("perch", 2), ("pike", 2)]
    assert "--class" in edge("enroll", "--images", "shots/pike", code=1).stderr


def test_an_unreadable_file_gets_a_row_and_the_rest_go_on(edge):
    save_photos(Path("photos"), "cod", 3)
    Path("photos/1.png").write_bytes(Path("photos/1.png").read_bytes()[:500])
    rows = lines(edge("predict", "photos", "--json", code=1))
    assert [list(row) == ["path", "error"] for row in rows] == [False, True, False]
    assert "1.png is cut short" in edge("enroll", "--class", "x", "--images", "photos/1.png", code=1).stderr
    assert not Path("gallery.db").exists()


def test_csv_suits_a_spreadsheet(edge):
    save_photos(Path("=shots"), "pike", 3)
    edge("enroll", "--class", '=金鱼, "big"', "--images", "=shots")
    output = edge("predict", "=shots", "--csv").stdout_bytes
    assert output.startswith(b"\xef\xbb\xbf")
    row = next(csv.DictReader(io.StringIO(output.decode("utf-8-sig"))))
    assert (row["path"], row["label"]) == ("'=shots/0.png", '\'=金鱼, "big"')
    assert 0 < float(row["confidence"]) <= 1


def test_a_file_name_that_is_not_unicode_is_handled(edge):
    Image.fromarray(photo("pike", 0)).save(name := os.fsdecode(b"caf\xe9.png"))
    edge("enroll", "--class", "pike", "--images", name)
    for form in ([], ["--json"], ["--csv"]):
        assert "pike" in edge("predict", name, *form).stdout


def test_a_crop_hides_a_timestamp_band(edge):
    banded = Image.new("RGB", (40, 50), "white")
    banded.paste(clean := Image.fromarray(photo("cod", 900)))
    banded.save("banded.png")
    clean.save("clean.png")
    tops = [
        lines(edge("predict", "--json", *arguments))[0]["top"]
        for arguments in (["clean.png"], ["banded.png", "--crop", "0,0,40,32"], ["banded.png"])
    ]
    assert tops[0] == tops[1] != tops[2]
    edge("enroll", "--class", "x", "--images", "clean.png")
    assert "Duplicate" in edge("enroll", "--class", "x", "--images", "banded.png", "--crop", "0,0,40,32").stdout


def test_evaluate_reports_classes_confusions_and_strangers(edge):
    save_photos(Path("data/cod"), "cod", 6, first=100)
    save_photos(Path("data/cod"), "eel", 2)
    save_photos(Path("data/$pike$"), "pike", 2)
    report = json.loads(edge("evaluate", "data", "--json", "--keep", "0.999", "--plot", "matrix.png").stdout)
    assert (report["images"], report["accuracy"], report["top1"]) == (10, 0.8, 0.75)
    assert report["mean_class_accuracy"] == pytest.approx(0.875)
    assert report["confusions"] == [{"class": "cod", "label": "eel", "images": 2}]
    assert Image.open("matrix.png").width > 200
    assert "cod taken for eel" in edge("evaluate", "data").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["predict", "empty"], "no images"),
        (["predict", "a.jpg", "--model", "none.fbn"], "no bundle"),
        (["predict", "a.jpg", "--model", "notes.txt"], "damaged"),
        (["list", "--gallery", "notes.txt"], "left as it is"),
        (["list", "--gallery", "empty"], "cannot be used"),
        (["enroll", "--class", "x", "--images", "empty"], "no image"),
        (["remove", "codd"], "Did you mean 'cod'"),
        (["rename", "cod", "eel"], "--merge"),
        (["undo"], "nothing to undo"),
        (["evaluate", "empty"], "no sub-folder"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(edge, arguments, message):
    Path("empty").mkdir()
    Path("notes.txt").write_text("notes" * 99)
    (line,) = edge(*arguments, code=1).stderr.splitlines()
    assert message in line
    assert sorted(os.listdir()) == ["empty", "model.fbn", "notes.txt"]  # noqa: PTH208


@pytest.mark.parametrize(
    "arguments",
    [
        ["enroll"],
        ["enroll", "--unknown", "--class", "a", "."],
        ["remove"],
        ["predict"],
        ["predict", ".", "--crop", "1,2,3"],
        ["predict", ".", "--json", "--csv"],
    ],
)
def test_wrong_usage_exits_2(edge, arguments):
    assert "Usage" in edge(*arguments, code=2).stderr


def test_a_closed_pipe_ends_predict_quietly(edge):
    save_photos(Path("photos"), "cod", 40)
    process = subprocess.Popen([*EDGE, "predict", "photos", "--csv"], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    process.stdout.close()
    assert process.stderr.read() == b""
    process.wait()


def test_progress_shows_on_a_terminal(edge):
    save_photos(Path("photos"), "cod", 4)
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    result = subprocess.run([*EDGE, "predict", "photos"], stdout=subprocess.PIPE, stderr=terminal, check=True)
    assert b"Predicting" in os.read(screen, 4096) and len(result.stdout.splitlines()) == 4
