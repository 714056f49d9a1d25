"""What a detector sees in one image, before any class is known, and a backend made of that."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from fbn_runtime.head.whitening import unit

PROPOSALS = 150  # that the first graph gives, for any image
SHARPNESS = 20  # of the softmax that picks the main object


class Regions(NamedTuple):
    """`boxes` (K, 4), how likely each is to hold an object of any class (K,), and unit-length `vectors` (K, D)."""

    boxes: np.ndarray
    objectness: np.ndarray
    vectors: np.ndarray

    def prominence(self) -> np.ndarray:
        """(K,), summing to 1: how far each passes for the main object, which is clear, large and near the middle."""
        corners = self.boxes.reshape(-1, 2, 2)
        side, off_centre = np.ptp(corners, axis=1).prod(1) ** 0.5, np.linalg.norm(corners.mean(1) - 0.5, axis=1)
        merit = SHARPNESS * self.objectness * side**0.5 * (1 - off_centre / 2)
        weights = np.exp(merit - merit.max())
        return weights / weights.sum()

    def main_vector(self) -> np.ndarray:
        """(D,). A blend, so that rounding cannot make it jump from one of two close boxes to the other."""
        return unit(self.prominence() @ self.vectors)


# From `uint8` (size, size, 3) to the regions at the given boxes, or else at the proposals. Boxes are shares of a side.
Look: TypeAlias = Callable[[np.ndarray, np.ndarray | None], Regions]


class DetectorBackend:
    """A `Backend` whose embedding of an image is that of its main object, and that can also `look` at all of them."""

    batch = 1
    precision = "fp32"

    def __init__(self, name: str, look: Look) -> None:
        self.name, self.look = name, look

    def embed(self, pixels: np.ndarray) -> np.ndarray:
        return np.stack([self.look(image, None).main_vector() for image in pixels])
