"""The head: from embeddings to a label, a confidence and a ranking."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fbn_runtime.head.base import BaseStatistics
from fbn_runtime.head.calibration import Calibration
from fbn_runtime.head.prototypes import Table

KEEP = 0.95
NONE_OF_THESE = 0.99  # "none of these" scores what this share of known objects reach


class Candidate(NamedTuple):
    label: str
    score: float


@dataclass(frozen=True)
class Decision:
    """`label` is None for an unknown object. `confidence` is the chance that `top[0]` is right."""

    label: str | None
    confidence: float
    top: tuple[Candidate, ...]


def confidence(scores: np.ndarray, none: np.ndarray, temperature: np.ndarray) -> np.ndarray:
    """The first place's share of a softmax over ranked `scores` (N, K) and the score of `none` (N,)."""
    gaps = np.column_stack([scores, none]) - scores[:, :1]
    return 1 / np.exp(np.minimum(gaps * temperature[..., None], 50)).sum(-1)


class Head:
    def __init__(self, calibration: Calibration) -> None:
        self.calibration = calibration
        self.table = Table(calibration.noise, calibration.width)
        self._levels: dict[tuple[int, float], tuple[float, float, float]] = {}

    @classmethod
    def from_base(cls, base: BaseStatistics) -> "Head":
        head = cls(base.calibration)
        for name, prototype in base.prototypes().items():
            head.table.put(name, prototype)
        return head

    @property
    def names(self) -> list[str]:
        return self.table.names

    def decide(self, embeddings: np.ndarray, keep: float = KEEP) -> list[Decision]:
        """A decision for each of (N, D), such that about `keep` of the known objects get a label."""
        if not self.names or not len(embeddings):
            return [Decision(None, 0.0, ())] * len(embeddings)
        indices, scores = self.table.rank(self.calibration.whitening(embeddings, self.table.is_large))
        tops = [self.candidates(*ranked) for ranked in zip(indices.tolist(), scores.tolist(), strict=True)]
        threshold, none, temperature = np.array([self._level(self.table.photos(top[0].label), keep) for top in tops]).T
        known, chances = scores[:, 0] >= threshold, confidence(scores, none, temperature)
        return [
            Decision(top[0].label if accepted else None, chance, top)
            for top, accepted, chance in zip(tops, known.tolist(), chances.tolist(), strict=True)
        ]

    def _level(self, shots: int, keep: float) -> tuple[float, float, float]:
        """The threshold, the score of "none of these" and the temperature, for a winner of so many photos."""
        if (shots, keep) not in self._levels:
            at, temperature = self.calibration.threshold, self.calibration.temperature(shots)
            self._levels[shots, keep] = at(shots, keep) if keep < 1 else -np.inf, at(shots, NONE_OF_THESE), temperature
        return self._levels[shots, keep]

    def candidates(self, indices: list[int], scores: list[float]) -> tuple[Candidate, ...]:
        """Names settle a tie, so that the order of enrolment does not."""
        candidates = map(Candidate, (self.names[index] for index in indices), scores)
        return tuple(sorted(candidates, key=lambda candidate: (-candidate.score, candidate.label)))
