"""COCO JSON: images, categories and boxes in pixels, in one file."""

import json
import logging
import mmap
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from fbn_runtime.data.annotations import Annotation, Entry, blaming, numbers, sides, to_scenes
from fbn_runtime.data.boxes import Box
from fbn_runtime.data.exports import Locator, split_named
from fbn_runtime.data.names import class_name
from fbn_runtime.data.scenes import Scenes, read_text
from fbn_runtime.errors import FbnError

PARTS = ("images", "categories", "annotations")


def is_coco(path: Path) -> bool:
    """By a name that only COCO files have, or else by its keys. Parsing a large one takes many seconds."""
    if re.fullmatch(r".*\.coco|instances.*|annotations", path.stem.lower()):
        return True
    with (
        suppress(OSError, ValueError),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        return all(content.find(key) >= 0 for key in (b'"bbox"', b'"category_id"', b'"file_name"'))
    return False


def read_json(path: Path) -> Scenes:
    try:
        content = json.loads(read_text(path), object_hook=_without_outline)
    except json.JSONDecodeError as error:
        raise FbnError(f"{path}, line {error.lineno}: this is not JSON ({error.msg}).") from error
    if not isinstance(content, dict) or not all(isinstance(content.get(part), list) for part in PARTS):
        raise FbnError(f"{path} is not in COCO's format; expected the lists {', '.join(PARTS)}.")
    is_label_studio = isinstance(info := content.get("info"), dict) and info.get("contributor") == "Label Studio"

    # These files are mostly one line long, so an item goes by its place in its list.
    names, written, entries = {}, {}, {}
    for number, item in enumerate(content["categories"]):
        with blaming(f"{path}, categories[{number}]"):
            names[str(item["id"])] = class_name(str(item["name"]))
    for number, item in enumerate(content["images"]):
        with blaming(f"{path}, images[{number}]"):
            written[str(item["id"])] = str(item["file_name"])
            entries[str(item["id"])] = Entry(path, sides(item.get("width"), item.get("height")))
    for id, image in zip(written, _images(path, list(written.values())), strict=True):
        entries[id].path = image
    for number, item in enumerate(content["annotations"]):
        with blaming(where := f"{path}, annotations[{number}]"):
            image_id, kind, box = str(item["image_id"]), str(item["category_id"]), _box(item)
            if kind not in names:
                raise ValueError(f"no category has the id {kind}")
            if not (entry := entries.get(image_id)):
                logging.getLogger("fbn").warning("Skipped %s: no image has the id %s.", where, image_id)
                continue
            # Label Studio gives rectangles in the upright photo, but scales outlines to the sides that it lists.
            listed = entry.sides if is_label_studio and item.get("segmentation") else None
            entry.annotations.append(Annotation(where, names[kind], box, bool(item.get("iscrowd")), listed))
    return Scenes(tuple(dict.fromkeys(names.values())), to_scenes(list(entries.values()), is_label_studio))


def _without_outline(item: dict[str, Any]) -> dict[str, Any]:
    """Outlines are most of a file, and would take gigabytes."""
    if item.get("segmentation"):
        item["segmentation"] = True
    return item


def _box(item: dict[str, Any]) -> Box:
    values = numbers(item["bbox"]) if isinstance(item["bbox"], list) else []
    if len(values) != 4 or min(values[2:]) < 0:
        raise ValueError(f"bbox is {item['bbox']!r}; expected [left, top, width, height] in pixels")
    left, top, width, height = values
    box, attributes = Box(left, top, left + width, top + height), item.get("attributes")
    return box.rotated(*numbers([attributes.get("rotation", 0)])) if isinstance(attributes, dict) else box  # CVAT's


def _images(path: Path, names: list[str]) -> list[Path]:
    """Beside the file, or where COCO, CVAT, FiftyOne and Label Studio put them."""
    locator, subset = Locator(), path.stem.rpartition("_")[2]
    subsets = dict.fromkeys([subset, path.stem.removeprefix("instances_"), split_named(path.stem) or subset])
    below = [*(f"{above}{name}" for name in subsets for above in ("", "images/")), "images", "data"]
    folders = locator.folders(path.parent, [".", *below, *(f"../{name}" for name in below), ".."])
    found = locator.find_all(names, folders)
    if names and not any(found):
        raise FbnError(f"The images of {path} are missing: {names[0]} is not beside it, or in images/ or ../{subset}/.")
    return [image or path.parent / name for image, name in zip(found, names, strict=True)]
