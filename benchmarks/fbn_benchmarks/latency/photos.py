"""The JPEGs that are timed."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fbn_benchmarks.drawn_fish import KINDS, draw_fish
from fbn_runtime.data.folders import find_images
from fbn_runtime.data.images import read_image
from fbn_runtime.errors import FbnError
from fbn_runtime.preprocessing import read_ahead

SIZES = {"VGA": (640, 480), "1080p": (1920, 1080), "12-megapixel": (4000, 3000)}
COUNT = 4
QUALITY = 90


def originals(folder: Path | None) -> list[Image.Image]:
    """A few unlike pictures: the largest readable ones in `folder`, or else drawn ones."""
    if folder is None:
        return list(itertools.islice(_drawn_scenes(), COUNT))
    paths = sorted(find_images([folder]), key=lambda path: path.exists() and path.stat().st_size, reverse=True)
    readable = (image for _, image in read_ahead(read_image, paths) if isinstance(image, Image.Image))
    if not (images := list(itertools.islice(readable, COUNT))):
        raise FbnError(f"{folder} holds no readable photo. Give --photos a folder of them, or leave it out.")
    return images


def five_shots(image: Image.Image) -> list[Image.Image]:
    """One picture, framed in five ways."""
    return [ImageOps.crop(image, min(image.size) * step // 40) for step in range(5)]


def save_jpegs(images: list[Image.Image], size: tuple[int, int], folder: Path) -> list[Path]:
    folder.mkdir()
    paths = [folder / f"photo_{index}.jpg" for index in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        image.resize(size, Image.Resampling.BICUBIC).save(path, quality=QUALITY)
    return paths


def _drawn_scenes() -> Iterator[Image.Image]:
    """Grainy shoals. Smooth pictures would make small files, which decode faster than any photo."""
    rng = np.random.default_rng(0)
    for rows, kind in enumerate(KINDS, 2):
        side = 1500 // rows
        tiles = [[np.asarray(draw_fish(kind, rng, side)) for _ in range(rows + 1)] for _ in range(rows)]
        yield Image.fromarray(np.vstack([np.hstack(row) for row in tiles]))
