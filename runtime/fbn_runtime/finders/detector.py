"""A trained detector's proposals."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from fbn_runtime.data.boxes import Box
from fbn_runtime.data.images import ImageSource
from fbn_runtime.head.regions import Look, Regions
from fbn_runtime.preprocessing import Preprocessing, View, is_blank

OBJECT_SIDES = (1 / 4, 1 / 8)  # of a detector's input: the sizes at which it is shown a shot's object


class TrainedDetector:
    proposes, takes_frames = True, False

    def __init__(self, preprocessing: Preprocessing, look: Look) -> None:
        self._preprocessing, self._look = preprocessing, look

    def read(self, source: ImageSource, crop: Box | None) -> View:
        return self._preprocessing.view(source, crop)

    def find(self, views: Sequence[View]) -> list[Regions]:
        return [self._regions(view, None) for view in views]

    def read_boxes(self, image: Image.Image, boxes: Sequence[Box]) -> list[View]:
        return [self.read(image, None)]  # every box is pooled from one map

    def embed_boxes(self, views: Sequence[View], boxes: np.ndarray) -> Regions:
        return self._regions(views[0], boxes.astype(np.float32))

    def embed_shot(self, image: Image.Image, box: Box | None, pixels: np.ndarray) -> np.ndarray:
        box = box or self._look(pixels, None).main_box()
        return self._look(*sheet(image, box, self._preprocessing.size)).vectors

    def _regions(self, view: View, boxes: np.ndarray | None) -> Regions:
        regions = self._look(view.pixels, boxes)
        return regions._replace(area=view.area, blank=range(len(regions.boxes)) if is_blank(view.pixels) else ())


def sheet(copy: Image.Image, box: Box, size: int) -> tuple[np.ndarray, np.ndarray]:
    """One image that shows the object at each of `OBJECT_SIDES`, as it is and mirrored, and its boxes there.

    So a close-up teaches what the object looks like from afar, for the price of one pass.
    """
    corners = np.reshape(box.scaled(*copy.size), (2, 2))
    half, extent = size // 4, np.ptp(corners, axis=0)
    rows, boxes = [], []
    for row, side in enumerate(OBJECT_SIDES):
        zoom = side * size / max(extent.max(), 1)
        low = np.maximum(corners.mean(0) - half / zoom, 0)
        high = np.minimum(corners.mean(0) + half / zoom, copy.size)
        before = np.rint(half - (corners.mean(0) - low) * zoom).astype(int).clip(0, 2 * half - 1)
        shown = np.rint((high - low) * zoom).astype(int).clip(1, 2 * half - before)
        pixels = np.asarray(copy.resize(tuple(shown.tolist()), Image.Resampling.BICUBIC, (*low, *high)))
        margins = np.column_stack([before, 2 * half - before - shown])[::-1]
        cell = np.pad(pixels, (*margins, (0, 0)), "edge")
        rows.append(np.hstack([cell, cell[:, ::-1]]))
        centres = (np.array([[0, row], [1, row]]) + 0.5) / 2
        boxes.append(np.hstack([centres - extent * zoom / size / 2, centres + extent * zoom / size / 2]))
    return np.vstack(rows), np.vstack(boxes).astype(np.float32)
