"""Base statistics for a tuned network, without the base images.

A linear map from the old embeddings to the new is fitted on other images, and the statistics go through it.
"""

from dataclasses import replace

import numpy as np

from fbn_runtime.head.base import BaseStatistics
from fbn_runtime.head.calibration import Calibration
from fbn_runtime.head.whitening import Whitening

SHRINKAGE = 0.3  # the ridge, as a share of the inputs' total variance


def carry(base: BaseStatistics, before: np.ndarray, after: np.ndarray) -> BaseStatistics:
    """`base` for the network that gives `after` (N, D) where the old one gave `before`."""
    old, identity = base.calibration.whitening, np.eye(base.width)
    matrix = old.matrix.astype(np.float64)
    inverse = np.linalg.inv(matrix)
    powered = Whitening(old.power, np.zeros(base.width), identity)  # from here on the head is linear
    change = old_to_new(powered(before), powered(after), matrix)

    # The matrix is (I + Σ/λ)^(-1/2), so it gives back the covariance within classes, but for its scale.
    scatter = inverse @ inverse - identity
    moved = change.T @ scatter @ change
    variances, directions = np.linalg.eigh(moved * np.trace(scatter) / max(np.trace(moved), 1e-12))
    new_matrix = (directions * (1 + np.maximum(variances, 0)) ** -0.5) @ directions.T
    new = Whitening(old.power, (old.centre @ change).astype(np.float32), new_matrix.astype(np.float32))

    # A whitened photo has unit length: what its class's mean lacks of that is scatter, which `stretch` scales.
    whitened_change = inverse @ change @ new_matrix
    within = identity - matrix @ matrix + 1e-6 * identity
    stretch = np.trace(whitened_change.T @ within @ whitened_change) / np.trace(within)
    means = base.means @ whitened_change
    means /= np.sqrt(np.square(means).sum(1) + stretch * _scatter(base.means))[:, None]
    calibration = _loosened(
        replace(base.calibration, whitening=new), _scatter(means).sum() / _scatter(base.means).sum()
    )
    return replace(base, means=means.astype(np.float32), calibration=calibration)


def old_to_new(before: np.ndarray, after: np.ndarray, metric: np.ndarray) -> np.ndarray:
    """A (D, D) with `before` @ A ≈ `after`, by ridge regression towards the identity.

    It is solved for `before` @ `metric`, so that faint directions which tell classes apart are not shrunk away.
    """
    inputs, identity = before @ metric, np.eye(len(metric))
    ridge = SHRINKAGE * max(inputs.var(0).sum(), 1e-6) * identity
    return identity + metric @ np.linalg.solve(inputs.T @ inputs + ridge, inputs.T @ (after - before))


def _scatter(means: np.ndarray) -> np.ndarray:
    """The variance of unit vectors about each of their `means` (C, D)."""
    return np.maximum(1 - np.square(means).sum(1), 1e-4)


def _loosened(calibration: Calibration, ratio: float) -> Calibration:
    """For classes with `ratio` times the scatter. Scores then fall about that much further short of 1."""
    calibration = replace(calibration, noise=float(calibration.noise * ratio))
    if not calibration.can_reject:
        return calibration
    quantiles = 1 - (1 - calibration.quantiles) * ratio
    return replace(calibration, quantiles=quantiles, temperatures=calibration.temperatures / ratio)
