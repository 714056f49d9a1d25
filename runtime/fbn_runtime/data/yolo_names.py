"""What a YOLO set's class numbers mean, and how many keypoints follow a box."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from fbn_runtime.data.exports import Locator, is_split
from fbn_runtime.data.folders import files_in
from fbn_runtime.data.names import class_name
from fbn_runtime.data.scenes import read_text, start_of
from fbn_runtime.errors import FbnError

YAML_SUFFIXES = (".yaml", ".yml")
YAML_FILES = ("data.yaml", "dataset.yaml", "data.yml")


class Legend(NamedTuple):
    """`names` by class number. `keypoints` is how many values follow each box, in a set of poses."""

    names: dict[int, str]
    keypoints: int | None = None


def yaml_files(folder: Path) -> list[Path]:
    """data.yaml, or else each one of another name that lists classes."""
    files = list(files_in(folder, YAML_SUFFIXES))
    usual = [file for name in YAML_FILES for file in files if file.name.lower() == name]
    return usual[:1] or [file for file in files if b"\nnames:" in b"\n" + start_of(file)]


def legend_for(folder: Path) -> Legend | None:
    """From the nearest files in the set. The search leaves a folder only if its name shows it to be part of one."""
    places = [folder.absolute()]
    while len(places) < 4 and _is_part(places[-1]):
        places.append(places[-1].parent)
    if files := next(filter(None, map(yaml_files, places)), None) or next(filter(None, map(_lists, places)), None):
        legends = [read_legend(file) for file in files]
        if other := next((file for file, each in zip(files, legends, strict=True) if each != legends[0]), None):
            raise FbnError(f"{files[0]} and {other} name the classes differently. Remove the one that is wrong.")
        return legends[0]
    return None


def read_legend(path: Path) -> Legend:
    settings = read_settings(path) if path.suffix.lower() in YAML_SUFFIXES else {"names": _listed(path)}
    names, shape = settings.get("names"), settings.get("kpt_shape")
    if isinstance(names, str) and (file := Locator().find(names, [path.parent])) and file.suffix in (".txt", ".names"):
        names = _listed(file)
    numbered = dict(enumerate(names)) if isinstance(names, list) else names
    if not isinstance(numbered, dict) or not numbered or not all(str(key).isdecimal() for key in numbered):
        raise FbnError(f"{path} names no classes; expected a list of them, in the order of their numbers.")
    if shape and not (isinstance(shape, list) and len(shape) == 2 and all(str(each).isdecimal() for each in shape)):
        raise FbnError(f"{path} has the kpt_shape {shape!r}; expected two numbers, as in [17, 3].")
    try:
        spelt = {int(number): class_name(str(name)) for number, name in numbered.items()}
    except FbnError as error:
        raise FbnError(f"{path}: {error}") from error
    return Legend(spelt, int(shape[0]) * int(shape[1]) if shape else None)


def read_settings(path: Path) -> dict[str, Any]:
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


def _is_part(folder: Path) -> bool:
    return folder.name.lower() in ("images", "labels") or folder.match("obj_*_data") or is_split(folder.name)


def _lists(place: Path) -> list[Path]:
    """Those of labelImg, Label Studio, Darknet, CVAT and Roboflow, in a folder or with its labels or images."""
    folders = Locator().folders(place, (".", "labels", "images"))
    return [file for folder in folders for file in files_in(folder, ("classes.txt", ".names", ".labels"), exact=True)]


def _listed(path: Path) -> list[str] | dict[int, str]:
    lines = read_text(path).rstrip().splitlines()
    with suppress(OSError, FbnError, KeyError, TypeError, ValueError):  # Label Studio's numbers may have gaps
        numbered = {
            each["id"]: each["name"] for each in json.loads(read_text(path.with_name("notes.json")))["categories"]
        }
        if list(numbered.values()) == lines:
            return numbered
    return lines
