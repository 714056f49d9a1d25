"""COCO JSON: images, categories and boxes in pixels, in one file."""

import json
import logging
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

from fbn_runtime.data.boxes import Box
from fbn_runtime.data.names import class_name
from fbn_runtime.data.scenes import Label, Scene, Scenes, read_text
from fbn_runtime.errors import FbnError

PARTS = ("images", "categories", "annotations")

log = logging.getLogger("fbn")


def read_json(path: Path) -> Scenes:
    try:
        # Outlines are most of a file, and would take gigabytes.
        content = json.loads(read_text(path), object_hook=lambda entry: (entry.pop("segmentation", None), entry)[1])
    except json.JSONDecodeError as error:
        raise FbnError(f"{path}, line {error.lineno}: this is not JSON ({error.msg}).") from error
    if not isinstance(content, dict) or not all(isinstance(content.get(part), list) for part in PARTS):
        raise FbnError(f"{path} is not in COCO's format; expected the lists {', '.join(PARTS)}.")

    names, images = {}, {}
    for number, entry in enumerate(content["categories"]):
        with _blaming(path, "categories", number):
            names[str(entry["id"])] = class_name(str(entry["name"]))
    for number, entry in enumerate(content["images"]):
        with _blaming(path, "images", number):
            scale = 1 / _side(entry["width"]), 1 / _side(entry["height"])
            images[str(entry["id"])] = PureWindowsPath(entry["file_name"]).as_posix(), scale
    found: defaultdict[tuple[str, bool], dict[Label, None]] = defaultdict(dict)
    for number, entry in enumerate(content["annotations"]):
        with _blaming(path, "annotations", number):
            image, kind, box = str(entry["image_id"]), str(entry["category_id"]), _box(entry["bbox"])
            if kind not in names:
                raise ValueError(f"no category has the id {kind}")
            if image not in images:
                log.warning("Skipped %s, annotations[%d]: no image has the id %s.", path, number, image)
            elif inside := box.scaled(*images[image][1]).clipped():
                found[image, bool(entry.get("iscrowd"))][Label(names[kind], inside)] = None
            else:
                log.warning("Skipped %s, annotations[%d]: the box has no area inside the image.", path, number)

    folder = _image_folder(path, [name for name, _ in images.values()])
    scenes = [Scene(folder / name, tuple(found[id, False]), tuple(found[id, True])) for id, (name, _) in images.items()]
    return Scenes(tuple(dict.fromkeys(names.values())), scenes)


@contextmanager
def _blaming(path: Path, part: str, number: int) -> Iterator[None]:
    """These files are mostly one line long, so an entry goes by its place in its list."""
    try:
        yield
    except KeyError as error:
        raise FbnError(f"{path}, {part}[{number}]: it has no {error}.") from error
    except (FbnError, TypeError, ValueError) as error:
        raise FbnError(f"{path}, {part}[{number}]: {str(error).removesuffix('.')}.") from error


def _side(value: Any) -> float:
    if not 0 < float(value) < math.inf:
        raise ValueError(f"a side is {value!r}; expected its length in pixels")
    return float(value)


def _box(values: Any) -> Box:
    numbers = [float(value) for value in values] if isinstance(values, list) else []
    if len(numbers) != 4 or not all(map(math.isfinite, numbers)) or min(numbers[2:]) < 0:
        raise ValueError(f"bbox is {values!r}; expected [left, top, width, height] in pixels")
    left, top, width, height = numbers
    return Box(left, top, left + width, top + height)


def _image_folder(path: Path, names: list[str]) -> Path:
    """Beside the file, or where COCO, CVAT and Label Studio put them."""
    here, split = path.parent, path.stem.rpartition("_")[2]
    above = here.parent if here.name else Path("..")
    places = (here, here / "images", here / split, above / split, above / "images" / split, above / "images")
    for place in places:
        if not names or any((place / name).is_file() for name in names[:100]):
            return place
    raise FbnError(f"The images of {path} are missing: {names[0]} is not beside it, or in images/ or ../{split}/.")
