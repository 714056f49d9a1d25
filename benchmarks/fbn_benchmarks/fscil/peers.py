"""The heads that ours is compared with.

Each is made from the base classes' (photos, D) and the queries (N, D). Given the shots (photos, D) of each later
session's classes, it scores the queries against all classes, (N, classes). No later session changes an earlier score.
"""

import logging
from collections.abc import Sequence
from importlib.util import find_spec

import numpy as np

from fbn_runtime.head.whitening import unit

# The paper's temperature, and the tuning of the training loop that it borrows from FACT.
SCALE, STEPS, RATE, MOMENTUM = 16, 100, 0.1, 0.9


class MeanPrototypes:
    """The paper's head: the cosine to the mean of each class's photos."""

    def __init__(self, base: Sequence[np.ndarray], queries: np.ndarray) -> None:
        self.base, self.queries = self.means(base), queries

    def scores(self, sessions: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
        prototypes = self.base
        for classes in sessions:
            prototypes = np.concatenate([prototypes, self.learn(classes, prototypes)])
        return self.compare(prototypes)

    def means(self, classes: Sequence[np.ndarray]) -> np.ndarray:
        return np.stack([vectors.mean(0) for vectors in classes])

    def learn(self, classes: Sequence[np.ndarray], earlier: np.ndarray) -> np.ndarray:
        return self.means(classes)

    def compare(self, prototypes: np.ndarray) -> np.ndarray:
        return self.queries @ unit(prototypes).T


class TunedPrototypes(MeanPrototypes):
    """The same, with each session's prototypes then tuned by cross-entropy on its shots. Earlier ones stay fixed."""

    def learn(self, classes: Sequence[np.ndarray], earlier: np.ndarray) -> np.ndarray:
        shots, prototypes = np.concatenate(classes), self.means(classes)
        targets = np.repeat(np.eye(len(classes), dtype=shots.dtype), [len(vectors) for vectors in classes], 0)
        rivals = np.exp(SCALE * shots @ unit(earlier).T).sum(1, keepdims=True)
        for step in range(STEPS):
            directions = unit(prototypes)
            odds = np.exp(SCALE * shots @ directions.T)
            pull = (odds / (rivals + odds.sum(1, keepdims=True)) - targets).T @ shots * (SCALE / len(shots))
            along = (pull * directions).sum(1, keepdims=True) * directions  # which no cosine feels
            gradient = (pull - along) / np.linalg.norm(prototypes, axis=1, keepdims=True)
            if not step:
                velocity = gradient
            velocity = MOMENTUM * velocity + (1 - MOMENTUM) * gradient
            prototypes = prototypes - RATE * velocity
        return prototypes


class SimpleShot(MeanPrototypes):
    """easyfsl's, in its best form: centred on the base photos, then normalised."""

    def __init__(self, base: Sequence[np.ndarray], queries: np.ndarray) -> None:
        import torch
        from easyfsl import methods

        centre = torch.from_numpy(np.concatenate(base).mean(0))
        self.method = methods.SimpleShot(feature_centering=centre, feature_normalization=2)
        super().__init__(base, queries)

    def means(self, classes: Sequence[np.ndarray]) -> np.ndarray:
        import torch

        labels = np.repeat(np.arange(len(classes)), [len(vectors) for vectors in classes])
        self.method.process_support_set(torch.from_numpy(np.concatenate(classes)), torch.from_numpy(labels))
        return self.method.prototypes.numpy()

    def compare(self, prototypes: np.ndarray) -> np.ndarray:
        import torch

        self.method.prototypes = torch.from_numpy(prototypes)
        return self.method(torch.from_numpy(self.queries)).numpy()


def installed_peers() -> dict[str, type[MeanPrototypes]]:
    peers = {"mean prototypes": MeanPrototypes, "tuned prototypes": TunedPrototypes}
    if find_spec("easyfsl"):
        return peers | {"SimpleShot": SimpleShot}
    logging.getLogger("fbn").info("easyfsl is not installed, so SimpleShot is left out.")
    return peers
