import io

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import ops

from fbn_benchmarks.detection.protocol import VOC, Protocol
from fbn_runtime import Boxed, FbnError, Prediction, Recognizer
from fbn_runtime.data.boxes import WHOLE, box_iou, nms
from fbn_runtime.data.datasets import read_scenes
from fbn_runtime.data.images import read_area
from fbn_runtime.finders.detector import sheet
from fbn_runtime.gallery.photos import box_of, cut_out
from fbn_runtime.head.detections import Detection
from fbn_runtime.live.events import Steadier
from fbn_runtime.packs import import_packs, write_pack
from fbn_training.detection.crops import RandomCrops
from fbn_training.models.roi_align import roi_align
from tests.bundles import encoded, make_bundle, photo
from tests.detection.scenes import BASE, COLOURS, save_coco, save_yolo, scene, scenes

BOXES = torch.tensor([[3.0, 10, 100, 60], [0, 0, 160, 96], [50, 50, 53, 55], [5, 12, 98, 62]])


def test_pooling_is_roi_align_in_value_and_gradient():
    """The second box fills the map, and the third is smaller than a cell."""
    maps = torch.randn(1, 5, 12, 20, generator=torch.Generator().manual_seed(0), requires_grad=True)
    ours, theirs = roi_align(maps[0].permute(1, 2, 0), BOXES, 8, 7, 2), ops.roi_align(maps, [BOXES], 7, 1 / 8, 2)
    torch.testing.assert_close(ours.permute(0, 3, 1, 2), theirs, atol=1e-5, rtol=0)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.square().sum(), maps) for each in (ours, theirs)), atol=1e-4, rtol=1e-5
    )


def test_a_box_gives_way_to_a_better_one_of_its_class_or_in_its_very_place():
    np.testing.assert_allclose(box_iou(BOXES.numpy(), BOXES.numpy()), ops.box_iou(BOXES, BOXES), atol=1e-6)
    boxes = np.array(
        [[0, 0, 10, 10], [0, 0, 10, 6], [0, 0, 6, 10], [0, 0, 10, 9], [20, 0, 30, 9], [5, 5, 5, 9], [1, 1, 3, 3]]
    )
    assert nms(boxes, -np.arange(7), np.array([0, 0, 1, 2, 0, 0, 0]), np.ones(7, bool)) == [0, 2, 4]


def fill(pixels, box, name):
    """The share of a box that has the blob's colour, which is π/4 if the box fits."""
    left, top, right, bottom = np.rint(np.asarray(box)).astype(int)
    return (np.abs(np.asarray(pixels)[top:bottom, left:right].astype(int) - COLOURS[name]).max(2) < 90).mean()


def test_training_crops_keep_their_boxes_on_the_objects(tmp_path):
    data = read_scenes(save_yolo(tmp_path, [*scenes(BASE, 4), scene([], 0)], BASE))
    crops = list(RandomCrops(data.scenes, BASE, 128, mirror=True).draw(30, [0]))
    fills = [fill(each.pixels, box, BASE[label - 1]) for each in crops for box, label in zip(*each[1:], strict=True)]
    assert len(fills) > 20 and 0.7 < np.median(fills) < 0.9 and min(fills) > 0.5


@pytest.mark.parametrize("seed", range(3))
def test_a_shots_sheet_shows_its_object_in_each_box(seed):
    image, [(name, box)] = scene(["red"], seed)
    copy = cut_out(Boxed(image, box))
    pixels, boxes = sheet(copy, box_of(copy), 256)
    assert pixels.shape == (256, 256, 3) and np.ptp(boxes.reshape(4, 2, 2), axis=1).max(1) == pytest.approx(
        [1 / 4] * 2 + [1 / 8] * 2
    )
    assert all(0.72 < fill(pixels, 256 * each, name) < 0.88 for each in boxes)
    assert sheet(Image.new("RGB", (448, 1)), WHOLE, 64)[0].shape == (64, 64, 3)


def test_the_area_is_that_of_the_upright_photo_at_full_size():
    (exif := Image.Exif())[274] = 6
    image, area = read_area(encoded(Image.new("RGB", (1001, 600)), "JPEG", exif=exif), 64)
    assert image.size == (75, 126) and area == (0, 0, 600, 1001)


def test_a_classifier_learns_what_is_inside_a_box_and_packs_keep_the_box(tmp_path):
    bundle, shots = make_bundle(), []
    for number in range(3):
        pixels = photo("cod", number, (120, 96))
        pixels[32:64, 40:80] = photo("pike", number)
        shots.append(Boxed(pixels, (40, 32, 80, 64)))
    with Recognizer(bundle, tmp_path / "a.db", "cpu") as first, Recognizer(bundle, tmp_path / "b.db", "cpu") as second:
        report = first.enroll("pike", [*shots, shots[0], Boxed(pixels, (200, 0, 300, 9))])
        assert (len(report.taken), len(report.duplicates)) == (3, 1) and "no area inside" in report.skipped[0].reason
        write_pack(first.gallery, tmp_path / "pack")
        import_packs(second, [tmp_path / "pack"])
        assert first.predict(photo("pike", 9)) == second.predict(photo("pike", 9))
        assert second.predict(photo("pike", 9))[0].top[0].label == "pike"
        assert box_of(Image.open(io.BytesIO(second.gallery.photo(second.gallery.shots("pike")[0].id))))


def test_each_arrival_and_departure_is_told_once():
    steadier, told = Steadier(3), []
    for number, names in enumerate(["a", "a", "ab", "a", "aab", "ab", "ab", "b", "ab", "b", "b", "b", "", "", ""]):
        if steadier.add([Prediction.of(None, tuple(Detection(name, 1, (), WHOLE) for name in names))]):
            told.append((number, "".join(sorted(found.label for found in steadier.seen.objects))))
    assert told == [(2, "a"), (5, "ab"), (10, "b"), (14, "")]


def test_cocos_protocol_on_a_small_tree(tmp_path):
    names = [*VOC, *(f"thing {number}" for number in range(60))]
    image, _ = scene([], 0)
    drawn = [
        (image, [(name, (9, 9, 40, 40 + copy)), ("thing 0", (50, 9, 90, 40))]) for name in names for copy in (0, 1)
    ]
    save_coco(tmp_path, "train", drawn, names)
    save_coco(tmp_path, "val", drawn[:2], names)
    protocol = Protocol.read(tmp_path)
    assert (len(protocol.base.names), protocol.new, protocol.split) == (60, list(VOC), "val")
    assert [len(session) for session in protocol.sessions] == [2] * 10
    assert len(protocol.base.scenes) == 160 and not any(scene.names & set(VOC) for scene in protocol.base.scenes)
    assert [scene.names for scene in protocol.draw(1, 0)[0]] == [{"person"}, {"bicycle"}]
    assert len(Protocol.read(tmp_path, sessions=20).sessions) == 20

    other = Protocol.read(tmp_path, new=["thing 0"])
    assert other.new == ["thing 0"]
    for arguments, message in [
        ({"sessions": 21}, "21 sessions"),
        ({"new": ["x"]}, "no box of"),
        ({"validate": True}, "both"),
    ]:
        with pytest.raises(FbnError, match=message):
            Protocol.read(tmp_path, **arguments)
