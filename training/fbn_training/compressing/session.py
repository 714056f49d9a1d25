"""Compressing: tuning a network's last two layers on one session's shots, so that each new class draws together."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fbn_runtime.head.calibration import Calibration
from fbn_runtime.head.prototypes import Prototype
from fbn_training.fusion import Fusion
from fbn_training.importance import accumulated, importance_of
from fbn_training.loop.muon import Muon

T = TypeVar("T", bound="Task")

STEPS = 30
IMPORTANCE_TURNS = 2  # batches


class Outcome(NamedTuple):
    """Each query's cross-entropy, and the share of queries whose first choice is wrong."""

    losses: Tensor
    error: float


class Task:
    """A session's classes, in the space where the device's head compares them. `names` has the class of each shot.

    The `known` prototypes are fixed, but a shot of a known class adds to its prototype, as on the device.
    The known classes are numbered first, unless `shots_first`.
    """

    shots_first = False

    def __init__(
        self, calibration: Calibration, known: Mapping[str, Prototype], names: Sequence[str], device: torch.device
    ) -> None:
        self.calibration, whitening = calibration, calibration.whitening
        self.classes = list(dict.fromkeys([*names, *known] if self.shots_first else [*known, *names]))
        self.labels = torch.tensor([self.classes.index(name) for name in names], device=device)
        self._power, self._centre = whitening.power, torch.tensor(whitening.centre, device=device)
        self._matrix = torch.tensor(whitening.matrix, device=device)
        self._sums = torch.zeros(len(self.classes), len(self._centre), device=device)
        for name, prototype in known.items():
            self._sums[self.classes.index(name)] = torch.tensor(prototype.mean * prototype.photos)
        is_known = torch.tensor([name in known for name in names], device=device)
        self._has_others = is_known | (self.labels.bincount()[self.labels] > 1)

    def whitened(self, embeddings: Tensor) -> Tensor:
        """As `Whitening`, but with a finite gradient at zero."""
        powered = embeddings * (embeddings.abs() + 1e-6) ** (self._power - 1)
        return functional.normalize((functional.normalize(powered, dim=-1) - self._centre) @ self._matrix.T, dim=-1)


class Session(ABC, Generic[T]):
    """Shots of the classes `names`, one for each, and the `weights` that are tuned on them."""

    names: Sequence[str]
    weights: list[Tensor]
    task_type: type[T]

    def task(self, calibration: Calibration, known: Mapping[str, Prototype]) -> T:
        """To tell the shots from one another, and from the `known` classes."""
        return self.task_type(calibration, known, self.names, self.weights[0].device)

    @abstractmethod
    def probes(self) -> np.ndarray:
        """(N, D): the embeddings of fixed inputs, with the weights as they are now. They show what tuning did."""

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
        losses = [lambda turn=turn: self.outcome(task, turn).losses.mean() for turn in range(IMPORTANCE_TURNS)]
        return importance_of(self.weights, losses)


class Compressor:
    """Learns one session after another. `fusion` is a key of `recipe.FUSION_RATES`.

    `rate` is as for `tuning_optimiser`. `importance` has a tensor for each weight, and gains each session's.
    """

    def __init__(self, fusion: str, rate: float, importance: Sequence[Tensor]) -> None:
        self.fusion, self.rate, self.importance = fusion, rate, importance

    def learn(self, session: Session, task: Task) -> None:
        fused = Fusion(
            tuning_optimiser(session.weights, self.rate), None if self.fusion == "plain" else self.importance
        )
        session.tune(task, lambda error: fused.step(error if self.fusion == "guided" else 0))
        self.importance = accumulated(self.importance, session.importance(task))


def tuning_optimiser(weights: Sequence[Tensor], rate: float) -> Muon:
    """An optimiser whose every step changes each layer by about `rate` of its norm.

    Not SGD: its steps follow what all inputs have in common, and so move the base classes more than they shape the new.
    """
    groups = [{"params": [weight], "lr": rate * weight.norm().item() / len(weight) ** 0.5} for weight in weights]
    return Muon(groups, rate, 0, torch.float32)  # type: ignore[arg-type]
