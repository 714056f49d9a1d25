"""Compressing: tuning the last two convolutions on one session's shots, so that each new class draws together."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from fbn_runtime.head.base import BaseStatistics
from fbn_runtime.head.prototypes import Prototype
from fbn_runtime.head.whitening import Whitening
from fbn_training.classification.tail import BATCH, Activations, Tail
from fbn_training.classification.task import Outcome, Task
from fbn_training.data import augment
from fbn_training.embedder import Embedder
from fbn_training.fusion import Fusion
from fbn_training.importance import accumulated, importance_of
from fbn_training.loop.muon import Muon
from fbn_training.recipe import Recipe

T = TypeVar("T")

STEPS = 30
TURNS = 8  # each has two views of every shot, and the steps take them in rotation
IMPORTANCE_TURNS = 2
BASE_PHOTOS = 128  # on which the base session's importance is found
PROBES = 512
FAR_VIEW = augment.Augmentation(crop=0.5, rotation=180, mirror=True, colour=0.4)


class Tunable(ABC, Generic[T]):
    """One session's shots, and the `weights` that are tuned on them."""

    weights: list[Tensor]

    @abstractmethod
    def outcome(self, task: T, turn: int) -> Outcome:
        """Of one batch, with the weights as they are now."""

    def tune(self, task: T, update: Callable[[float], None]) -> None:
        """At each step, gives the weights their gradients, and calls `update` with the training error."""
        for step in range(STEPS):
            losses, error = self.outcome(task, step)
            for weight, gradient in zip(self.weights, torch.autograd.grad(losses.mean(), self.weights), strict=True):
                weight.grad = gradient
            update(error)

    def importance(self, task: T) -> list[Tensor]:
        def loss(turn: int) -> Tensor:
            return self.outcome(task, turn).losses.mean()

        return importance_of(self.weights, [partial(loss, turn) for turn in range(IMPORTANCE_TURNS)])


class Session(Tunable[Task]):
    """Fixed views, as `recipe` makes them, of the shots `pixels`, uint8 (N, size, size, 3), of the classes `names`."""

    def __init__(
        self, tail: Tail, pixels: np.ndarray, names: Sequence[str], recipe: Recipe, turns: int = TURNS
    ) -> None:
        self.tail, self.names, self._pixels = tail, names, torch.tensor(pixels)
        self.weights = list(tail.weights)
        self._view = augment.Augmentation(recipe.crop, recipe.rotation, recipe.mirror, recipe.colour)
        self._generator = torch.Generator().manual_seed(recipe.seed)
        rows = torch.arange(len(pixels)).repeat_interleave(2)
        self._turns = [tail.activations(self._rendered(rows, self._view)) for _ in range(turns)]

    @cached_property
    def probes(self) -> Activations:
        """Views that are not tuned on, which show what tuning did. Half stray far, as other classes' photos do."""
        rows = torch.linspace(0, len(self._pixels), PROBES // 2 + 1)[:-1].long()
        far = (augment.recolour(batch, self._generator) for batch in self._rendered(rows, FAR_VIEW))
        return self.tail.activations([*self._rendered(rows, self._view), *far])

    def task(self, whitening: Whitening, known: Mapping[str, Prototype]) -> Task:
        return Task(whitening, known, self.names, self.tail.device)

    def outcome(self, task: Task, turn: int) -> Outcome:
        return task(self.tail(self._turns[turn % len(self._turns)]).unflatten(0, (-1, 2)))

    def _rendered(self, rows: Tensor, view: augment.Augmentation) -> Iterator[Tensor]:
        for batch in rows.split(BATCH):
            yield augment.apply(self._pixels[batch], view.draw(len(batch), self._generator))


class Compressor:
    """Learns one session after another. `fusion` is a key of `recipe.FUSION_RATES`, and `rate` is as for `descent`.

    `importance` has a tensor for each of the tail's weights, and gains each session's.
    """

    def __init__(self, fusion: str, rate: float, importance: Sequence[Tensor]) -> None:
        self.fusion, self.rate, self.importance = fusion, rate, importance

    def learn(self, session: Tunable[T], task: T) -> None:
        fused = Fusion(descent(session.weights, self.rate), None if self.fusion == "plain" else self.importance)
        session.tune(task, lambda error: fused.step(error if self.fusion == "guided" else 0))
        self.importance = accumulated(self.importance, session.importance(task))


def descent(weights: Sequence[Tensor], rate: float) -> Muon:
    """An optimiser whose every step changes each layer by about `rate` of its norm.

    Not SGD: its steps follow what all inputs have in common, and so move the base classes more than they shape the new.
    """
    groups = [{"params": [weight], "lr": rate * weight.norm().item() / len(weight) ** 0.5} for weight in weights]
    return Muon(groups, rate, 0, torch.float32)  # type: ignore[arg-type]


def base_session(tail: Tail, base: BaseStatistics, pixels: np.ndarray, labels: np.ndarray, recipe: Recipe) -> Session:
    """Of a few of the base photos `pixels`, whose `labels` index `base.names`."""
    rows = np.linspace(0, len(pixels) - 1, min(len(pixels), BASE_PHOTOS)).astype(int)
    return Session(tail, pixels[rows], [base.names[label] for label in labels[rows]], recipe, IMPORTANCE_TURNS)


def base_importance(
    embedder: Embedder, base: BaseStatistics, pixels: np.ndarray, labels: np.ndarray, recipe: Recipe
) -> list[Tensor]:
    session = base_session(Tail(embedder), base, pixels, labels, recipe)
    return session.importance(session.task(base.calibration.whitening, base.prototypes()))
