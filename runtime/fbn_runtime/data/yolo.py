"""YOLO folders: a text file of boxes for each image."""

import logging
import math
import os
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from fbn_runtime.data.boxes import Box
from fbn_runtime.data.exports import Locator, is_split
from fbn_runtime.data.folders import SUFFIXES, files_in, find_images
from fbn_runtime.data.scenes import Label, Scene, Scenes, labelled, read_text, start_of
from fbn_runtime.data.yolo_names import Legend, legend_for, read_legend, read_settings
from fbn_runtime.errors import FbnError

UNNAMED = 10_000  # class numbers that are taken without a list of names
IN_PIXELS = 2  # a value this large is no share of the image, even for a box past its edge

log = logging.getLogger("fbn")


def lists(path: Path, split: str, found: bool = True) -> bool:
    """Whether a data.yaml has images under `split` that are `found`. It may name some that another machine had."""
    places = _places(path, split)
    return bool(places) and all(places.values()) == found


def read_yaml(path: Path, split: str) -> Scenes:
    places = _places(path, split)
    if missing := [entry for entry, place in places.items() if not place]:
        raise FbnError(f"{path} lists {missing[0]}, which does not exist.")
    return _read(list(filter(None, places.values())), read_legend(path))


def read_folder(folder: Path, settings: Path | None = None) -> Scenes:
    """The images in and below `folder`."""
    legend = read_legend(settings) if settings else legend_for(folder)
    found = _read(Locator().folders(folder, ["images"]) or [folder], legend or _numbers())
    return found if legend else Scenes(tuple(labelled(found.names, found.scenes)), found.scenes, numbered=True)


def has_labels(folder: Path) -> bool:
    """In labels/ beside images/, or beside the images. Two classes could be called images and labels."""
    for images in Locator().folders(folder, ("images", ".")):
        labels = label_folder(images)
        if labels != _absolute(images):
            if any(files_in(labels, (".txt",), depth=3)):
                return True
        elif any(map(begins_with_a_box, _beside_images(images))):
            return True
    return False


def read_beside(image: Path) -> Scene | None:
    """From the image's own label file, if it has one. Classes go by their numbers."""
    if not begins_with_a_box(file := label_folder(image.parent) / f"{image.stem}.txt"):
        return None
    is_long = any(len(line.split()) > 6 for line in read_text(file).splitlines())
    legend = legend_for(image.parent) if is_long else None
    return Scene(image, tuple(_labels(file, Legend(_numbers().names, legend.keypoints if legend else None))))


def begins_with_a_box(file: Path) -> bool:
    """In any format, as a caption does not: its first line is four or more numbers, and at most two words."""
    fields = re.split(rb"[\s,;]+", start_of(file).strip().partition(b"\n")[0].strip())
    numbers = sum(bool(re.fullmatch(rb"[-+]?\.?\d[\d.eE+-]*", field)) for field in fields)
    return numbers >= max(len(fields) - 2, 4)


def label_folder(folder: Path) -> Path:
    """The same path with its last images/ as labels/, where there is one. Else labels lie beside their images."""
    folder = _absolute(folder)
    for above in (folder, *folder.parents):
        if above.name.lower() == "images" and (labels := Locator().folders(above.parent, ["labels"])):
            return labels[0] / folder.relative_to(above)
    return folder


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (images/ is often a link, which must not be followed)


def _beside_images(folder: Path) -> Iterator[Path]:
    texts = {file.stem: file for file in files_in(folder, (".txt",))}
    return (texts[image.stem] for image in (files_in(folder, SUFFIXES) if texts else ()) if image.stem in texts)


@cache
def _numbers() -> Legend:
    return Legend({number: str(number) for number in range(UNNAMED)})


def _places(path: Path, split: str) -> dict[str, Path | None]:
    """Paths are given from `path:`, or from the file's own folder. Roboflow's begin with a "../" too many."""
    settings, locator = read_settings(path), Locator()
    listed: object = next((value for key, value in settings.items() if is_split(key, split) and value), [])
    roots = [path.parent / str(settings.get("path", "")).replace("\\", "/"), path.parent]
    return {  # of a folder's path, two parts stay: val/images must not become the images/ of another split
        entry: locator.find(entry.removeprefix("../"), roots, 1 if entry.endswith(".txt") else 2)
        or locator.find(entry, roots, 2)
        for entry in map(str, listed if isinstance(listed, list) else [listed])
    }


def _read(places: Sequence[Path], legend: Legend) -> Scenes:
    locator, labels_of = Locator(), cache(label_folder)
    images = dict.fromkeys(image for place in places for image in _images(place, locator))
    files = {image: locator.below(labels_of(image.parent), f"{image.stem}.txt") for image in images}
    folders = [folder for place in places if (folder := label_folder(place)).is_dir()]
    expected = set(files.values())
    strays = [
        file
        for file in find_images(folders, (".txt",))
        if file not in expected and not file.name.lower().startswith(("classes.", "readme"))
    ]
    if strays and not any(expected):
        raise FbnError(f"The image of {strays[0]} is missing, as are the others'. Export the labels with their images.")
    for file in strays:
        log.warning("Skipped %s: there is no image of that name.", file)
    scenes = [Scene(image, tuple(_labels(file, legend)) if file else ()) for image, file in files.items()]
    return Scenes(tuple(dict.fromkeys(legend.names[number] for number in sorted(legend.names))), scenes)


def _images(place: Path, locator: Locator) -> list[Path]:
    """Of a folder, or of a text file that lists them. CVAT's paths begin with a data/ that is not there."""
    if place.is_dir():
        return list(find_images([place]))
    lines = list(filter(None, map(str.strip, read_text(place).splitlines())))
    found = locator.find_all(lines, [place.parent])
    if lines and not any(found):
        raise FbnError(f"The images of {place} are missing: there is no {lines[0]}.")
    return [image or place.parent / line for image, line in zip(found, lines, strict=True)]


def _labels(file: Path, legend: Legend) -> Iterator[Label]:
    seen = set()
    for number, line in enumerate(read_text(file).splitlines(), 1):
        if not line.strip():
            continue
        try:
            name, box = _parse(line, legend)
        except ValueError as error:
            raise FbnError(f"{file}, line {number}: {line.strip()[:80]!r} {error}.") from error
        if not (inside := box.clipped()):
            log.warning("Skipped %s, line %d: the box has no area inside the image.", file, number)
        elif (label := Label(name, inside)) not in seen:
            seen.add(label)
            yield label


def _parse(line: str, legend: Legend) -> Label:
    """A class and a box, perhaps with keypoints, a confidence or a track; or a class and an outline."""
    try:
        kind, *values = map(float, line.split())
    except ValueError:
        values = []
    if legend.keypoints and len(values) > 5 and len(values) - legend.keypoints not in (4, 5):
        raise ValueError(f"has {len(values) - 4} values after its box; kpt_shape gives {legend.keypoints}")
    if legend.keypoints or _has_visibilities(values):
        values = values[:4]
    is_outline = len(values) >= 6 and not len(values) % 2
    if not (len(values) in (4, 5) or is_outline) or not all(map(math.isfinite, values)):
        raise ValueError("is no box; expected five numbers: CLASS CENTRE_X CENTRE_Y WIDTH HEIGHT")
    if kind not in (names := legend.names):
        raise ValueError(f"has the class {kind:g}; expected a whole number from {min(names)} to {max(names)}")
    if max(map(abs, values if is_outline else values[:4])) >= IN_PIXELS:
        raise ValueError("seems to be in pixels; expected shares of the image, from 0 to 1")
    if is_outline:
        return Label(names[int(kind)], Box.around(values))
    x, y, width, height = values[:4]
    if min(width, height) < 0:
        raise ValueError("has a negative width or height")
    return Label(names[int(kind)], Box(x - width / 2, y - height / 2, x + width / 2, y + height / 2))


def _has_visibilities(values: list[float]) -> bool:
    """Whether a box is followed by keypoints of three values, which Label Studio writes with no kpt_shape."""
    flags = set(values[6::3])
    could_be_outline = not len(values) % 2 and 1 in flags and 2 not in flags  # one that runs along the edges
    return len(values) >= 7 and len(values) % 3 == 1 and flags <= {0, 1, 2} and not could_be_outline
