"""A photo with its objects drawn on it."""

import colorsys
import itertools
import zlib
from collections.abc import Iterable
from pathlib import Path

from PIL import Image, ImageDraw

from fbn_runtime.data.boxes import Box
from fbn_runtime.data.images import ImageSource, read_image
from fbn_runtime.data.names import shown
from fbn_runtime.evaluation.fonts import font_for
from fbn_runtime.head.detections import Detection


def draw(source: ImageSource, objects: Iterable[Detection]) -> Image.Image:
    """An upright copy. A class has the same colour in every photo."""
    image = read_image(source).copy()
    pen, line = ImageDraw.Draw(image), max(round(max(image.size) / 400), 1)
    for found in reversed(list(objects)):  # the first on top
        box, label = found.box or Box(0, 0, *image.size), found.label or "unknown"
        font, name = font_for(shown(label))
        font = font.font_variant(size=6 + 5 * line)
        colour, text = _colour(label), f"{name} {found.confidence:.0%}" if found.label else name
        _, _, width, height = font.getbbox(text)
        left, top = min(box.left, image.width - width - 2 * line), max(box.top - height - line, 0)
        pen.rectangle(box, outline=colour, width=line)
        pen.rectangle((left, top, left + width + 2 * line, top + height + line), fill=colour)
        pen.text((left + line, top), text, "black", font)
    return image


def save_drawing(photo: Path, objects: Iterable[Detection], folder: Path) -> None:
    """As a JPEG of the photo's name. No file is replaced: a name that is taken gets a number."""
    folder.mkdir(parents=True, exist_ok=True)
    names = (folder / f"{photo.stem}{f'-{number}' if number > 1 else ''}.jpg" for number in itertools.count(1))
    draw(photo, objects).save(next(name for name in names if not name.exists()), quality=90)


def _colour(label: str) -> tuple[int, ...]:
    shares = colorsys.hsv_to_rgb(zlib.crc32(label.encode()) / 2**32, 0.6, 1)
    return tuple(round(255 * share) for share in shares)
