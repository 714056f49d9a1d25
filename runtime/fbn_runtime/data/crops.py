"""An object that the user has boxed. Shots and queries are both located and cropped here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from fbn_runtime.data.boxes import Box
from fbn_runtime.data.images import ImageSource, path_of, read_area, read_header
from fbn_runtime.errors import FbnError, ImageError

FULL_PIXELS = 25_000_000  # a photo up to this size is decoded whole
MOST_PIXELS = 65_000_000  # at 4 bytes each; a larger JPEG is decoded at half its size, however small the box
BOX_SIDE = 512  # more than a stored copy or a network's input shows of a box


@dataclass(frozen=True)
class Boxed:
    """One object in an image. `box` is its left, top, right and bottom in pixels, or in `shares` of the sides."""

    image: ImageSource
    box: tuple[float, float, float, float]
    shares: bool = False

    def __post_init__(self) -> None:
        try:
            object.__setattr__(self, "box", Box(*map(float, self.box)))
        except (TypeError, ValueError) as error:
            raise FbnError(f"{self.box!r} is no box; expected its left, top, right and bottom.") from error

    def locate(self, width: int, height: int) -> Box:
        """The part of the box that is inside an image of that size, in pixels."""
        box = Box(*self.box) if self.shares else Box(*self.box).scaled(1 / width, 1 / height)
        if not (inside := box.clipped()):
            edges = ",".join(f"{edge:g}" for edge in self.box)
            raise ImageError(f"is {width}×{height} pixels, and the box {edges} has no area inside it")
        return inside.scaled(width, height)


def read_for(objects: Sequence[Boxed]) -> tuple[Image.Image, Box]:
    """`read_area` of the image that they share. A huge JPEG comes only as large as its smallest box needs."""
    source = Path(path) if (path := path_of(objects[0].image)) else objects[0].image
    if isinstance(source, bytes) or (isinstance(source, Path) and source.is_file()):  # a pipe can be read only once
        (width, height), _ = read_header(source)
        if width * height > FULL_PIXELS:
            boxes = [each.locate(width, height) for each in objects]
            side = min(min(box.right - box.left, box.bottom - box.top) for box in boxes)
            factor = max(math.floor(side / BOX_SIDE), 2 if width * height > MOST_PIXELS else 1)
            return read_area(source, min(width, height) // factor)
    return read_area(source)


def crop(image: Image.Image, box: Box) -> Image.Image:
    """Every pixel that the box touches."""
    return image.crop(box.whole_pixels())
