"""CVAT for images: its own format, with every photo's shapes in one annotations.xml."""

import logging
from pathlib import Path
from xml.etree.ElementTree import Element

from fbn_runtime.data.annotations import Annotation, Entry, blaming, numbers, sides, to_scenes
from fbn_runtime.data.boxes import Box
from fbn_runtime.data.exports import Locator, split_named
from fbn_runtime.data.names import class_name
from fbn_runtime.data.scenes import Scenes, read_xml, start_of
from fbn_runtime.errors import FbnError


def is_cvat(file: Path) -> bool:
    return b"<annotations>" in start_of(file)


def lists(file: Path, split: str) -> bool:
    return split == "train" or bool(_images(read_xml(file), split))


def read_file(file: Path, split: str) -> Scenes:
    content, locator, entries = read_xml(file), Locator(), []
    if content.find("track") is not None:
        raise FbnError(f'{file} holds tracks, which fbn does not read. Export it as "CVAT for images", or as COCO.')
    for image in _images(content, split):
        with blaming(where := f"{file}, image {image.get('name')}"):
            name = image.attrib["name"]
            folders = locator.folders(file.parent, [f"images/{image.get('subset', '')}", "images", "."])
            found = locator.find(name, folders) or locator.find(f"{name}.png", folders)  # a video's have no suffix
            entry = Entry(found or file.parent / "images" / name, sides(image.get("width"), image.get("height")))
            for shape in image:
                if box := _box(shape):
                    entry.annotations.append(Annotation(where, class_name(shape.attrib["label"]), box))
                else:
                    logging.getLogger("fbn").warning("Skipped %s: its %s is no box.", where, shape.tag)
            entries.append(entry)
    if entries and not any(entry.path.exists() for entry in entries):
        raise FbnError(f"The images of {file} are missing: there is no {entries[0].path}.")
    listed = [class_name(name.text) for name in content.findall("meta//label/name") if name.text]
    used = [each.name for entry in entries for each in entry.annotations]
    return Scenes(tuple(dict.fromkeys([*listed, *used])), to_scenes(entries))


def _images(content: Element, split: str) -> list[Element]:
    """With no subset for training, there are no splits."""
    splits = {image: split_named(image.get("subset", "")) or "train" for image in content.findall("image")}
    has_splits = "train" in splits.values()
    return [image for image in splits if (splits[image] if has_splits else "train") == split]


def _box(shape: Element) -> Box | None:
    def values(*names: str) -> list[float]:
        return numbers(shape.attrib[name] for name in names)

    match shape.tag:
        case "box":
            box = Box(*values("xtl", "ytl", "xbr", "ybr"))
        case "ellipse":
            x, y, across, down = values("cx", "cy", "rx", "ry")
            box = Box(x - across, y - down, x + across, y + down)
        case "mask":
            left, top, width, height = values("left", "top", "width", "height")
            box = Box(left, top, left + width, top + height)
        case "polygon":
            box = Box.around(numbers(shape.attrib["points"].replace(";", ",").split(",")))
        case _:
            return None
    return box.rotated(*numbers([shape.get("rotation", 0)]))
