"""The space in which classes are compared: one where the ways that a class varies count for little."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

POWER = 0.7  # evens out rectified features, which a few strong activations dominate; it harms signed ones
SHRINKAGE = 0.5  # added to each eigenvalue, as a share of their mean
RECTIFIED = 0.8  # features are taken as such if their sum is this share of their magnitudes'


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.sqrt(np.einsum("...d,...d", vectors, vectors))[..., None], 1e-12)


def dot_rows(queries: np.ndarray, rows: np.ndarray, threads: bool) -> np.ndarray:
    """(N, D) and (M, D) to (N, M). BLAS's threads spin on after a product, on cores that the decoders need.

    So a few queries take a dot product for each row, which wakes none, unless `threads` says that it is worth it.
    """
    if threads or len(queries) > 16:
        return queries @ rows.T
    return np.ascontiguousarray((rows[:, None, None] @ queries[..., None])[..., 0, 0].T)


def power_for(embeddings: Sequence[np.ndarray]) -> float:
    rectified = sum(each.sum() for each in embeddings) > RECTIFIED * sum(np.abs(each).sum() for each in embeddings)
    return POWER if rectified else 1.0


def compress(embeddings: np.ndarray, power: float) -> np.ndarray:
    """(..., D) to (N, D)."""
    flat = embeddings.reshape(-1, embeddings.shape[-1])
    return unit(flat if power == 1 else np.copysign(np.abs(flat) ** np.float32(power), flat))


@dataclass(frozen=True, eq=False)
class Whitening:
    """Raises embeddings to `power`, subtracts `centre` (D,) and multiplies by `matrix` (D, D).

    `centre` is about the mean of class means. `matrix` is ∝ (Σ + λI)^(-1/2), with Σ the covariance within classes.
    """

    power: float
    centre: np.ndarray
    matrix: np.ndarray

    def __call__(self, embeddings: np.ndarray, threads: bool = False) -> np.ndarray:
        """(..., D) to unit-length (..., D). `threads` is as for `dot_rows`."""
        return unit(self.unscaled(embeddings, threads)).reshape(embeddings.shape)

    def unscaled(self, embeddings: np.ndarray, threads: bool = False) -> np.ndarray:
        """(N, D), whose lengths are Mahalanobis distances from the centre, but for a common factor."""
        return dot_rows(compress(embeddings, self.power) - self.centre, self.matrix, threads)

    @classmethod
    def fit(
        cls, classes: Sequence[np.ndarray], width: int, centring: float = 1.0, background: np.ndarray | None = None
    ) -> "Whitening":
        """From each class's (photos, views, D). `centring` is the share of their mean to take away.

        A `background` counts as one more class, and its mean alone is then the centre.
        """
        matrix = np.eye(width, dtype=np.float32)
        if not classes:
            return cls(1.0, np.zeros(width, np.float32), matrix)
        power = power_for(classes)
        groups = [compress(vectors, power) for vectors in (*classes, background) if vectors is not None]
        means = [group.mean(0) for group in groups]
        centre = centring * np.mean(means, 0) if background is None else means[-1]
        scatter = np.concatenate([group - mean for group, mean in zip(groups, means, strict=True)])
        variances, directions = principal_axes(scatter)
        if variances.sum() > 1e-6:
            gains = (1 + variances / (SHRINKAGE * variances.sum() / width)) ** -0.5
            matrix += (directions * (gains - 1)) @ directions.T
        return cls(power, centre, matrix)


def principal_axes(scatter: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Variances (R,) and directions (D, R) of (N, D), through the smaller of its two Gram matrices."""
    count, width = scatter.shape
    if count >= width:
        variances, directions = np.linalg.eigh(scatter.T @ scatter)
    else:
        variances, weights = np.linalg.eigh(scatter @ scatter.T)
        directions = unit(weights.T @ scatter).T
    return np.maximum(variances, 0) / count, directions
