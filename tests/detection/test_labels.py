import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from fbn_runtime import FbnError
from fbn_runtime.data.boxes import Box
from fbn_runtime.data.datasets import boxes_for, has_boxes, held_out_split, read_scenes
from fbn_runtime.data.scenes import Label, Scene
from fbn_runtime.evaluation.average_precision import average_precision
from fbn_runtime.head.detections import Detection
from tests.bundles import save_photos
from tests.detection.scenes import BASE, SIZE, save_coco, save_yolo, scenes

DRAWN = scenes(BASE, 3)


def assert_as_drawn(path, split="train"):
    data = read_scenes(path, split)
    assert list(data.names) == BASE and all(scene.path.is_file() for scene in data.scenes)
    for scene, (_, boxes) in zip(data.scenes, DRAWN, strict=True):
        assert [label.name for label in scene.labels] == [name for name, _ in boxes]
        np.testing.assert_allclose([label.box.scaled(*SIZE) for label in scene.labels], [box for _, box in boxes])


@pytest.fixture
def yolo(tmp_path):
    return save_yolo(tmp_path / "set", DRAWN, BASE)


@pytest.fixture
def coco(tmp_path):
    return save_coco(tmp_path, "train", DRAWN, BASE)


def test_coco_is_read_from_its_root_or_its_file(coco, tmp_path):
    assert_as_drawn(coco)
    assert held_out_split(tmp_path) is None
    save_coco(tmp_path, "val", DRAWN, BASE)
    assert held_out_split(tmp_path) == "val"
    assert_as_drawn(tmp_path, "val")


def test_roboflows_layouts(tmp_path):
    (save_yolo(tmp_path / "yolo/train", DRAWN, BASE) / "classes.txt").unlink()
    (tmp_path / "yolo/data.yaml").write_text(f"train: ../train/images\ntest: ../test/images\nnames: {BASE}")
    for path in ("yolo", "yolo/data.yaml", "yolo/train", "yolo/train/images"):
        assert_as_drawn(tmp_path / path)
    assert held_out_split(tmp_path / "yolo") is None

    save_coco(tmp_path / "coco", "train", DRAWN, BASE).rename(tmp_path / "coco/train2017/_annotations.coco.json")
    (tmp_path / "coco/train2017").rename(tmp_path / "coco/train")
    assert_as_drawn(tmp_path / "coco")


def test_ultralytics_layout_and_names_that_yaml_would_take_for_other_types(yolo, tmp_path):
    for part in ("images", "labels"):
        shutil.copytree(yolo / part, tmp_path / part / "train")
    (tmp_path / "data.yaml").write_text("path: /gone\ntrain: images\\train\nnames:\n  0: no\n  1: 007\n  2: 1.50")
    assert read_scenes(tmp_path).names == ("no", "007", "1.50")
    assert [len(scene.labels) for scene in read_scenes(tmp_path).scenes] == [2, 2, 2]


def test_a_stray_list_of_names_is_not_used_and_numbers_only_by_choice(yolo):
    for file in (yolo / "labels").iterdir():
        file.rename(yolo / "images" / file.name)
    (yolo / "images").rename(loose := yolo.parent / "elsewhere")
    (yolo / "classes.txt").rename(yolo.parent / "classes.txt")
    with pytest.raises(FbnError, match=r"nothing in it names their classes. Add .*elsewhere/classes\.txt"):
        read_scenes(loose)
    assert read_scenes(loose, numbered=True).names == ("0", "1", "2")


def test_relative_paths_stale_settings_and_single_photos(yolo, monkeypatch):
    monkeypatch.chdir(yolo / "images")
    assert_as_drawn(Path())
    (yolo / "data.yaml").write_text(f"train: /content/images\nnames: {BASE}")
    assert_as_drawn(yolo / "data.yaml")
    with pytest.raises(FbnError, match="several classes"):
        boxes_for(Path("0.png"))
    (yolo / "labels/0.txt").write_text("7 0.5 0.5 0.5 1")
    assert boxes_for(Path("0.png")) == [(0.25, 0, 0.75, 1)] and boxes_for(Path("other.png")) == []


def test_class_folders_and_captions_are_no_boxes(tmp_path):
    for name in ("images", "labels", "train"):
        save_photos(tmp_path / name, name, 1)
    (tmp_path / "images/0.txt").write_text("2 fish in a tank")
    assert not any(has_boxes(tmp_path / name) for name in ("", "train", "missing"))
    (tmp_path / "images").rename(tmp_path / "captioned")
    assert not has_boxes(tmp_path / "captioned")


def test_files_as_windows_saves_them(yolo):
    for file in (*(yolo / "labels").iterdir(), yolo / "classes.txt"):
        text = file.read_text().replace(" ", "\t ").replace("\n", " \r\n")
        file.write_bytes(f"{text}\r\n\r\n".encode("utf-8-sig"))
    assert_as_drawn(yolo)


def test_what_is_ordinary_is_taken(yolo, caplog):
    (yolo / "labels/0.txt").write_text("")
    (yolo / "labels/1.txt").rename(yolo / "labels/orphan.txt")
    lines = ["0 0.9 0.5 0.4 1.2", "0 0.9 0.5 0.4 1.2", "1 1.5 0.5 0.2 0.2", "1 .1 .1 .5 .2 .3 .6", "2.0 .5 .5 1 1 0.9"]
    (yolo / "labels/2.txt").write_text("\n".join(lines))
    empty, unlabelled, third = read_scenes(yolo).scenes
    assert empty.labels == unlabelled.labels == ()
    np.testing.assert_allclose(
        [each.box for each in third.labels], [(0.7, 0, 1, 1), (0.1, 0.1, 0.5, 0.6), (0, 0, 1, 1)]
    )
    assert "orphan.txt: there is no image" in caplog.text and "2.txt, line 3: the box has no area" in caplog.text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 0.5 0.5 0.2", "is no box"),
        ("red 0.5 0.5 0.2 0.2", "is no box"),
        ("0 0,5 0,5 0,2 0,2", "is no box"),
        ("0 nan 0.5 0.2 0.2", "is no box"),
        ("3 0.5 0.5 0.2 0.2", "has the class 3; expected a whole number from 0 to 2"),
        ("0 80 60 20 20", "seems to be in pixels"),
        ("0 0.5 0.5 -0.2 0.2", "negative"),
    ],
)
def test_a_malformed_line_is_named(yolo, line, message):
    (yolo / "labels/1.txt").write_text(f"0 0.5 0.5 0.2 0.2\n\n{line}\n")
    with pytest.raises(FbnError, match=rf"1\.txt, line 3: .*{message}"):
        read_scenes(yolo)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: images\nnames: [a, b\nval: x", r"data\.yaml, line 3"),
        ("train: images", "names no"),
    ],
)
def test_a_malformed_yaml_is_named(yolo, text, message):
    (yolo / "data.yaml").write_text(text)
    with pytest.raises(FbnError, match=message):
        read_scenes(yolo)


def test_images_that_are_nowhere_are_named(tmp_path):
    (tmp_path / "data.yaml").write_text("train: gone")
    with pytest.raises(FbnError, match="lists gone, which does not exist"):
        read_scenes(tmp_path)


def changed(file, **changes):
    content = json.loads(file.read_text())
    content["annotations"][1] = {
        key: value for key, value in (content["annotations"][1] | changes).items() if value != ()
    }
    file.write_text(json.dumps(content))
    return file


@pytest.mark.parametrize("change", [{"bbox": ()}, {"bbox": [1, 2, 3]}, {"bbox": [1, 2, None, 4]}, {"category_id": 2}])
def test_a_malformed_annotation_is_named(coco, change):
    with pytest.raises(FbnError, match=r"2017\.json, annotations\[1\]: "):
        read_scenes(changed(coco, **change))


def test_crowds_strays_and_broken_json(coco, caplog):
    first = read_scenes(changed(coco, iscrowd=1, bbox=[-5, 60, 500, 500])).scenes[0]
    assert len(first.labels) == 1 and first.crowds == (Label("green", Box(0, 0.5, 1, 1)),)
    assert not read_scenes(changed(coco, image_id=99)).scenes[0].crowds and "no image has the id 99" in caplog.text
    coco.write_text('{\n"images": [,]}')
    with pytest.raises(FbnError, match="line 2: this is not JSON"):
        read_scenes(coco)


def test_average_precision_of_a_ranking_worked_by_hand():
    """Right, wrong, in a crowd, right: precision is 1 up to half of the recall, and 2/3 after it."""
    left, right, stray, crowd = Box(0, 0, 0.2, 0.2), Box(0.5, 0, 0.7, 0.2), Box(0.3, 0, 0.4, 0.1), Box(0, 0.5, 1, 1)
    scene = Scene(None, (Label("a", left), Label("a", right), Label("b", left)), (Label("a", crowd),))
    ranked = [left, stray, Box(0.1, 0.6, 0.2, 0.7), right]
    found = [Detection("a", 1 - place / 10, (), box) for place, box in enumerate(ranked)]
    scores = average_precision([scene], [[*found, Detection("absent", 1, (), left)]])
    assert scores["a"].ap50 == pytest.approx((51 + 50 * 2 / 3) / 101) and scores["b"] == (0, 0, 1)
    assert average_precision([scene], [[]])["a"].ap50 == 0
