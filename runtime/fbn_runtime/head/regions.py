"""What the head takes: the regions that a finder saw in one image, before any class is known."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from fbn_runtime.data.boxes import WHOLE, Box, box_iou
from fbn_runtime.head.whitening import unit

PROPOSALS = 150  # that a detector's first graph gives, for any image
MATCH_IOU = 0.5  # above which a box counts as finding an object, as in AP50
SHARPNESS = 20  # of the softmax that picks the main object


class Regions(NamedTuple):
    """`boxes` (K, 4) and their unit-length `vectors` (K, D). From a network that can tell, `objectness` (K,) is how
    likely each is to hold an object of any class.

    Boxes are shares of `area`, a box in the photo. It is None if nothing was located, and the photo is the one region.
    A `certain` region is an object whatever it scores; others are proposals, and may be background or repeats.
    `blank` lists the rows that show only one colour.
    """

    boxes: np.ndarray
    objectness: np.ndarray | None
    vectors: np.ndarray
    area: Box | None = WHOLE
    certain: bool = False
    blank: Sequence[int] = ()

    def main_box(self) -> Box:
        return Box(*self.boxes[self._prominence().argmax()].tolist()).clipped() or WHOLE

    def main_vector(self) -> np.ndarray:
        """(D,). A blend, so that rounding cannot make it jump from one of two close boxes to the other."""
        return self.vectors[0] if len(self.vectors) == 1 else unit(self._prominence() @ self.vectors)

    def _prominence(self) -> np.ndarray:
        """(K,), summing to 1: how far each passes for the main object, which is clear, large and near the middle."""
        corners, objectness = self.boxes.reshape(-1, 2, 2), 1 if self.objectness is None else self.objectness
        side, off_centre = np.ptp(corners, axis=1).prod(1) ** 0.5, np.linalg.norm(corners.mean(1) - 0.5, axis=1)
        logits = SHARPNESS * objectness * side**0.5 * (1 - off_centre / 2)
        weights = np.exp(logits - logits.max())
        return weights / weights.sum()


# A detector's network: from `uint8` (size, size, 3) to the regions at the given boxes, or else at its proposals.
Look: TypeAlias = Callable[[np.ndarray, np.ndarray | None], Regions]


def objectness_at(boxes: np.ndarray, proposals: np.ndarray, objectness: np.ndarray) -> np.ndarray:
    """(K,) for given `boxes`: that of the best proposal on each, or 0.

    Thresholds were fitted to proposals, whose objectness is well under 1. With 1, strangers would get labels.
    """
    return np.where(box_iou(boxes, proposals) > MATCH_IOU, objectness, 0).max(1)


def embed_main_objects(look: Look, pixels: np.ndarray) -> np.ndarray:
    """`uint8` (N, size, size, 3) to (N, D)."""
    return np.stack([look(image, None).main_vector() for image in pixels])
