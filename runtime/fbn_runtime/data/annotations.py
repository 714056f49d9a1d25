"""From boxes in pixels, as COCO, Pascal VOC and CVAT give them, to shares of the upright photo."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from fbn_runtime.data.boxes import Box
from fbn_runtime.data.images import read_header
from fbn_runtime.data.scenes import Label, Scene
from fbn_runtime.errors import FbnError, ImageError

OVERHANG = 1.02  # a box may pass its photo's edge by so much, and still have been drawn in it

log = logging.getLogger("fbn")


class Annotation(NamedTuple):
    """`where` is its file and its place there. `frame` is the width and height that it is scaled to, if its own."""

    where: str
    name: str
    box: Box
    is_crowd: bool = False
    frame: tuple[float, float] | None = None


@dataclass
class Entry:
    """A photo, with the width and height that its label file gives it, if any."""

    path: Path
    sides: tuple[float, float] | None
    annotations: list[Annotation] = field(default_factory=list)

    def fits(self, width: float, height: float) -> bool:
        boxes = (each.box for each in self.annotations)
        return all(box.right <= OVERHANG * width and box.bottom <= OVERHANG * height for box in boxes)


@contextmanager
def blaming(where: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise FbnError(f"{where}: it has no {error}.") from error
    except (FbnError, TypeError, ValueError) as error:
        raise FbnError(f"{where}: {str(error).removesuffix('.')}.") from error


def numbers(values: Iterable[Any]) -> list[float]:
    found = [float(value) for value in values]
    if not all(map(math.isfinite, found)):
        raise ValueError(f"it has {found}; expected numbers of pixels")
    return found


def sides(width: Any, height: Any) -> tuple[float, float] | None:
    """Tools write nothing, or 0, for a photo that they could not open."""
    found = numbers([width or 0, height or 0])
    return (found[0], found[1]) if min(found) > 0 else None


def to_scenes(entries: Sequence[Entry], is_upright: bool = False) -> list[Scene]:
    """`is_upright` says that the tool is known to give boxes in the upright photo, whatever sides it gives.

    Tools that give a photo's sides from before its EXIF turn differ in that, so otherwise the boxes must show it.
    """
    headers = [_header(entry) for entry in entries]
    crossed = [
        (entry, size)
        for entry, (size, _) in zip(entries, headers, strict=True)
        if entry.sides == size[::-1] and size[0] != size[1]
    ]
    fit_upright, fit_stored = (all(entry.fits(*size[::step]) for entry, size in crossed) for step in (1, -1))
    scenes = []
    for entry, (size, orientation) in zip(entries, headers, strict=True):
        frame, turn = entry.sides or size, 1
        if frame == size[::-1] and frame != size:
            if is_upright or (fit_upright and not fit_stored):
                frame = size
            elif fit_stored and not fit_upright and orientation >= 5:
                turn = orientation
            else:
                raise FbnError(
                    f"{entry.annotations[0].where}: {entry.path} is {size[0]}×{size[1]} when upright, and is listed as "
                    f"{size[1]}×{size[0]}. If its boxes were drawn upright, swap the listed width and height. If not, "
                    "save the photo as they were drawn, with no EXIF orientation."
                )
        scenes.append(_scene(entry, frame, turn))
    return scenes


def _header(entry: Entry) -> tuple[tuple[int, int], int]:
    """Its upright size and its orientation. A photo that cannot be read is reported by whatever decodes it."""
    if entry.annotations:
        try:
            return read_header(entry.path)
        except ImageError:
            pass
    side = math.ceil(max([1, *(edge for each in entry.annotations for edge in each.box)]))
    return (side, side), 1


def _scene(entry: Entry, frame: tuple[float, float], orientation: int) -> Scene:
    found: dict[bool, dict[Label, None]] = {False: {}, True: {}}
    for where, name, box, is_crowd, own_frame in entry.annotations:
        if inside := box.within((0, 0, *(own_frame or frame))).clipped():
            found[is_crowd][Label(name, _upright(inside, orientation))] = None
        else:
            log.warning("Skipped %s: the box has no area inside the image.", where)
    return Scene(entry.path, tuple(found[False]), tuple(found[True]))


def _upright(box: Box, orientation: int) -> Box:
    """From shares of a photo as it is stored, for EXIF's orientations 1 and 5 to 8."""
    if orientation == 1:
        return box
    top, left, bottom, right = box
    if orientation in (6, 7):
        left, right = 1 - right, 1 - left
    if orientation in (7, 8):
        top, bottom = 1 - bottom, 1 - top
    return Box(left, top, right, bottom)
