"""One session's classification task, scored in the space where the device's head compares classes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fbn_runtime.head.prototypes import Prototype
from fbn_runtime.head.whitening import Whitening

SCALE = 16


class Outcome(NamedTuple):
    """Each view's cross-entropy, and the share of views whose first choice is wrong."""

    losses: Tensor
    error: float


class Whitener:
    """`Whitening` with a gradient, which the power would make endless at zero."""

    def __init__(self, whitening: Whitening, device: torch.device) -> None:
        self._power = whitening.power
        self._centre, self._matrix = (
            torch.tensor(array, device=device) for array in (whitening.centre, whitening.matrix)
        )

    def __call__(self, embeddings: Tensor) -> Tensor:
        powered = embeddings * (embeddings.abs() + 1e-6) ** (self._power - 1)
        return functional.normalize((functional.normalize(powered, dim=-1) - self._centre) @ self._matrix.T, dim=-1)


class Task:
    """To tell photos of these `names`, one for each, from one another and from the `known` classes.

    The known prototypes are fixed. A photo of a known class adds to its prototype, as on the device.
    """

    def __init__(
        self, whitening: Whitening, known: Mapping[str, Prototype], names: Sequence[str], device: torch.device
    ) -> None:
        numbers = {name: number for number, name in enumerate(dict.fromkeys([*known, *names]))}
        self.labels = torch.tensor([numbers[name] for name in names], device=device)
        sums, counts = np.zeros((len(numbers), len(whitening.centre)), np.float32), np.zeros(len(numbers), np.int64)
        for name, prototype in known.items():
            sums[numbers[name]], counts[numbers[name]] = prototype.mean * prototype.photos, prototype.photos
        self.whitened = Whitener(whitening, device)
        self._sums, known_counts = (torch.tensor(array, device=device) for array in (sums, counts))
        self._has_others = (known_counts + self.labels.bincount(minlength=len(numbers)))[self.labels] > 1

    def __call__(self, embeddings: Tensor) -> Outcome:
        """For two views (N, 2, D) of each photo. The prototype of its own class leaves a photo out.

        Or it would be its own best evidence, and the error would say nothing. A class of one photo has no other,
        so there each view stands for the class when the other is the query.
        """
        queries = self.whitened(embeddings)
        photos = queries.mean(1)
        sums = self._sums.index_add(0, self.labels, photos)
        own = torch.where(self._has_others[:, None, None], (sums[self.labels] - photos)[:, None], queries.flip(1))
        labels = self.labels[:, None].expand(-1, 2)
        cosines = (queries @ functional.normalize(sums, dim=1).T).scatter(
            2, labels[..., None], functional.cosine_similarity(queries, own, dim=2)[..., None]
        )
        losses = functional.cross_entropy(SCALE * cosines.flatten(0, 1), labels.flatten(), reduction="none")
        return Outcome(losses, (cosines.argmax(2) != labels).float().mean().item())
