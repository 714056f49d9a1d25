"""Random crops on scenes, most of them around an object. They show more objects a second than whole photos."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fbn_runtime.data.images import read_image
from fbn_runtime.data.scenes import Scene
from fbn_runtime.errors import FbnError, ImageError
from fbn_runtime.preprocessing import read_ahead

SIDE = 5 / 8  # of the network's input
A_SCENE = 2.5  # crops in an epoch, which have about its area
ON_OBJECTS, CLOSE_UPS = 0.8, 0.08  # shares of the crops
ZOOM, ASPECT = 1.6, 1.35  # the most, either way
LEAST_VISIBLE = 0.35  # of a box's area
BALANCE = 0.3  # a class is drawn in proportion to its boxes, to this power


class Crop(NamedTuple):
    """`pixels` is uint8 (side, side, 3). `boxes` (N, 4) are in its pixels, and `labels` (N,) count from 1."""

    pixels: Tensor
    boxes: Tensor
    labels: Tensor


class RandomCrops:
    """For a network that sees whole photos at `size` pixels. Photos are read as they are needed."""

    def __init__(self, scenes: Sequence[Scene], names: Sequence[str], size: int, mirror: bool) -> None:
        self.scenes, self.size, self.mirror = scenes, size, mirror
        self.side = max(round(size * SIDE / 32) * 32, 64)
        self._numbers = {name: number for number, name in enumerate(names, 1)}
        self._objects = [(row, place) for row, scene in enumerate(scenes) for place in range(len(scene.labels))]
        kinds = np.array([self._numbers[label.name] for scene in scenes for label in scene.labels])
        crowding = np.array([len(scenes[row].labels) for row, _ in self._objects]) ** -0.5
        counts = np.bincount(kinds)[kinds]
        probabilities = crowding / np.bincount(kinds, crowding)[kinds] * counts**BALANCE
        self._probabilities = probabilities / probabilities.sum()

    def __len__(self) -> int:
        return round(A_SCENE * len(self.scenes))

    def draw(self, count: int, seed: Sequence[int]) -> Iterator[Crop]:
        random = np.random.default_rng(seed)
        objects = random.choice(len(self._objects), count, p=self._probabilities)
        jobs = zip(objects, random.spawn(count), strict=True)
        for _, crop in read_ahead(lambda job: self._crop(*job), jobs):
            if isinstance(crop, ImageError):
                raise crop
            yield crop

    def _crop(self, index: int, random: np.random.Generator) -> Crop:
        kind, (row, place) = random.random(), self._objects[index]
        scene = self.scenes[row if kind < ON_OBJECTS else int(random.integers(len(self.scenes)))]
        boxes = np.array([label.box for label in scene.labels]).reshape(-1, 2, 2)
        aspect = ASPECT ** (random.uniform(-0.5, 0.5) * np.array([1, -1]))
        extent = self.side / self.size * ZOOM ** random.uniform(-1, 1) * aspect  # as shares of the photo
        centre = random.random(2)
        if kind < ON_OBJECTS:
            if kind < CLOSE_UPS:
                extent = max(np.ptp(boxes[place], axis=0).max() * random.uniform(1.1, 2), 0.15) * aspect
            slack = np.maximum(extent - np.ptp(boxes[place], axis=0), 0)
            centre = boxes[place].mean(0) + slack * random.uniform(-0.5, 0.5, 2)
        corner = np.clip(centre - extent / 2, np.minimum(1 - extent, 0), np.maximum(1 - extent, 0))

        try:
            image = read_image(scene.path, round(self.side / extent.min()))
        except ImageError as error:
            raise FbnError(f"{scene.path} {error}, though it could be read when training began.") from error
        edges = np.rint(np.stack([corner, corner + extent]) * image.size)
        edges[1] = np.maximum(edges[1], edges[0] + 1)
        pixels = np.array(image.crop(tuple(edges.flat)).resize((self.side, self.side), Image.Resampling.BILINEAR))
        whole = (boxes * image.size - edges[0]) / np.ptp(edges, axis=0) * self.side
        if self.mirror and random.random() < 0.5:
            pixels, whole[..., 0] = pixels[:, ::-1].copy(), self.side - whole[:, ::-1, 0]
        cut = whole.clip(0, self.side)
        sides = np.ptp(cut, axis=1)
        kept = (sides.prod(1) >= LEAST_VISIBLE * np.ptp(whole, axis=1).prod(1)) & (sides.min(1) >= 2)
        labels = np.array([self._numbers[label.name] for label in scene.labels], np.int64)
        return Crop(*map(torch.from_numpy, (pixels, cut[kept].reshape(-1, 4).astype(np.float32), labels[kept])))
