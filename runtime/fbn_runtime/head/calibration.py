"""All that the head needs beside the classes themselves. It is fitted on held-out photos."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fbn_runtime.head.whitening import Whitening

# The shares of known objects that score below each of `Calibration.quantiles`.
SHARES = np.array([0.001, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 0.75, 0.99])
NO_THRESHOLD = -10.0  # below any score


@dataclass(frozen=True, eq=False)
class Calibration:
    """`noise` is the variance of a whitened photo about its class's mean.

    Classes of `shots[i]` photos win with scores whose quantiles are `quantiles[i]`, and a softmax at
    `temperatures[i]` tells how often they are right. Other counts are interpolated on a log scale.
    """

    whitening: Whitening
    noise: float
    shots: np.ndarray
    quantiles: np.ndarray
    temperatures: np.ndarray

    def __post_init__(self) -> None:
        width, levels = self.width, len(self.shots)
        expected = [(1,), (width,), (width, width), (1,), (levels,), (levels, len(SHARES)), (levels,)]
        arrays = self.arrays().values()
        if [array.shape for array in arrays] != expected or not all(np.isfinite(a).all() for a in arrays):
            raise ValueError("the calibration is malformed")

    @property
    def width(self) -> int:
        return len(self.whitening.centre)

    @property
    def can_reject(self) -> bool:
        """False if it was fitted to one photo of each class, which says nothing of how a class varies."""
        return bool(self.quantiles.max() > NO_THRESHOLD)

    def threshold(self, shots: int, keep: float) -> float:
        """The score that `keep` of the known objects reach, for a class of so many shots."""
        return self._at(shots, [np.interp(1 - keep, SHARES, level) for level in self.quantiles])

    def temperature(self, shots: int) -> float:
        return self._at(shots, self.temperatures)

    def _at(self, shots: int, values: Sequence[float] | np.ndarray) -> float:
        return float(np.interp(np.log(shots), np.log(self.shots), values))

    def arrays(self) -> dict[str, np.ndarray]:
        return {
            "power": np.array([self.whitening.power]),
            "centre": self.whitening.centre,
            "matrix": self.whitening.matrix,
            "noise": np.array([self.noise]),
            "shots": self.shots,
            "quantiles": self.quantiles,
            "temperatures": self.temperatures,
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "Calibration":
        whitening = Whitening(arrays["power"].item(), arrays["centre"], arrays["matrix"])
        return cls(whitening, arrays["noise"].item(), arrays["shots"], arrays["quantiles"], arrays["temperatures"])
