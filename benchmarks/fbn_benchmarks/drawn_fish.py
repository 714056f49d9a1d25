"""Cartoon fish in random poses, for the demo and for tests that need pictures worth learning."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image, ImageDraw

Colour = tuple[int, int, int]

ORANGE, YELLOW, BLUE, RED = (240, 130, 30), (235, 215, 60), (50, 80, 210), (200, 45, 50)
WHITE, BLACK = (240, 240, 235), (25, 25, 30)
CANVAS = 192  # fish are drawn at this size and shrunk, which smooths their edges


@dataclass(frozen=True)
class Kind:
    """What all fish of one kind share. `depth` is the body's height over its length."""

    body: Colour
    marks: Colour
    pattern: Literal["bars", "stripes", "spots"]
    depth: float


# Every colour and pattern occurs more than once, so no single cue tells the kinds apart.
KINDS = {
    "barred_orange": Kind(ORANGE, WHITE, "bars", 0.55),
    "barred_yellow": Kind(YELLOW, BLACK, "bars", 0.8),
    "spotted_blue": Kind(BLUE, WHITE, "spots", 0.6),
    "spotted_red": Kind(RED, BLACK, "spots", 0.45),
    "spotted_yellow": Kind(YELLOW, BLACK, "spots", 0.7),
    "striped_blue": Kind(BLUE, YELLOW, "stripes", 0.7),
    "striped_orange": Kind(ORANGE, BLACK, "stripes", 0.45),
    "striped_red": Kind(RED, WHITE, "stripes", 0.55),
    "new_fish": Kind(BLUE, ORANGE, "bars", 0.5),
}


def draw_fish(name: str, rng: np.random.Generator, size: int = 96) -> Image.Image:
    """A `size` × `size` RGB picture of one fish of the kind `name`, at any heading, in murky water."""
    fish = _side_view(KINDS[name], rng)
    if rng.random() < 0.5:
        fish = fish.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    side = round(CANVAS * rng.uniform(0.7, 1.05))
    fish = fish.resize((side, side)).rotate(rng.uniform(0, 360), Image.Resampling.BILINEAR)
    left, top = ((CANVAS - side) // 2 + rng.integers(-16, 17, 2)).tolist()

    scene = _water(rng)
    scene.paste(fish, (left, top), fish)
    pixels = np.asarray(scene.resize((size, size))) * rng.uniform(0.7, 1.1)
    pixels += rng.normal(0, 5, pixels.shape)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def draw_folders(root: Path, names: Iterable[str], count: int, seed: int = 0, size: int = 96) -> Path:
    """Write `count` JPEGs of each kind into `root`/NAME/, and return `root`."""
    rng = np.random.default_rng(seed)
    for name in names:
        (root / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            draw_fish(name, rng, size).save(root / name / f"{index:04}.jpg", quality=92)
    return root


def _water(rng: np.random.Generator) -> Image.Image:
    blotches = rng.uniform((20, 90, 100), (70, 160, 170)) + rng.normal(0, 16, (6, 6, 3))
    return Image.fromarray(blotches.clip(0, 255).astype(np.uint8)).resize((CANVAS, CANVAS))


def _side_view(kind: Kind, rng: np.random.Generator) -> Image.Image:
    """An RGBA fish that faces right."""
    middle, length = CANVAS / 2, 58
    depth = length * kind.depth * rng.uniform(0.9, 1.1)
    skin = Image.new("RGBA", (CANVAS, CANVAS), kind.body)
    pen = ImageDraw.Draw(skin)
    spacing = rng.uniform(0.9, 1.1) * (30 if kind.pattern == "bars" else 22)
    places = np.arange(-rng.uniform(0, spacing), CANVAS, spacing).tolist()
    for place in places:
        if kind.pattern == "bars":
            pen.rectangle((place, 0, place + 11, CANVAS), kind.marks)
        elif kind.pattern == "stripes":
            pen.rectangle((0, place, CANVAS, place + 7), kind.marks)
        else:
            for row in places:
                pen.circle((place + rng.uniform(-3, 3), row + rng.uniform(-3, 3)), 6, kind.marks)
    pen.circle((middle + 48, middle - 5), 6, BLACK, WHITE, 2)

    outline = Image.new("L", (CANVAS, CANVAS))
    pen = ImageDraw.Draw(outline)
    pen.ellipse((middle + 12 - length, middle - depth, middle + 12 + length, middle + depth), 255)
    tail = [(-36, 0), (-76, -28), (-66, 0), (-76, 28)]
    fin = [(32, 8 - depth), (-8, -14 - depth), (-14, 8 - depth)]
    for corners in (tail, fin):
        pen.polygon([(middle + x, middle + y) for x, y in corners], 255)
    skin.putalpha(outline)
    return skin
