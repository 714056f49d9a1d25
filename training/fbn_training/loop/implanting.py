"""Implanting: episodes in which every pair of neighbouring classes has a synthetic class between them.

The network must keep the two apart from their blends, so it draws each class tighter and leaves room for new ones.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fbn_runtime.errors import FbnError

SHOTS = 4  # photos of a class in an episode; more where there are too few classes to fill a batch
BETA = 1.5  # a blend's ratio is drawn from Beta(BETA, BETA)
SCALE, WEIGHT = 10, 0.3  # of the episodes' cosines, and of their loss beside the usual one


def first_episodic_epoch(epochs: int) -> int:
    """The last third of a run is episodic: blends mean little until the classes have parted."""
    return epochs * 2 // 3


class Episodes:
    """Batches of at most `batch_size` photos: `shots` of each of `ways` classes. `labels` (N,) count from zero."""

    def __init__(self, labels: np.ndarray, batch_size: int) -> None:
        if batch_size < 4:
            raise FbnError("Implanting needs a batch_size, and photos, of at least 4 for each process.")
        self._members = np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1])
        self.ways = min(len(self._members), max(batch_size // SHOTS, 2))
        self.shots = batch_size // self.ways

    def draw(self, count: int, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        """The rows (count, ways · shots) of `count` episodes, class by class, and their ratios (count, ways)."""
        rows = [
            [self._photos(label, random) for label in random.choice(len(self._members), self.ways, replace=False)]
            for _ in range(count)
        ]
        ratios = random.beta(BETA, BETA, (count, self.ways))
        return torch.from_numpy(np.reshape(rows, (count, -1))), torch.from_numpy(ratios).float()

    def _photos(self, label: int, random: np.random.Generator) -> np.ndarray:
        """A small class repeats its photos, which then come in other views."""
        members = self._members[label]
        return np.resize(random.choice(members, min(self.shots, len(members)), replace=False), self.shots)


def implant(episode: Tensor, ratios: Tensor) -> Tensor:
    """(ways, shots, D) to (2 · ways, shots, D). Class `ways + i` is λᵢ · class i + (1 − λᵢ) · the class before."""
    return torch.cat([episode, episode.roll(1, 0).lerp(episode, ratios[:, None, None])])


def implanting_loss(embeddings: Tensor, ratios: Tensor) -> Tensor:
    """Cross-entropy over the real and synthetic classes of one episode, (ways · shots, D), class by class.

    Each photo is the query in turn, and the rest of its class is then the support. The episode is centred,
    as the head centres: rectified embeddings all point much the same way, and their raw cosines hardly differ.
    """
    centred = functional.normalize(embeddings - embeddings.mean(0), dim=1)
    episode = functional.normalize(implant(centred.unflatten(0, (len(ratios), -1)), ratios), dim=2)
    supports = functional.normalize(episode.sum(1, keepdim=True) - episode, dim=2)
    cosines = torch.einsum("qsd,csd->qcs", episode, supports)
    classes = torch.arange(len(episode), device=episode.device)
    return WEIGHT * functional.cross_entropy(SCALE * cosines, classes[:, None].expand(-1, episode.shape[1]))
