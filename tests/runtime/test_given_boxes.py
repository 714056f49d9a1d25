import csv
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from PIL.PngImagePlugin import PngImageFile

from fbn_runtime import Boxed, FbnError, ImageError
from tests.bundles import encoded, photo

PARTS = [photo("cod", 1), photo("eel", 1), photo("pike", 1), np.full((32, 40, 3), 90, np.uint8)]
SCENE = np.hstack([*PARTS, photo("ling", 1, (7, 32))])  # 167 wide, so no edge is a round share of it
BOXES = [(40 * place, 0, 40 * place + 40, 32) for place in range(4)]
LABELS = ["cod", "eel", None, None]  # a stranger, then a blank


def test_a_box_gets_the_answer_of_its_crop(fbn):
    boxed = [Boxed(SCENE, box) for box in BOXES]
    predictions = fbn.predict(boxed)
    assert [(each.label, each.box) for each in predictions] == list(zip(LABELS, BOXES, strict=True))
    assert [each[:3] for prediction in predictions for each in prediction.objects] == [
        (each.label, each.confidence, each.top) for each in fbn.predict(PARTS)
    ]
    assert np.array_equal(fbn.embed(boxed), fbn.embed(PARTS))


def test_boxes_of_any_form_mix_with_whole_photos(fbn):
    images = [
        Boxed(SCENE, np.array([-5, -5, 40, 99], np.float32)),
        PARTS[1],
        Boxed(PARTS[0], (0, 0, 1, 1), shares=True),
        Boxed(Image.fromarray(SCENE), [40.25, 0, 79.5, 32]),
    ]
    assert [(each.label, each.box) for each in fbn.predict(images)] == [
        ("cod", (0, 0, 40, 32)),
        ("eel", None),
        ("cod", (0, 0, 40, 32)),
        ("eel", pytest.approx((40.25, 0, 79.5, 32), abs=0.06)),
    ]


def test_a_photo_is_decoded_once_for_all_its_boxes(fbn, tmp_path, monkeypatch):
    Image.fromarray(SCENE).save(path := tmp_path / "scene.png")
    decoded, prepare = [], PngImageFile.load_prepare
    monkeypatch.setattr(PngImageFile, "load_prepare", lambda image: decoded.append(image) or prepare(image))
    predictions = fbn.predict(Boxed(str(path), box) for box in BOXES)
    assert [(each.path, each.label) for each in predictions] == [(str(path), label) for label in LABELS]
    assert len(decoded) == 1


def test_a_camera_may_reuse_its_buffer_between_boxes(fbn):
    def frames(buffer):
        for part in PARTS:
            buffer[:] = part
            yield Boxed(buffer, BOXES[0])

    assert [each.label for each in fbn.predict(frames(PARTS[0].copy()))] == LABELS


def test_a_bad_box_costs_only_its_own_answer(fbn):
    png = encoded(Image.fromarray(SCENE), "PNG")
    first, outside, nan, last = fbn.predict(
        Boxed(png, box) for box in (BOXES[0], (200, 0, 300, 9), [np.nan] * 4, BOXES[1])
    )
    assert (first.label, last.label) == ("cod", "eel")
    assert "167×32 pixels, and the box 200,0,300,9 has no area" in outside.error and nan.error
    with pytest.raises(ImageError, match="no area"):
        fbn.predict(Boxed(SCENE, (9, 9, 9, 20)))
    with pytest.raises(FbnError, match="is no box"):
        Boxed(SCENE, (0, 0, 9))


def test_the_command_prints_and_draws_each_box(edge):
    Image.fromarray(SCENE).save("scene.png")
    command = ["predict", "scene.png", "--box", "80,0,120,32", "--box", "0,0,40,32"]
    answer = json.loads(edge(*command, "--json", "--draw", "drawn").stdout)
    assert [(each["label"], each["box"]) for each in answer["objects"]] == [(None, [*BOXES[2]]), ("cod", [*BOXES[0]])]
    assert Path("drawn/scene.jpg").exists()
    lines = [line.split("\t") for line in edge(*command).stdout.splitlines()]
    assert [(line[1], line[3]) for line in lines] == [("unknown", "80,0,120,32"), ("cod", "0,0,40,32")]
    rows = csv.DictReader(edge(*command, "--csv").stdout.splitlines())
    assert [(row["label"], float(row["right"])) for row in rows] == [("", 120), ("cod", 40)]
    assert "is no box" in edge("predict", "scene.png", "--box", "9,9,1,1", code=2).stderr
    assert "no area" in edge("predict", "scene.png", "--box", "200,0,300,9", code=1).stdout
