"""An object that the user has boxed. Shots and queries are both located and cropped here."""

from dataclasses import dataclass

from PIL import Image

from fbn_runtime.data.boxes import Box
from fbn_runtime.data.images import ImageSource
from fbn_runtime.errors import FbnError, ImageError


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


def crop(image: Image.Image, box: Box) -> Image.Image:
    """Every pixel that the box touches."""
    return image.crop(box.whole_pixels())
