"""The copy of a shot that the gallery keeps. Every model embeds this copy, never the original."""

import hashlib
import io
import math
from typing import NamedTuple

from PIL import Image, PngImagePlugin

from fbn_runtime.data.boxes import Box
from fbn_runtime.data.crops import Boxed, crop, read_for
from fbn_runtime.data.images import ImageSource, read_image, size_of
from fbn_runtime.errors import ImageError

LONG_SIDE = 448
SHORT_SIDE = 256  # a panorama is squeezed to keep this much, as networks stretch it to a square anyway
BOX = "fbn box"  # the PNG text chunk that says where the object is
MARGIN = 1.0  # around a box, as a share of its longer side: a detector looks at an object's surroundings too


class Photo(NamedTuple):
    """`id` is a hash of the pixels and any box, so a renamed or losslessly converted file is the same photo."""

    id: str
    png: bytes

    def is_whole(self) -> bool:
        try:
            if max(size_of(self.png)) > LONG_SIDE:
                return False
            box_of(copy := read_image(self.png))
            return _identify(copy) == self.id
        except ImageError:
            return False


def shrink(source: ImageSource, area: Box | None = None) -> Image.Image:
    return _reduced(read_image(source, SHORT_SIDE, area))


def cut_out(shot: Boxed) -> Image.Image:
    """`shrink` for the object and its surroundings. The copy records where the object is."""
    image, area = read_for([shot])
    inside = shot.locate(int(area.right), int(area.bottom))
    left, top, right, bottom = inside = inside.scaled(image.width / area.right, image.height / area.bottom)
    margin = MARGIN * max(right - left, bottom - top)
    window = Box(
        *(max(math.floor(edge - margin), 0) for edge in (left, top)),
        *(min(math.ceil(edge + margin), side) for edge, side in zip((right, bottom), image.size, strict=True)),
    )
    copy = _reduced(crop(image, window))
    copy.info[BOX] = ",".join(f"{edge:.4f}" for edge in inside.within(window))
    return copy


def box_of(copy: Image.Image) -> Box | None:
    """Where the object is, if the shot was given a box."""
    if BOX not in copy.info:
        return None
    try:
        box = Box(*map(float, copy.info[BOX].split(","))).clipped()
    except (TypeError, ValueError):
        box = None
    if not box:
        raise ImageError("has a box that is malformed")
    return box


def object_in(copy: Image.Image) -> Image.Image:
    """What is inside its box, or all of it."""
    return crop(copy, box.scaled(*copy.size)) if (box := box_of(copy)) else copy


def _reduced(image: Image.Image) -> Image.Image:
    scale = min(LONG_SIDE / max(image.size), 1)
    width, height = (max(round(side * scale), min(side, SHORT_SIDE)) for side in image.size)
    copy = image.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=2.0)
    copy.info = {}  # no place or time is kept, and no orientation to apply twice
    return copy


def encode(copy: Image.Image, notes: PngImagePlugin.PngInfo | None = None) -> Photo:
    notes = notes or PngImagePlugin.PngInfo()
    if BOX in copy.info:
        notes.add_text(BOX, copy.info[BOX])
    copy.save(buffer := io.BytesIO(), "PNG", compress_level=1, pnginfo=notes)
    return Photo(_identify(copy), buffer.getvalue())


def _identify(copy: Image.Image) -> str:
    return hashlib.sha256(f"{copy.size}{copy.info.get(BOX, '')}".encode() + copy.tobytes()).hexdigest()[:24]
