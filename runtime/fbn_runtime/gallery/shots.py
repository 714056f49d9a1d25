"""From the copy of a shot that a gallery keeps to its embeddings, for either kind of model."""

import numpy as np
from PIL import Image

from fbn_runtime.backends import Backend
from fbn_runtime.data.boxes import WHOLE, Box
from fbn_runtime.data.views import embed_views
from fbn_runtime.detection.regions import DetectorBackend
from fbn_runtime.gallery.photos import box_of, object_in
from fbn_runtime.preprocessing import Preprocessing

OBJECT_SIDES = (1 / 4, 1 / 8)  # of a detector's input: the sizes at which it is shown a shot's object


def embed_shot(copy: Image.Image, preprocessing: Preprocessing, backend: Backend) -> np.ndarray:
    """(views, D). In a batch of its own, so that other shots cannot change its last bits."""
    if not isinstance(backend, DetectorBackend):
        return embed_views(backend.embed, preprocessing.pixels(object_in(copy))[None], preprocessing.views)[0]
    box = box_of(copy) or main_box(copy, preprocessing, backend)
    return backend.look(*sheet(copy, box, preprocessing.size)).vectors


def main_box(image: Image.Image, preprocessing: Preprocessing, backend: DetectorBackend) -> Box:
    regions = backend.look(preprocessing.pixels(image), None)
    return Box(*regions.boxes[regions.prominence().argmax()].tolist()).clipped() or WHOLE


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
