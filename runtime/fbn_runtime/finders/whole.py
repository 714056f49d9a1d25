"""The whole photo as one region, for a network that embeds photos."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from fbn_runtime.backends import Backend
from fbn_runtime.data import crops
from fbn_runtime.data.boxes import WHOLE, Box
from fbn_runtime.data.images import ImageSource, is_rgb
from fbn_runtime.data.views import embed_views
from fbn_runtime.head.regions import Regions
from fbn_runtime.preprocessing import Preprocessing, View, is_blank

_BOXES = np.array([WHOLE], np.float32)


class WholePhoto:
    proposes = False

    def __init__(self, preprocessing: Preprocessing, backend: Backend) -> None:
        self._preprocessing, self._backend = preprocessing, backend
        self._embed_frame = getattr(backend, "embed_frame", None)
        self.takes_frames = self._embed_frame is not None

    def read(self, source: ImageSource, crop: Box | None) -> View:
        if self.takes_frames and not crop and is_rgb(source) and self._preprocessing.is_large(*source.shape[:2]):
            return View(source, Box(0, 0, source.shape[1], source.shape[0]))
        return self._preprocessing.view(source, crop)

    def find(self, views: Sequence[View]) -> list[Regions]:
        vectors = self._embed(views)
        return [
            Regions(_BOXES, None, vectors[row : row + 1], None, True, (0,) if is_blank(view.pixels) else ())
            for row, view in enumerate(views)
        ]

    def read_boxes(self, image: Image.Image, boxes: Sequence[Box]) -> list[View]:
        return [View(self._cropped(image, box), box) for box in boxes]

    def embed_boxes(self, views: Sequence[View], boxes: np.ndarray) -> Regions:
        blank = [row for row, view in enumerate(views) if is_blank(view.pixels)]
        return Regions(boxes, None, self._embed(views), blank=blank)

    def embed_shot(self, image: Image.Image, box: Box | None, pixels: np.ndarray) -> np.ndarray:
        pixels = self._cropped(image, box.scaled(*image.size)) if box else pixels
        return embed_views(self._backend.embed, pixels[None], self._preprocessing.views)[0]

    def _cropped(self, image: Image.Image, box: Box) -> np.ndarray:
        return self._preprocessing.pixels(crops.crop(image, box))

    def _embed(self, views: Sequence[View]) -> np.ndarray:
        images, size = [view.pixels for view in views], self._preprocessing.size
        if self._embed_frame and any(image.shape[:2] != (size, size) for image in images):
            return np.concatenate([self._embed_frame(image) for image in images])
        return self._backend.embed(images[0][None] if len(images) == 1 else np.stack(images))
