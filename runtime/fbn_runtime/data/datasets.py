"""Telling a data set of boxes from class folders, and which format it is in."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn, TypeAlias

from fbn_runtime.data import coco, cvat, voc, yolo
from fbn_runtime.data.boxes import Box
from fbn_runtime.data.exports import Locator, is_split, split_named
from fbn_runtime.data.folders import SUFFIXES, files_in, subfolders
from fbn_runtime.data.scenes import Scenes, start_of
from fbn_runtime.data.yolo_names import YAML_SUFFIXES, legend_for, yaml_files
from fbn_runtime.errors import FbnError

Readers: TypeAlias = Iterator[Callable[[], Scenes]]

FORMATS = "COCO JSON, YOLO, Pascal VOC or CVAT for images"
DEPTH = 3  # label files are looked for so many folders down
# What marks the label files of LabelMe, CreateML, VIA, Label Studio, Open Images and others.
MARKS = {
    ".json": rb'"(annotations|bbox|boundingBox|category_id|rectanglelabels|polygonlabels|regions|shapes)"\s*:',
    ".csv": rb"(?i)\A[^\n]*(\bx_?min\b|bbox|region_shape)|rectanglelabels",
    ".xml": rb"<annotations?[ >]",
    ".tfrecord": rb"",
}


def has_boxes(path: Path) -> bool:
    """Also if it has label files that cannot be read, which `read_scenes` then names."""
    return any(_readers(path, "train"))


def held_out_split(path: Path) -> str | None:
    """The test split if the data set has one, or else its validation split."""
    return next((split for split in ("test", "val") if any(_readers(path, split))), None)


def read_scenes(path: Path, split: str = "train", *, numbered: bool = False) -> Scenes:
    """From a set's folder, or its main file. One with no splits is all "train".

    With `numbered`, classes go by their numbers if no file names them.
    """
    for read in _readers(path, split):
        if (found := read()).numbered and not numbered:
            raise FbnError(
                f"{path} has YOLO labels, but nothing in it names their classes. "
                f"Add {path / 'classes.txt'}, with the name of class 0 on its first line, and so on."
            )
        return found
    raise FbnError(f"{path} holds no {split} boxes; expected {FORMATS}.")


def boxes_for(image: Path) -> list[Box]:
    """Those in the image's own label file, if it has one. They must be of one class."""
    if not (scene := yolo.read_beside(image) or voc.read_beside(image)):
        return []
    if len(scene.names) > 1:
        raise FbnError(f"{image} has boxes of several classes. Give its whole data set, and pick one with --class.")
    return [label.box for label in scene.labels]


def _readers(path: Path, split: str) -> Readers:
    """A way to read each data set that `path` could stand for, the likeliest first."""
    suffix = path.suffix.lower()
    if path.is_dir():
        yield from _folder(path, split, None)
    elif path.is_file() and suffix in YAML_SUFFIXES:
        yield from _folder(path.parent, split, path)
    elif path.is_file() and suffix == ".json" and split == "train":
        yield partial(coco.read_json, path)
    elif suffix == ".xml" and cvat.is_cvat(path) and cvat.lists(path, split):
        yield partial(cvat.read_file, path, split)


def _folder(root: Path, split: str, chosen: Path | None) -> Readers:
    settings = [chosen] if chosen else yaml_files(root)
    if listing := [file for file in settings if yolo.lists(file, split)]:
        yield lambda: yolo.read_yaml(_only(listing), split)
    if files := _coco_files(root, split):
        yield lambda: coco.read_json(_only(files))
    for holder in Locator().folders(root, (".", "images")):
        for folder in _split_folders(holder):
            if is_split(folder.name, split):
                yield from _unsplit(folder, chosen)
    if (listed := voc.list_of(root, split)) and (labels := voc.label_folder(root)):
        yield partial(voc.read_folder, root, labels, listed)
    for file in files_in(root, ("annotations.xml",), exact=True):
        yield from _readers(file, split)
    if split == "train":
        yield from _unsplit(root, chosen)
        # These only say what is wrong.
        yield from (partial(yolo.read_yaml, file, split) for file in settings if yolo.lists(file, split, found=False))
        yield from (partial(_refuse, root, fault) for fault in _faults(root))


def _split_folders(root: Path) -> list[Path]:
    """A lone train/ among other folders of labelled photos is a class: of trains."""
    folders = subfolders(root)
    splits = [folder for folder in folders if is_split(folder.name)]
    if [folder.name for folder in splits] == ["train"]:
        others = (folder for folder in folders if folder not in splits and folder.name.lower() != "annotations")
        if any(yolo.has_labels(folder) or voc.label_folder(folder) for folder in others):
            return []
    return splits


def _unsplit(folder: Path, settings: Path | None) -> Readers:
    if files := _coco_files(folder, "train"):
        yield lambda: coco.read_json(_only(files))
    if folder.match("obj_*_data") or yolo.has_labels(folder):
        yield partial(yolo.read_folder, folder, settings)
    if labels := voc.label_folder(folder):
        yield partial(voc.read_folder, folder, labels)


def _coco_files(root: Path, split: str) -> list[Path]:
    """A file's name may give its split, unless it is the only one beside its images."""
    for folder in Locator().folders(root, ("annotations", ".")):
        files = list(filter(coco.is_coco, files_in(folder, (".json",))))
        if len(files) == 1 and folder == root:
            return files if split == "train" else []
        named = [file for file in files if split_named(file.stem) == split]
        if found := named or [file for file in files if split == "train" and not split_named(file.stem)]:
            found = [file for file in found if file.name.startswith("instances")] or found
            return list({re.sub(r"20\d\d\.", "", file.name): file for file in found}.values())  # the latest year
    return []


def _only(files: Sequence[Path]) -> Path:
    if len(files) > 1:
        raise FbnError(f"{files[0]} and {files[1]} both describe a data set. Give the file that you mean.")
    return files[0]


def _faults(root: Path) -> Iterator[str]:
    """Why the sub-folders of a folder that is in no layout of ours are not classes either."""
    for file in files_in(root, tuple(MARKS), DEPTH):
        is_marked = re.search(MARKS[file.suffix.lower()], start_of(file, 2**20)) or coco.is_coco(file)
        if (is_marked or file.name.startswith(("_annotations.", "_classes."))) and not voc.is_voc(file):
            yield f"{file} is a label file in a format or a place that fbn does not read"
    for folder in dict.fromkeys(file.parent for file in _box_files(root, DEPTH)):
        yield from _class_faults(root, folder)


def _class_faults(root: Path, labels: Path) -> Iterator[str]:
    """The photos of a class folder may have label files of their own, if those agree that it is one class."""
    photos = Path(*("images" if part == "labels" else part for part in labels.relative_to(root).parts))
    images = files_in(root / photos, SUFFIXES)
    scenes = list(filter(None, (yolo.read_beside(image) or voc.read_beside(image) for image in images)))
    if not scenes:
        yield f"{next(_box_files(labels))} holds boxes, and has no image of its name"
    elif len({name for scene in scenes for name in scene.names}) > 1:
        yield f"the label files in {labels} are of several classes, so it is no class folder"
    elif (legend := legend_for(root)) and not set(photos.parts) & set(legend.names.values()):
        yield f"{labels} has label files, and is not named for one of the classes that are listed above it"


def _box_files(folder: Path, depth: int = 0) -> Iterator[Path]:
    files = files_in(folder, (".txt", ".xml"), depth)
    return (file for file in files if yolo.begins_with_a_box(file) or voc.is_voc(file))


def _refuse(root: Path, fault: str) -> NoReturn:
    raise FbnError(
        f"{root} cannot be read: {fault}. Give the folder of one export, as {FORMATS}. "
        "To use whole photos, move the label files out."
    )
