"""Telling a data set of boxes from class folders, and which format it is in."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TypeAlias

from fbn_runtime.data import coco, yolo
from fbn_runtime.data.scenes import Scenes
from fbn_runtime.errors import FbnError

Readers: TypeAlias = Iterator[Callable[[], Scenes]]

FOLDERS = {"train": ("train",), "val": ("val", "valid", "validation"), "test": ("test",)}
YAML_FILES = ("data.yaml", "dataset.yaml", "data.yml")
COCO_FILES = ("*.coco.json", "instances*.json", "annotations.json", "annotations/instances_default.json")


def has_boxes(path: Path) -> bool:
    return any(_readers(path, "train"))


def held_out_split(path: Path) -> str | None:
    """The test split if the data set has one, or else its validation split."""
    return next((split for split in ("test", "val") if any(_readers(path, split))), None)


def read_scenes(path: Path, split: str = "train") -> Scenes:
    """From a COCO JSON file, a data.yaml, or a folder in either format. One with no splits is all "train"."""
    for read in _readers(path, split):
        return read()
    raise FbnError(f"{path} holds no {split} boxes; expected COCO JSON, or YOLO labels.")


def _readers(path: Path, split: str) -> Readers:
    """A way to read each data set that `path` could stand for, the likeliest first."""
    if path.is_dir():
        yield from _folder(path, split, [path / name for name in YAML_FILES if (path / name).is_file()])
    elif path.is_file() and path.suffix.lower() in (".yaml", ".yml"):
        yield from _folder(path.parent, split, [path])
    elif path.is_file() and path.suffix.lower() == ".json" and split == "train":
        yield partial(coco.read_json, path)


def _folder(root: Path, split: str, settings: list[Path]) -> Readers:
    yield from (partial(yolo.read_yaml, file, split) for file in settings if yolo.lists(file, split))
    yield from _split_in(root, split)
    if split == "train":
        yield from _coco_files(root, COCO_FILES)
        yield from _yolo_folder(root)
        # These only say what is missing.
        yield from (partial(yolo.read_yaml, file, split) for file in settings if yolo.lists(file, split, found=False))


def _split_in(root: Path, split: str) -> Readers:
    for name in FOLDERS[split]:
        yield from _coco_files(root, (f"annotations/instances_{name}*.json", f"annotations/{name}.json"))
        yield from _coco_files(root / name, COCO_FILES)
        yield from _yolo_folder(root / name)
        yield from _yolo_folder(root / "images" / name)


def _coco_files(folder: Path, patterns: tuple[str, ...]) -> Readers:
    """The latest year first."""
    for pattern in patterns:
        yield from (partial(coco.read_json, file) for file in sorted(folder.glob(pattern), reverse=True))


def _yolo_folder(folder: Path) -> Readers:
    """It has labels/ beside images/, or label files beside its images. One split's names may be kept above it."""
    if not folder.is_dir():
        return
    above = [folder.resolve(), *folder.resolve().parents[:2]]
    holders = [folder, *(place.parent for place in above[:2] if place.name == "images")]
    loose = [place for place in (folder, folder / "images") if place.is_dir()]
    if any(map(yolo.has_label_folder, holders)) or any(map(yolo.has_labels_beside, loose)):
        files = (place / name for place in above for name in (*YAML_FILES, *yolo.NAME_FILES))
        yield partial(yolo.read_folder, folder, next(filter(Path.is_file, files), None))
