"""Photos with labelled boxes, whichever format they came in."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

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


def labelled(names: Iterable[str], scenes: Iterable[Scene]) -> list[str]:
    """Those of `names` that have a box."""
    found = {label.name for scene in scenes for label in scene.labels}
    return [name for name in dict.fromkeys(names) if name in found]


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise FbnError(f"{path} is not UTF-8 text. Save it as that.") from error
