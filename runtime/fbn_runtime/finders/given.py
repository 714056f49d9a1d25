"""Boxes that the caller gives, as from a detector of their own. Any model can say what is in them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fbn_runtime.data.boxes import Box
from fbn_runtime.data.crops import read_for
from fbn_runtime.data.inputs import Query
from fbn_runtime.finders import Finder
from fbn_runtime.head.regions import Regions
from fbn_runtime.preprocessing import View


class BoxedViews(NamedTuple):
    """The `views` that show `boxes` (K, 4), which are shares of `area`."""

    views: list[View]
    boxes: np.ndarray
    area: Box


class GivenBoxes:
    def __init__(self, model: Finder) -> None:
        self._model = model

    def read(self, query: Query) -> BoxedViews:
        image, area = read_for(query.objects)
        boxes = [each.locate(int(area.right), int(area.bottom)) for each in query.objects]
        # Or a float's last bit would add a row of pixels to a crop. A box that is thinner still keeps its one.
        boxes = [box.rounded(6) if min(box.right - box.left, box.bottom - box.top) > 1e-5 else box for box in boxes]
        decoded = [box.scaled(image.width / area.right, image.height / area.bottom) for box in boxes]
        return BoxedViews(self._model.read_boxes(image, decoded), np.array([box.within(area) for box in boxes]), area)

    def find(self, images: Sequence[BoxedViews]) -> list[Regions]:
        return [
            self._model.embed_boxes(views, boxes)._replace(area=area, certain=True) for views, boxes, area in images
        ]
