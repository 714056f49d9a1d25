"""Finders say where to look in an image, and embed what is there. All give `Regions`, so what follows is shared."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from PIL import Image

from fbn_runtime.backends import Backend
from fbn_runtime.backends.detector import DetectorBackend
from fbn_runtime.data.boxes import Box
from fbn_runtime.data.images import ImageSource
from fbn_runtime.finders.detector import TrainedDetector
from fbn_runtime.finders.whole import WholePhoto
from fbn_runtime.head.regions import Regions
from fbn_runtime.preprocessing import Preprocessing, View


class Finder(Protocol):
    """A model's own way of looking. The `read` methods need no network, so threads run them ahead of it."""

    proposes: bool  # whether it finds boxes by itself
    takes_frames: bool  # whether a view may hold a raw RGB frame of any size, for the backend to resize

    def read(self, source: ImageSource, crop: Box | None) -> View: ...

    def find(self, views: Sequence[View]) -> list[Regions]: ...

    def read_boxes(self, image: Image.Image, boxes: Sequence[Box]) -> list[View]:
        """What the network must see to embed those boxes, which are in pixels."""
        ...

    def embed_boxes(self, views: Sequence[View], boxes: np.ndarray) -> Regions:
        """From what `read_boxes` gave, and the same boxes as shares (K, 4)."""
        ...

    def embed_shot(self, image: Image.Image, box: Box | None, pixels: np.ndarray) -> np.ndarray:
        """(views, D), in a batch of its own, so that other shots cannot change its last bits.

        `box` is in shares, and `pixels` are the whole image as the network takes it.
        """
        ...


def open_finder(preprocessing: Preprocessing, backend: Backend) -> Finder:
    if isinstance(backend, DetectorBackend):
        return TrainedDetector(preprocessing, backend.look)
    return WholePhoto(preprocessing, backend)
