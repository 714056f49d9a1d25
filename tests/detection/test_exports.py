"""Each tool's export, laid out as its own source or manual has it. All hold the same two photos, with a box each."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from fbn_runtime import FbnError
from fbn_runtime.data.datasets import boxes_for, has_boxes, held_out_split, read_scenes
from fbn_runtime.data.folders import class_folders
from fbn_runtime.data.images import read_image
from tests.bundles import encoded

NAMES, BOX = ["fruit", "panneau é"], (24, 3, 36, 12)  # in 40×30
PHOTO, LIST = encoded(Image.new("RGB", (40, 30)), "JPEG"), "\n".join(NAMES) + "\n"
YAML = f"names: [{', '.join(NAMES)}]\n"
LINE = "0.75 0.25 0.3 0.3"


def photos(folder, suffix="jpg"):
    return {f"{folder}/{stem}.{suffix}": PHOTO for stem in "ab"}


def yolo(images, labels=None, line=LINE, kinds=(0, 1)):
    return photos(images) | {f"{labels or images}/{stem}.txt": f"{k} {line}\n" for stem, k in zip("ab", kinds)}  # noqa: B905


def coco(above="", sides=(40, 30), info=None, **fields):
    return json.dumps(
        {
            "images": [
                {"id": id, "file_name": f"{above}{stem}.jpg", "width": sides[0], "height": sides[1]}
                for id, stem in enumerate("ab")
            ],
            "categories": [{"id": id, "name": name} for id, name in enumerate(NAMES)],
            "annotations": [{"image_id": id, "category_id": id, "bbox": [24, 3, 12, 9]} | fields for id in (0, 1)],
            "info": info,
        }
    )


def voc(images, labels=None, sides=(40, 30), names=NAMES, more=""):
    box = "".join(f"<{tag}>{edge}</{tag}>" for tag, edge in zip(("xmin", "ymin", "xmax", "ymax"), BOX, strict=True))
    return photos(images) | {
        f"{labels or images}/{stem}.xml": '<annotation verified="yes">\n<filename>stale</filename>\n'
        f"<path>C:\\old\\stale.jpg</path><size><width>{sides[0]}</width><height>{sides[1]}</height></size>\n"
        f"<object><name>{name}</name>{more}<bndbox>{box}</bndbox></object></annotation>"
        for stem, name in zip("ab", names, strict=True)
    }


def cvat(*subsets):
    shapes = ['<box label="{}" xtl="24" ytl="3" xbr="36" ybr="12"/>', '<polygon label="{}" points="24,3;36,5;30,12"/>']
    images = (
        f'<image name="{stem}.jpg" subset="{subset}" width="40" height="30">{shape.format(name)}</image>\n'
        for subset in subsets
        for stem, name, shape in zip("ab", NAMES, shapes, strict=True)
    )
    return f'<?xml version="1.0" encoding="utf-8"?>\n<annotations>{"".join(images)}</annotations>'


def listed(folder):
    return "".join(f"{folder}{stem}.jpg\n" for stem in "ab")


def write(root, files, windows=False):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            content = content.replace("\n", "\r\n").encode("utf-8-sig") if windows else content.encode()
        (root / name).write_bytes(content)
    return root


def assert_read(root, split="train", box=BOX):
    scenes = read_scenes(root, split).scenes
    assert [[label.name for label in scene.labels] for scene in scenes] == [[name] for name in NAMES]
    for scene in scenes:
        np.testing.assert_allclose(scene.labels[0].box.scaled(*read_image(scene.path).size), box, atol=1e-6)
    return scenes


LABEL_STUDIO = {"contributor": "Label Studio"}
NOTES = json.dumps({"categories": [{"id": id, "name": name} for id, name in zip((1, 5), NAMES, strict=True)]})
UNSPLIT = {
    "cvat-yolo": yolo("obj_train_data") | {"obj.names": LIST, "train.txt": listed("data/obj_train_data/")},
    "cvat-yolo-nested": yolo("obj_train_data/day 1") | {"obj.names": LIST},
    "cvat-ultralytics": yolo("images/train", "labels/train")
    | {"data.yaml": f"path: .\ntrain: train.txt\n{YAML}", "train.txt": listed("data/images/train/")},
    "cvat-coco": photos("images/default") | {"annotations/instances_default.json": coco()},
    "cvat-keypoints": photos("images") | {"annotations/person_keypoints_default.json": coco()},
    "cvat-voc": voc("JPEGImages/x", "Annotations/x") | {"ImageSets/Main/default.txt": "x/a\nx/b", "labelmap.txt": ""},
    "cvat-xml": photos("images") | {"annotations.xml": cvat("")},
    "label-studio-coco": photos("images") | {"result.json": coco("images/")},
    "label-studio-coco-windows": photos("images") | {"result.json": coco("..\\..\\media\\upload\\4\\")},
    "label-studio-coco-absolute": photos("images") | {"result.json": coco("/gone/images/1/")},
    "label-studio-yolo": yolo("images", "labels", kinds=(1, 5)) | {"classes.txt": LIST, "notes.json": NOTES},
    "label-studio-pose": yolo("images", "labels", f"{LINE} 0.7 0.2 2 0 0 0") | {"classes.txt": LIST},
    "label-studio-voc": voc("images", "Annotations"),
    "labelimg-voc": voc("."),
    "labelimg-voc-no-size": voc(".", "labels", sides=(0, 0)),
    "labelimg-yolo": yolo(".") | {"classes.txt": LIST},
    "labelimg-yolo-capitals": yolo("Images", "Labels") | {"Labels/classes.txt": LIST},
    "coco-in-another-case": photos("Images", "JPG") | {"mine.json": coco("images\\")},
    "pose-2": yolo("images", "labels", f"{LINE} .7 .2 .8 .3") | {"data.yaml": f"kpt_shape: [2, 2]\n{YAML}"},
    "pose-3": yolo("images", "labels", f"{LINE} .7 .2 1 .8 .3 1") | {"data.yaml": f"kpt_shape: [2, 3]\n{YAML}"},
    "oriented": yolo("images", "labels", ".6 .1 .9 .1 .9 .4 .6 .4") | {"data.yaml": YAML},
    "tracked": yolo("images", "labels", f"{LINE} 17") | {"data.yaml": YAML},
}
SPLIT = {
    "cvat-yolo": yolo("obj_Train_data") | yolo("obj_Validation_data") | {"obj.names": LIST},
    "cvat-ultralytics": yolo("images/Train", "labels/Train")
    | yolo("images/Validation", "labels/Validation")
    | {f"{name}.txt": listed(f"data/images/{name}/") for name in ("Train", "Validation")}
    | {"data.yaml": f"Train: Train.txt\nValidation: Validation.txt\n{YAML}"},
    "cvat-coco": photos("images/Train")
    | photos("images/Validation")
    | {f"annotations/instances_{name}.json": coco() for name in ("Train", "Validation")},
    "cvat-xml": photos("images/Train") | photos("images/Validation") | {"annotations.xml": cvat("Train", "Validation")},
    "voc-lists": voc("JPEGImages/train", "Annotations/train")
    | voc("JPEGImages/val", "Annotations/val")
    | {f"ImageSets/Main/{name}.txt": f"{name}/a\n{name}/b\n" for name in ("train", "val")},
    "roboflow-voc": voc("train") | voc("valid"),
    "roboflow-darknet": yolo("train")
    | yolo("valid")
    | {f"{name}/_darknet.labels": LIST for name in ("train", "valid")},
    "ultralytics-windows": yolo("images/train", "labels/train")
    | yolo("images/val", "labels/val")
    | {"reef.yaml": f"path: C:\\sets\\reef\ntrain: C:\\sets\\reef\\images\\train\nval: images\\val\n{YAML}"},
}


@pytest.mark.parametrize("windows", [False, True], ids=["unix", "windows"])
@pytest.mark.parametrize("files", UNSPLIT.values(), ids=UNSPLIT)
def test_an_export_is_read(tmp_path, caplog, files, windows):
    assert_read(write(tmp_path, files, windows))
    assert held_out_split(tmp_path) is None and not caplog.text


@pytest.mark.parametrize("files", SPLIT.values(), ids=SPLIT)
def test_an_exports_splits_are_kept_apart(tmp_path, monkeypatch, files):
    monkeypatch.chdir(write(tmp_path, files, windows=True))
    assert held_out_split(Path()) == "val"
    for split in ("train", "val"):
        assert all(split in str(scene.path).lower() for scene in assert_read(Path(), split))


def without_photos(files):
    return {name: content for name, content in files.items() if content != PHOTO}


REFUSED = {
    "labelme": (photos("x") | {"x/a.json": '{"version": "5", "shapes": []}'}, "a.json"),
    "createml": (photos("train") | {"train/_annotations.createml.json": '[{"annotations": []}]'}, "createml"),
    "tensorflow-csv": (photos("x") | {"boxes.csv": "filename,class,xmin,ymin,xmax,ymax\n"}, "boxes.csv"),
    "roboflow-multiclass": (photos("train") | photos("valid") | {"train/_classes.csv": "filename,a"}, "_classes.csv"),
    "roboflow-keras": (photos("train") | {"train/_annotations.txt": "a.jpg 24,3,36,12,0"}, "_annotations.txt"),
    "label-studio-json": (photos("images") | {"result.json": '[{"annotations": [{}]}]'}, "result.json"),
    "kitti": (photos("image_2") | {"label_2/a.txt": "Car 0.0 0 -1.5 24 3 36 12 1 1 1 1 1 1 1"}, "a.txt"),
    "cvat-video": (photos("images") | {"annotations.xml": "<annotations><track/></annotations>"}, "holds tracks"),
    "a-table-of-classes": (photos("images") | {"classes.csv": "file,species\na.jpg,cod"}, "classes.csv"),
    "masks": (photos("JPEGImages") | photos("SegmentationClass") | {"labelmap.txt": "cod:::"}, "labelmap.txt"),
    "yolo-one-folder-down": ({f"job/{name}": each for name, each in UNSPLIT["cvat-yolo"].items()}, "several classes"),
    "coco-one-folder-down": (photos("job/images") | {"job/result.json": coco()}, "result.json"),
    "batches": (yolo("monday", kinds=(0, 0)) | yolo("friday", kinds=(1, 1)) | {"classes.txt": LIST}, "not named for"),
    "pixels-beside": (yolo(".", line="24 3 12 9") | {"classes.txt": LIST}, "in pixels"),
    "utf-16": (photos(".") | {"a.txt": f"0 {LINE}".encode("utf-16"), "classes.txt": LIST}, "a.txt is not UTF-8"),
    "two-lists": (yolo("images", "labels") | {"classes.txt": LIST, "labels/classes.txt": "b\na"}, "differently"),
    "two-sets": (photos(".") | {"monday.json": coco(), "friday.json": coco()}, "Give the file"),
    "other-keypoints": (UNSPLIT["pose-2"] | {"data.yaml": f"kpt_shape: [17, 3]\n{YAML}"}, "kpt_shape gives 51"),
    "broken-xml": (voc(".") | {"b.xml": "<annotation><object>"}, "b.xml is not XML"),
    "no-box": (voc(".") | {"b.xml": "<annotation><object/></annotation>"}, "b.xml, object 1: it has no 'xmin'"),
    "labels-alone": (without_photos(UNSPLIT["label-studio-yolo"]), "a.txt holds boxes, and has no image"),
    **{
        f"{name}-without-photos": (without_photos(UNSPLIT[name]), "missing")
        for name in ("cvat-yolo", "cvat-ultralytics", "cvat-coco", "cvat-voc", "cvat-xml")
    },
}


@pytest.mark.parametrize(("files", "words"), REFUSED.values(), ids=REFUSED)
def test_what_is_not_understood_is_refused_by_name(tmp_path_factory, files, words):
    root = write(tmp_path_factory.mktemp("set"), files)
    with pytest.raises(FbnError, match=words):
        read_scenes(root) if has_boxes(root) else class_folders(root)


def test_class_folders_may_hold_notes_and_their_own_boxes(tmp_path):
    notes = {"cod/a.jpg.json": '{"title": "a"}', "cod/C1M01.XML": "<Meta/>", "sites.csv": "a,1,2", "cod/x.txt": "3 cod"}
    files = (
        yolo("cod", kinds=(0, 0)) | voc("train", names=["fish"] * 2) | yolo("ling/images", "ling/labels", kinds=(2, 2))
    )
    assert not has_boxes(write(tmp_path, files | notes))
    classes = class_folders(tmp_path)
    assert list(classes) == ["cod", "ling", "train"]
    for paths in classes.values():
        np.testing.assert_allclose([box.scaled(40, 30) for box in boxes_for(paths[0])], [BOX])


def test_an_empty_voc_file_is_named(tmp_path, caplog):
    assert len(read_scenes(write(tmp_path, voc(".") | {"b.xml": ""})).scenes) == 1 and "b.xml" in caplog.text


def test_one_photo_of_a_set_of_poses_gives_its_box(tmp_path):
    (box,) = boxes_for(write(tmp_path, UNSPLIT["pose-2"]) / "images/a.jpg")
    np.testing.assert_allclose(box.scaled(40, 30), BOX)


def test_a_rotated_box_gives_the_one_around_it_and_a_difficult_one_is_no_shot(tmp_path):
    write(tmp_path / "coco", photos(".") | {"a.json": coco(attributes={"rotation": 90.0})})
    assert_read(tmp_path / "coco", box=(25.5, 1.5, 34.5, 13.5))
    scene = read_scenes(write(tmp_path / "voc", voc(".", more="<difficult>1</difficult>"))).scenes[0]
    assert not scene.labels and len(scene.crowds) == 1


def turned(orientation):
    """Photos that are stored as 30×40, with a white patch at 3,24,12,36 there."""
    stored, exif = Image.new("L", (30, 40)), Image.Exif()
    stored.paste(255, (3, 24, 12, 36))
    exif[ExifTags.Base.Orientation] = orientation
    return dict.fromkeys(photos("."), encoded(stored, "PNG", exif=exif))


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_with_the_stored_sides_the_boxes_show_how_they_were_drawn(tmp_path, orientation):
    assert_read(write(tmp_path, turned(orientation) | {"a.json": coco(sides=(30, 40))}))
    patch = read_image(tmp_path / "a.jpg").getbbox()
    assert_read(write(tmp_path, {"a.json": coco(sides=(30, 40), bbox=[3, 24, 9, 12])}), box=patch)


def test_boxes_that_fit_either_way_are_refused_unless_the_tool_is_known(tmp_path):
    small = {"sides": (30, 40), "bbox": [3, 4, 9, 12]}
    with pytest.raises(FbnError, match="40×30 when upright, and is listed as 30×40"):
        read_scenes(write(tmp_path, turned(6) | {"a.json": coco(**small)}))
    assert_read(write(tmp_path, {"a.json": coco(info=LABEL_STUDIO, **small)}), box=(3, 4, 12, 16))
    outlined = coco(info=LABEL_STUDIO, segmentation=[[3, 4, 12, 4, 12, 16]], **small)
    assert_read(write(tmp_path, {"a.json": outlined}), box=(4, 3, 16, 12))
