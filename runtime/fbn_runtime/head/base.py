"""What a model knows of its base classes. Checkpoints and bundles both carry it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from fbn_runtime.head.calibration import Calibration
from fbn_runtime.head.prototypes import Prototype
from fbn_runtime.head.whitening import SHRINKAGE


@dataclass(frozen=True, eq=False)
class BaseStatistics:
    """For C classes, whitened `means` (C, D) and the number of `photos` (C,) behind each."""

    names: tuple[str, ...]
    means: np.ndarray
    photos: np.ndarray
    calibration: Calibration

    def __post_init__(self) -> None:
        count = len(set(self.names))
        if not all(isinstance(name, str) for name in self.names):
            raise ValueError("a class name is not text")
        if self.means.shape != (count, self.width) or self.photos.shape != (count,):
            raise ValueError("the base statistics do not fit the class names")

    @property
    def width(self) -> int:
        return self.calibration.width

    def prototypes(self) -> dict[str, Prototype]:
        return dict(zip(self.names, map(Prototype, self.means, self.photos.tolist()), strict=True))

    def unwhitened(self) -> tuple[np.ndarray, float]:
        """Near enough, each class's mean (C, D) before it was whitened, and a photo's usual length just after.

        Whitening dropped that length. It is the one at which the photos have unit length again, which gives a
        quadratic: the variance within a class follows from how far the matrix shrinks it.
        """
        centre, matrix = self.calibration.whitening.centre, self.calibration.whitening.matrix
        offsets = np.linalg.solve(matrix, self.means.T.astype(np.float32)).T
        shrunk = max(self.width - float(np.square(matrix).sum()), 1e-6)
        within = max(1 - float(np.square(self.means).sum(1).mean()), 0) * self.width / (SHRINKAGE * shrunk)
        a, b = float(np.square(offsets).sum(1).mean()) + within, float(offsets.mean(0) @ centre)
        length = ((b * b + a * max(1 - float(centre @ centre), 0)) ** 0.5 - b) / max(a, 1e-12)
        return centre + length * offsets, length

    def arrays(self) -> dict[str, np.ndarray]:
        return {"means": self.means, "photos": self.photos, **self.calibration.arrays()}

    @classmethod
    def from_arrays(cls, names: Iterable[str], arrays: Mapping[str, np.ndarray]) -> "BaseStatistics":
        """Raises KeyError or ValueError if they are malformed."""
        return cls(tuple(names), arrays["means"], arrays["photos"], Calibration.from_arrays(arrays))
