"""Photos with labelled boxes, whichever format they came in."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fbn_runtime.errors import FbnError


class Box(NamedTuple):
    """Edges, as shares of the upright photo's width and height unless something else is said."""

    left: float
    top: float
    right: float
    bottom: float

    def clipped(self) -> "Box | None":
        """The part that is inside the photo, if there is one."""
        box = Box(*(min(max(edge, 0.0), 1.0) for edge in self))
        return box if box.left < box.right and box.top < box.bottom else None

    def scaled(self, width: float, height: float) -> "Box":
        return Box(self.left * width, self.top * height, self.right * width, self.bottom * height)

    def placed(self, area: Sequence[int]) -> "Box":
        """From shares of `area`, which is a box in pixels, to pixels."""
        left, top, right, bottom = area
        box = self.scaled(right - left, bottom - top)
        return Box(box.left + left, box.top + top, box.right + left, box.bottom + top)

    def within(self, area: Sequence[int]) -> "Box":
        """The inverse of `placed`."""
        left, top, right, bottom = area
        box = Box(self.left - left, self.top - top, self.right - left, self.bottom - top)
        return box.scaled(1 / (right - left), 1 / (bottom - top))


WHOLE = Box(0, 0, 1, 1)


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
