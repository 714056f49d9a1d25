"""How strangers score: statistics of ordinary photos, which show none of the classes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fbn_runtime.head.whitening import compress, dot_rows, power_for, principal_axes, unit

AXES = 128  # that are whitened; more changed nothing
# As in `Whitening`. These axes hold what tells classes apart too, so the mildest is taken that gives so small a
# deviation. A small network's photos crowd into a few axes, and need the strongest.
SHRINKAGES, ENOUGH_DEVIATION = (2.0, 0.5, 0.1, 0.02), 0.06
LEAST_PHOTOS = 50
PACKAGED = Path(__file__).with_name("references")
# The ready models. The package holds their references, so that bundles of any release have them.
READY = {
    "fast": "timm:mobilenetv4_conv_small.e2400_r224_in1k",
    "accurate": "timm:vit_small_patch14_dinov2.lvd142m",
}
READY_SIZE = 224


@dataclass(frozen=True, eq=False)
class Reference:
    """A space in which two unrelated photos have a cosine of about 0, with the standard `deviation`.

    Embeddings are raised to `power`, less `centre` (D,), and scaled by `gains` (R,) along `axes` (R, D).
    """

    power: float
    centre: np.ndarray
    axes: np.ndarray
    gains: np.ndarray
    deviation: float

    def __post_init__(self) -> None:
        fits = self.centre.ndim == self.gains.ndim == 1 and self.axes.shape == (len(self.gains), len(self.centre))
        if not (fits and self.deviation > 0 and all(np.isfinite(array).all() for array in self.arrays().values())):
            raise ValueError("the reference is malformed")

    def __call__(self, embeddings: np.ndarray) -> np.ndarray:
        """(..., D) to unit-length (..., D)."""
        return self.place(compress(embeddings, self.power)).reshape(embeddings.shape)

    def place(self, compressed: np.ndarray) -> np.ndarray:
        """The same for (N, D) that have been raised to the power, or are means of such."""
        centred = compressed - self.centre
        along = dot_rows(centred, self.axes, threads=False)
        return unit(centred + np.einsum("nr,rd->nd", along * (self.gains - 1), self.axes))

    @classmethod
    def fit(cls, embeddings: np.ndarray) -> "Reference":
        """From (N, D) of `LEAST_PHOTOS` or more. The deviation comes from photos that the space was not fitted to."""
        for shrinkage in SHRINKAGES:
            halves = embeddings[::2], embeddings[1::2]
            placed = [cls._space(half, shrinkage)(other) for half, other in (halves, halves[::-1])]
            cosines = np.concatenate([(each @ each.T)[np.triu_indices(len(each), 1)] for each in placed])
            if (deviation := float(np.sqrt(np.square(cosines).mean()))) < ENOUGH_DEVIATION:
                break
        return replace(cls._space(embeddings, shrinkage), deviation=deviation)

    @classmethod
    def _space(cls, embeddings: np.ndarray, shrinkage: float) -> "Reference":
        compressed = compress(embeddings, power := power_for([embeddings]))
        variances, directions = principal_axes(compressed - compressed.mean(0))
        gains = (1 + variances / max(shrinkage * variances.sum() / len(directions), 1e-12)) ** -0.5
        count = min(AXES, len(embeddings) // 2, len(directions))
        axes = directions[:, -count:].T.astype(np.float16).astype(np.float32, order="C")  # as they are stored
        return cls(power, compressed.mean(0), axes, gains[-count:] / gains[-count], 1.0)

    def arrays(self) -> dict[str, np.ndarray]:
        numbers = {"power": np.array([self.power]), "deviation": np.array([self.deviation])}
        return numbers | {"centre": self.centre, "axes": self.axes.astype(np.float16), "gains": self.gains}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "Reference":
        """Raises KeyError or ValueError if they are malformed."""
        centre, axes, gains = (arrays[name].astype(np.float32) for name in ("centre", "axes", "gains"))
        return cls(arrays["power"].item(), centre, axes, gains, arrays["deviation"].item())


def packaged_reference(source: str, size: int, width: int) -> Reference | None:
    """That of a ready model, by its timm name with or without the tag of its default weights."""
    for name, full in READY.items():
        if source in (full, full.partition(".")[0]) and size == READY_SIZE:
            with np.load(PACKAGED / f"{name}.npz") as arrays:
                return Reference.from_arrays(arrays) if len(arrays["centre"]) == width else None
    return None
