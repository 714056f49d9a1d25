"""Photos with labelled boxes, whichever format they came in."""

import codecs
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from fbn_runtime.data.boxes import Box
from fbn_runtime.errors import FbnError


class Label(NamedTuple):
    name: str
    box: Box


@dataclass(frozen=True)
class Scene:
    """`crowds` each cover many objects. They are no shots, and what is found in one is no mistake."""

    path: Path
    labels: tuple[Label, ...] = ()
    crowds: tuple[Label, ...] = ()

    @property
    def names(self) -> set[str]:
        return {label.name for label in (*self.labels, *self.crowds)}

    def only(self, names: Collection[str]) -> "Scene":
        labels, crowds = (tuple(each for each in part if each.name in names) for part in (self.labels, self.crowds))
        return Scene(self.path, labels, crowds)


class Scenes(NamedTuple):
    """`names` are the classes in the order that the data set lists them. Some may have no box."""

    names: tuple[str, ...]
    scenes: list[Scene]
    numbered: bool = False  # no file names the classes, so `names` are their numbers


def labelled(names: Iterable[str], scenes: Iterable[Scene]) -> list[str]:
    """Those of `names` that have a box."""
    found = {label.name for scene in scenes for label in scene.labels}
    return [name for name in dict.fromkeys(names) if name in found]


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise FbnError(f"{path} is not UTF-8 text. Save it as that.") from error


def read_xml(path: Path) -> ElementTree.Element:
    try:
        return ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise FbnError(f"{path} is not XML in UTF-8 ({error}).") from error


def start_of(path: Path, size: int = 4096) -> bytes:
    """Its first ASCII characters, to tell its format by; none if it is no file that can be read.

    Those of UTF-16 too, so that such a file is refused, and not passed over.
    """
    try:
        if not path.is_file():
            return b""
        with path.open("rb") as file:
            return file.read(size).translate(None, b"\0" + codecs.BOM_UTF8 + codecs.BOM_UTF16)
    except OSError:
        return b""
