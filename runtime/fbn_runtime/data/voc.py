"""Pascal VOC: an XML file of named boxes for each image."""

import logging
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

from fbn_runtime.data.annotations import Annotation, Entry, blaming, numbers, sides, to_scenes
from fbn_runtime.data.boxes import Box
from fbn_runtime.data.exports import Locator, is_split
from fbn_runtime.data.folders import SUFFIXES, files_in, find_images
from fbn_runtime.data.names import class_name, natural_order
from fbn_runtime.data.scenes import Scene, Scenes, read_text, read_xml, start_of
from fbn_runtime.errors import FbnError

IMAGE_FOLDERS = ("JPEGImages", "images")


def is_voc(file: Path) -> bool:
    return any(tag in start_of(file) for tag in (b"<annotation>", b"<annotation "))


def label_folder(root: Path) -> Path | None:
    """`root` if its labels lie there, or else the sub-folder that holds them. That is no class folder."""
    locator = Locator()
    for folder in (root, *locator.folders(root, ("Annotations", "labels", "xml", "xmls", *IMAGE_FOLDERS))):
        if any(map(is_voc, files_in(folder, (".xml",), depth=3 * (folder.name.lower() == "annotations")))):
            return folder
    return None


def list_of(root: Path, split: str) -> Path | None:
    lists = (file for folder in Locator().folders(root, ["ImageSets/Main"]) for file in files_in(folder, (".txt",)))
    return next((file for file in lists if is_split(file.stem, split)), None)


def read_folder(root: Path, labels: Path, listed: Path | None = None) -> Scenes:
    """The photos that have a label file, or those of them that are `listed`."""
    files = {file.relative_to(labels).with_suffix(""): file for file in find_images([labels], (".xml",))}
    if listed:
        wanted = {Path(line.strip().replace("\\", "/")) for line in read_text(listed).splitlines()}
        files = {stem: file for stem, file in files.items() if stem in wanted}
    locator = Locator()
    folders, entries, strays = [labels, *locator.folders(root, IMAGE_FOLDERS), root], [], []
    for stem, file in files.items():
        if is_voc(file):
            content = read_xml(file)
            # Its own name first: `filename` is stale once a pair of files is renamed.
            names = (*(f"{stem}{suffix}" for suffix in SUFFIXES), content.findtext("filename") or file.stem)
            image = next(
                filter(None, (locator.below(folder, *Path(n).parts) for n in names for folder in folders)), None
            )
            if image:
                entries.append(_entry(file, content, image))
            else:
                strays.append(file)
        else:
            logging.getLogger("fbn").warning("Skipped %s: it is not a Pascal VOC file.", file)
    if strays and not entries:
        raise FbnError(f"The image of {strays[0]} is missing: it is not beside it, or in images/ or JPEGImages/.")
    for file in strays:
        logging.getLogger("fbn").warning("Skipped %s: there is no image of that name.", file)
    classes = {each.name for entry in entries for each in entry.annotations}
    return Scenes(tuple(sorted(classes, key=natural_order)), to_scenes(entries))


def read_beside(image: Path) -> Scene | None:
    if not is_voc(file := image.with_suffix(".xml")):
        return None
    return to_scenes([_entry(file, read_xml(file), image)])[0]


def _entry(file: Path, content: Element, image: Path) -> Entry:
    with blaming(str(file)):
        size = sides(content.findtext("size/width"), content.findtext("size/height"))
    return Entry(image, size, list(_annotations(file, content)))


def _annotations(file: Path, content: Element) -> Iterator[Annotation]:
    """VOC's rules neither reward nor punish finding a difficult object, as COCO's for a crowd."""
    for number, item in enumerate(content.findall("object"), 1):
        with blaming(where := f"{file}, object {number}"):
            edges = {edge.tag: edge.text for edge in item.findall("bndbox/*")}
            box = Box(*numbers(edges[name] for name in ("xmin", "ymin", "xmax", "ymax")))
            box = box.rotated(*numbers([item.findtext("attributes/attribute[name='rotation']/value") or 0]))  # CVAT's
            is_difficult = item.findtext("difficult", "").strip() == "1"
            yield Annotation(where, class_name(item.findtext("name", "")), box, is_difficult)
