"""The images that an export is checked and calibrated on."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from fbn_runtime.errors import FbnError
from fbn_runtime.preprocessing import Preprocessing, read_ahead

MAX_CLASSES = 30  # few enough that each keeps five shots and some queries


@dataclass(frozen=True, eq=False)
class Sample:
    """Real images: `pixels`, `uint8` (N, size, size, 3), and the class number of each, (N,)."""

    pixels: np.ndarray
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: slice | np.ndarray) -> "Sample":
        return Sample(self.pixels[index], self.labels[index])

    def dealt(self) -> "Sample":
        """In rounds of one image from each class, so that the first few already span the classes."""
        rounds = np.tril(self.labels[:, None] == self.labels).sum(axis=1)
        return self[np.argsort(rounds, kind="stable")]


def draw_sample(
    classes: Mapping[str, Sequence[Path]], preprocessing: Preprocessing, count: int, max_classes: int = MAX_CLASSES
) -> Sample:
    """Up to `count` images, drawn evenly from the largest classes."""
    rng = np.random.default_rng(0)
    largest = sorted(classes.values(), key=len, reverse=True)[:max_classes]
    labels = {path: label for label, paths in enumerate(largest) for path in paths}
    hands = [[paths[index] for index in rng.permutation(len(paths))] for paths in largest]
    dealt = [path for cards in itertools.zip_longest(*hands) for path in cards if path is not None]
    # Files that cannot be read are named once, when the base statistics are fitted.
    results = read_ahead(preprocessing.pixels, dealt)
    readable = list(itertools.islice((pair for pair in results if isinstance(pair[1], np.ndarray)), count))
    if not readable:
        raise FbnError(f"None of the base images can be read, such as {dealt[0]}. Nothing was written.")
    return Sample(np.array([pixels for _, pixels in readable]), np.array([labels[path] for path, _ in readable]))


def generated_images(size: int, count: int) -> np.ndarray:
    """`uint8` (count, size, size, 3): noise that, like a photo, has more contrast at coarse scales."""
    rng = np.random.default_rng(0)

    def layer(cells: int) -> np.ndarray:
        coarse = Image.fromarray(rng.integers(0, 256, (cells, cells, 3), np.uint8))
        return np.asarray(coarse.resize((size, size), Image.Resampling.BICUBIC))

    scales, weights = (2, 6, 18, 54), (8, 4, 2, 1)
    images = [np.average([layer(cells) for cells in scales], axis=0, weights=weights) for _ in range(count)]
    return np.array(images).astype(np.uint8)
