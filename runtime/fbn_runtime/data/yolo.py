"""YOLO folders: a text file of boxes for each image, and the class names in data.yaml or classes.txt."""

import logging
import math
import os
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Any

from fbn_runtime.data.boxes import Box
from fbn_runtime.data.folders import SUFFIXES, find_images
from fbn_runtime.data.names import class_name
from fbn_runtime.data.scenes import Label, Scene, Scenes, labelled, read_text
from fbn_runtime.errors import FbnError

NAME_FILES = ("classes.txt", "labels/classes.txt", "obj.names")
UNNAMED = 10_000  # class numbers that are taken without a list of names
IN_PIXELS = 2  # a value this large is no share of the image, even for a box past its edge

log = logging.getLogger("fbn")


def lists(path: Path, split: str, found: bool = True) -> bool:
    """Whether a data.yaml has images under `split` that are `found`. It may name some that another machine had."""
    settings = _settings(path)
    entries = _entries(settings, split)
    return bool(entries) and all(_place(path, settings, entry) for entry in entries) == found


def read_yaml(path: Path, split: str) -> Scenes:
    settings, places = _settings(path), []
    for entry in _entries(settings, split):
        if not (place := _place(path, settings, entry)):
            raise FbnError(f"{path} lists {entry}, which does not exist.")
        places.append(place)
    return _read(places, names_in(path))


def read_folder(folder: Path, names: Path | None) -> Scenes:
    """The images in and below `folder`. Without a file of `names`, classes go by their numbers."""
    numbered = names_in(names) if names else _numbers()
    found = _read([folder / "images" if (folder / "images").is_dir() else folder], numbered)
    return found if names else Scenes(tuple(labelled(found.names, found.scenes)), found.scenes)


def has_label_folder(folder: Path) -> bool:
    """Two classes could be called images and labels, so the second must hold text files."""
    return (folder / "images").is_dir() and any((folder / "labels").rglob("*.txt"))


def has_labels_beside(folder: Path) -> bool:
    """Whether an image in `folder` has a text file of its name that begins with numbers, as a caption does not."""
    texts = {file.stem: file for file in folder.glob("*.txt")}
    paired = (texts[file.stem] for file in folder.iterdir() if file.stem in texts and file.suffix.lower() in SUFFIXES)
    return any(map(_begins_with_a_box, paired))


def boxes_for(image: Path) -> list[Box]:
    """Those in the image's own label file, if it has one. They must be of one class."""
    if not (file := _label_file(image)).is_file() or not _begins_with_a_box(file):
        return []
    labels = list(_labels(file, _numbers()))
    if len({label.name for label in labels}) > 1:
        raise FbnError(f"{file} has boxes of several classes. Give its whole data set, and pick one with --class.")
    return [label.box for label in labels]


def _begins_with_a_box(file: Path) -> bool:
    return bool(re.match(rb"\W*\d+(\.0*)?\s+-?\d*\.\d", file.read_bytes()))


@cache
def _numbers() -> dict[int, str]:
    return {number: str(number) for number in range(UNNAMED)}


def names_in(path: Path) -> dict[int, str]:
    """By class number."""
    is_yaml = path.suffix.lower() in (".yaml", ".yml")
    names = _settings(path).get("names") if is_yaml else read_text(path).rstrip().splitlines()
    numbered = dict(enumerate(names)) if isinstance(names, list) else names
    if not isinstance(numbered, dict) or not numbered or not all(str(key).isdecimal() for key in numbered):
        raise FbnError(f"{path} names no classes; expected a list of them, in the order of their numbers.")
    try:
        return {int(number): class_name(str(name)) for number, name in numbered.items()}
    except FbnError as error:
        raise FbnError(f"{path}: {error}") from error


def _settings(path: Path) -> dict[str, Any]:
    import yaml

    try:
        settings = yaml.load(read_text(path), yaml.BaseLoader)  # all text: a class may be called no, or 007
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise FbnError(f"{path}, line {line}: this is not YAML ({error.problem}).") from error
    except yaml.YAMLError as error:
        raise FbnError(f"{path} is not YAML in UTF-8. Save it as that.") from error
    if not isinstance(settings, dict):
        raise FbnError(f"{path} holds no settings; expected `train:` and `names:`.")
    return settings


def _entries(settings: dict[str, Any], split: str) -> list[str]:
    listed = settings.get(split) or []
    return list(map(str, listed if isinstance(listed, list) else [listed]))


def _place(source: Path, settings: dict[str, Any], entry: str) -> Path | None:
    """Paths are given from `path:`, or from the file's own folder. Roboflow's begin with a "../" too many."""
    relative = PureWindowsPath(entry).as_posix()
    for root in (source.parent / str(settings.get("path", "")), source.parent):
        for place in (root / relative.removeprefix("../"), root / relative):
            if place.exists():
                return place
    return None


def _read(places: Sequence[Path], names: dict[int, str]) -> Scenes:
    images = dict.fromkeys(image for place in places for image in _images(place))
    files = {image: _label_file(image) for image in images}
    folders = [folder for place in places if (folder := _label_folder(place)).is_dir()]
    expected = set(files.values())
    for file in find_images(folders, (".txt",)):
        if file not in expected and file.name != "classes.txt" and not file.name.upper().startswith("README"):
            log.warning("Skipped %s: there is no image of that name.", file)
    scenes = [Scene(image, tuple(_labels(file, names)) if file.exists() else ()) for image, file in files.items()]
    return Scenes(tuple(dict.fromkeys(names[number] for number in sorted(names))), scenes)


def _images(place: Path) -> Iterator[Path]:
    """Of a folder, or of a text file that lists them."""
    if place.is_dir():
        return find_images([place])
    lines = filter(None, map(str.strip, read_text(place).splitlines()))
    return (place.parent / PureWindowsPath(line).as_posix() for line in lines)


def _label_folder(folder: Path) -> Path:
    """The same path with its last images/ as labels/, where there is one. Else labels lie beside their images."""
    folder = Path(os.path.abspath(folder))  # noqa: PTH100 (images/ is often a link, which must not be followed)
    for above in (folder, *folder.parents):
        if above.name == "images" and above.with_name("labels").is_dir():
            return above.with_name("labels") / folder.relative_to(above)
    return folder


def _label_file(image: Path) -> Path:
    return _label_folder(image.parent) / f"{image.stem}.txt"


def _labels(file: Path, names: dict[int, str]) -> Iterator[Label]:
    seen = set()
    for number, line in enumerate(read_text(file).splitlines(), 1):
        if not line.strip():
            continue
        try:
            name, box = _parse(line, names)
        except ValueError as error:
            raise FbnError(f"{file}, line {number}: {line.strip()[:80]!r} {error}.") from error
        if not (inside := box.clipped()):
            log.warning("Skipped %s, line %d: the box has no area inside the image.", file, number)
        elif (label := Label(name, inside)) not in seen:
            seen.add(label)
            yield label


def _parse(line: str, names: dict[int, str]) -> Label:
    """A class and a box, perhaps with a confidence; or a class and an outline, which gives the box around it."""
    try:
        kind, *values = map(float, line.split())
    except ValueError:
        values = []
    is_outline = len(values) >= 6 and not len(values) % 2
    if not (len(values) in (4, 5) or is_outline) or not all(map(math.isfinite, values)):
        raise ValueError("is no box; expected five numbers: CLASS CENTRE_X CENTRE_Y WIDTH HEIGHT")
    if kind not in names:
        raise ValueError(f"has the class {kind:g}; expected a whole number from {min(names)} to {max(names)}")
    if max(map(abs, values if is_outline else values[:4])) >= IN_PIXELS:
        raise ValueError("seems to be in pixels; expected shares of the image, from 0 to 1")
    if is_outline:
        return Label(names[int(kind)], Box(min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])))
    x, y, width, height = values[:4]
    if min(width, height) < 0:
        raise ValueError("has a negative width or height")
    return Label(names[int(kind)], Box(x - width / 2, y - height / 2, x + width / 2, y + height / 2))
