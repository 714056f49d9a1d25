"""Tells whether a camera's picture has changed, from the decoder's own pixels."""

import numpy as np

from fbn_runtime.preprocessing import halve, load_opencv

# In levels of 255. Compressed sensor noise mostly stays under both; where it does not, every frame is embedded.
CELL_LEVELS = 8  # of any one cell: something small has moved
MEAN_LEVELS = 1.0  # of all cells on average: the light has changed


class ChangeDetector:
    """Compares the means of cells that are about two of the network's pixels high, for an input of `size`.

    The reference is the last frame that counted as changed, not the previous one, so slow drift adds up.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._reference: list[np.ndarray] = []

    def has_changed(self, planes: list[np.ndarray]) -> bool:
        cells = [self._cells(plane) for plane in planes]
        if changed := len(cells) != len(self._reference) or any(map(_differ, cells, self._reference)):
            self._reference = cells
        return changed

    def _cells(self, plane: np.ndarray) -> np.ndarray:
        while min(plane.shape[:2]) >= max(self._size, 2):
            plane = halve(plane)
        return plane


def _differ(cells: np.ndarray, reference: np.ndarray) -> bool:
    cv2 = load_opencv()
    return (
        cells.shape != reference.shape
        or cv2.norm(cells, reference, cv2.NORM_INF) > CELL_LEVELS
        or cv2.norm(cells, reference, cv2.NORM_L1) > MEAN_LEVELS * cells.size
    )
