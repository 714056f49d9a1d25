"""The one box type, and the geometry of many boxes at once."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

SAME_CLASS_IOU, ANY_CLASS_IOU = 0.4, 0.75  # above which two boxes are one object
NESTED = 0.8  # or, in one class, the share of the smaller that lies in the larger
MAX_DETECTIONS = 100  # as many as COCO's rules score


class Box(NamedTuple):
    """Edges in the upright photo, in pixels or as shares of its sides. `right` and `bottom` are just outside."""

    left: float
    top: float
    right: float
    bottom: float

    @classmethod
    def parse(cls, text: str) -> "Box":
        """As a detector may give it: with fractions, or past the photo's edge. Raises ValueError."""
        with suppress(TypeError, ValueError):
            box = cls(*map(float, text.split(",")))
            if all(map(math.isfinite, box)) and box.left < box.right and box.top < box.bottom:
                return box
        raise ValueError(f"{text!r} is no box; expected LEFT,TOP,RIGHT,BOTTOM in pixels, as in 40,30,220.5,160")

    @classmethod
    def around(cls, outline: Sequence[float]) -> "Box":
        """Of points given as x, y, x, y and so on."""
        return cls(min(outline[::2]), min(outline[1::2]), max(outline[::2]), max(outline[1::2]))

    def rotated(self, degrees: float) -> "Box":
        """Of a box in pixels, the upright one that holds it once it is turned about its centre."""
        if not degrees:
            return self
        cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
        width, height = self.right - self.left, self.bottom - self.top
        wider, taller = (width * cos + height * sin - width) / 2, (width * sin + height * cos - height) / 2
        return Box(self.left - wider, self.top - taller, self.right + wider, self.bottom + taller)

    def clipped(self) -> "Box | None":
        """Of a box in shares, the part that is inside the photo, if there is one."""
        box = Box(*(min(max(edge, 0.0), 1.0) for edge in self))
        return box if box.left < box.right and box.top < box.bottom else None

    def whole_pixels(self) -> tuple[int, int, int, int]:
        """Of a box in pixels, the edges of all that it touches."""
        return math.floor(self.left), math.floor(self.top), math.ceil(self.right), math.ceil(self.bottom)

    def rounded(self, digits: int) -> "Box":
        return Box(*(round(edge, digits) for edge in self))

    def scaled(self, width: float, height: float) -> "Box":
        return Box(self.left * width, self.top * height, self.right * width, self.bottom * height)

    def placed(self, area: Sequence[float]) -> "Box":
        """From shares of `area`, which is a box in pixels, to pixels."""
        left, top, right, bottom = area
        box = self.scaled(right - left, bottom - top)
        return Box(box.left + left, box.top + top, box.right + left, box.bottom + top)

    def within(self, area: Sequence[float]) -> "Box":
        """The inverse of `placed`."""
        left, top, right, bottom = area
        box = Box(self.left - left, self.top - top, self.right - left, self.bottom - top)
        return box.scaled(1 / (right - left), 1 / (bottom - top))


WHOLE = Box(0, 0, 1, 1)


def box_iou(first: np.ndarray, second: np.ndarray, of_smaller: bool = False) -> np.ndarray:
    """(N, M): the intersection of boxes (N, 4) and (M, 4), over their union or over the smaller one."""
    low, high = np.maximum(first[:, None, :2], second[:, :2]), np.minimum(first[:, None, 2:], second[:, 2:])
    shared = np.maximum(high - low, 0).prod(2)
    one, other = ((boxes[..., 2:] - boxes[..., :2]).prod(-1) for boxes in (first[:, None], second))
    return shared / np.maximum(np.minimum(one, other) if of_smaller else one + other - shared, 1e-12)


def nms(boxes: np.ndarray, scores: np.ndarray, classes: np.ndarray, wanted: np.ndarray) -> list[int]:
    """Non-maximum suppression: the `wanted` rows of `boxes` (N, 4), best first, but none that repeats a better one."""
    rows = np.flatnonzero(wanted & (boxes[:, 2:] > boxes[:, :2]).all(1))
    rows = rows[np.argsort(-scores[rows], kind="stable")]
    ranked, same = boxes[rows], classes[rows, None] == classes[rows]
    repeats = box_iou(ranked, ranked) > np.where(same, SAME_CLASS_IOU, ANY_CLASS_IOU)
    repeats |= same & (box_iou(ranked, ranked, of_smaller=True) > NESTED)
    kept, suppressed = [], np.zeros(len(rows), bool)
    for place, row in enumerate(rows.tolist()):
        if not suppressed[place]:
            kept.append(row)
            suppressed |= repeats[place]
    return kept[:MAX_DETECTIONS]
