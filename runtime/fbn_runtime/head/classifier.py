"""The head: from regions to detections."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from fbn_runtime.data.boxes import Box, nms
from fbn_runtime.head.base import BaseStatistics
from fbn_runtime.head.calibration import Calibration
from fbn_runtime.head.detections import Candidate, Detection
from fbn_runtime.head.looks import Look, Space
from fbn_runtime.head.open_set import (
    KEEP,
    MAX_LOGIT,
    Expectation,
    Rule,
    confidence,
    contenders,
    expect,
    least_margin,
    negative_margin,
    stranger_margin,
)
from fbn_runtime.head.prototypes import Ranking, Table
from fbn_runtime.head.regions import Regions
from fbn_runtime.head.whitening import dot_rows, unit

FLOOR_CLASSES = 200  # that are compared with each other, at most
SAME_LOOK = 0.99  # a cosine that only a look's own photo reaches


class Head:
    """A calibration `is_from_shots` if there were no base classes to fit it to."""

    def __init__(self, calibration: Calibration, space: Space | None = None, *, is_from_shots: bool = False) -> None:
        self.calibration, self.space, self._is_from_shots = calibration, space or Space(), is_from_shots
        self.table = Table(calibration.noise, calibration.width)
        self.looks: dict[str, Sequence[Look]] = {}
        self.base_classes = 0  # how many of those rest on the model's base photos
        self._negatives = np.empty((2, 0, calibration.width), np.float32)  # whitened, and in `space`
        self._rules: dict[tuple[int, float, bool], Rule] = {}

    @classmethod
    def from_base(cls, base: BaseStatistics) -> "Head":
        head = cls(base.calibration)
        for name, prototype in base.prototypes().items():
            head.table.put(name, prototype)
        return head

    @property
    def names(self) -> list[str]:
        return list(self.table.classes)

    def put(self, name: str, looks: Sequence[Look]) -> None:
        """With no looks, the class is dropped."""
        vars(self).pop("_neighbours", None)
        if looks:
            self.table.put(name, *(look.prototype for look in looks))
            self.looks[name] = looks
        else:
            self.table.drop(name)
            self.looks.pop(name, None)

    def put_negatives(self, looks: Sequence[Look]) -> None:
        """The photos that must get no label, a look for each."""
        rows = [[unit(look.prototype.mean) for look in looks], [look.direction for look in looks]]
        self._negatives = np.array(rows, np.float32).reshape(2, len(looks), self.calibration.width)

    def rank(self, vectors: np.ndarray) -> Ranking:
        return self.table.rank(self.calibration.whitening(vectors, self.table.is_large))

    def decide(self, embeddings: np.ndarray, keep: float = KEEP) -> list[Detection]:
        """`detect` for (N, D) that each stand for a whole photo."""
        whole = Regions(np.empty((len(embeddings), 4)), None, embeddings, area=None, certain=True)
        return self.detect([whole], keep)[0]

    def detect(self, images: Sequence[Regions], keep: float = KEEP) -> list[list[Detection]]:
        """For each image, its certain regions in their order, or the proposals that get a label, the best first."""
        if not images:
            return []
        vectors = np.concatenate([regions.vectors for regions in images])  # for one product
        whitened = self.calibration.whitening(vectors, self.table.is_large)
        indices, scores = self.table.rank(whitened)
        detections, stop = [], 0
        for regions in images:
            rows = slice(stop, stop := stop + len(regions.vectors))
            detections.append(self._detect(regions, whitened[rows], Ranking(indices[rows], scores[rows]), keep))
        return detections

    def expectation(self, keep: float) -> Expectation:
        """For photos that one object fills."""
        looks = [looks[0] for looks in self.looks.values()]
        return expect(keep, looks, self._classes, has_reference=self.space.reference is not None)

    def margin(self, regions: Regions, keep: float = KEEP) -> float:
        """The least change of a logit, a score times its temperature, that would add a label or take one away."""
        whitened = self.calibration.whitening(regions.vectors)
        indices, scores = ranking = self.table.rank(whitened)
        if not scores.size:
            return math.inf
        leads, _ = self._weigh(regions, whitened, ranking, keep)
        winners = indices[:, 0]
        if scores.shape[1] > 1:
            temperature = [self._rule(winner, keep, False).temperature for winner in winners.tolist()]
            leads = np.minimum(leads, (scores[:, 0] - scores[:, 1]) * temperature)
        return min(abs(float(leads[winners == winner].max())) for winner in set(winners.tolist()))

    def _detect(self, regions: Regions, whitened: np.ndarray, ranking: Ranking, keep: float) -> list[Detection]:
        count = len(regions.vectors)
        known, confidences = np.zeros(count, bool), np.zeros(count)
        rows: Sequence[int] = range(count if regions.certain else 0)
        if ranking.scores.size:
            leads, confidences = self._weigh(regions, whitened, ranking, keep)
            known = leads >= 0
            for row in regions.blank:
                known[row], confidences[row] = False, 0
            if not regions.certain:
                best = contenders(ranking.scores, regions.objectness)[:, 0]
                rows = nms(regions.boxes, best, ranking.indices[:, 0], known)
        detections = []
        for row in rows:
            top = self._candidates(ranking.indices[row].tolist(), ranking.scores[row].tolist())
            box = regions.area and Box(*regions.boxes[row].tolist()).placed(regions.area)
            detections.append(Detection(top[0].label if known[row] else None, float(confidences[row]), top, box))
        return detections

    def _weigh(
        self, regions: Regions, whitened: np.ndarray, ranking: Ranking, keep: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each region, the logit by which it passes its closest test for unknown, and its confidence."""
        scores, winners = contenders(ranking.scores, regions.objectness), ranking.indices[:, 0].tolist()
        rules = [self._rule(winner, keep, regions.objectness is not None) for winner in winners]
        threshold, none, temperature = np.array(rules).T
        stranger, negative = margins = self._margins(regions, whitened, ranking)
        leads = (scores[:, 0] - threshold) * temperature
        if keep < 1:
            leads = np.minimum(leads, np.minimum(stranger - least_margin(keep), negative))
        return leads, confidence(scores, none, temperature, np.exp(np.minimum(-margins, MAX_LOGIT)).sum(0))

    def _margins(self, regions: Regions, whitened: np.ndarray, ranking: Ranking) -> np.ndarray:
        """(2, N): the log odds of each winner over a stranger, and over the nearest negative."""
        margins = np.full((2, len(whitened)), np.inf)
        if not self.looks:
            return margins
        looks, placed = [self._look(row) for row in ranking.indices[:, 0].tolist()], self.space(regions.vectors)
        cosines = np.einsum("nd,nd->n", placed, np.array([look.direction for look in looks]))
        if regions.objectness is None:  # or the calibration was against the background, and knows strangers already
            margins[0] = [
                stranger_margin(cosine, look, self.space.reference, self._classes, self._floor(look))
                for cosine, look in zip(cosines.tolist(), looks, strict=True)
            ]
        if self._negatives.size:
            here, there = dot_rows(whitened, self._negatives[0], False), dot_rows(placed, self._negatives[1], False)
            margins[1] = negative_margin((ranking.scores[:, 0] + cosines) / 2, (here.max(1) + there.max(1)) / 2)
        return margins

    @property
    def _classes(self) -> int:
        """That a stranger could resemble by chance. The base classes are one kind of thing, and count as one."""
        return max(len(self.looks) - max(self.base_classes - 1, 0), 1)

    def _floor(self, look: Look) -> float:
        """Where single shots give no test for look-alikes, the classes stand in for each other's.

        This is a class's usual cosine to its nearest other, or this look's own if that is less.
        """
        if self.calibration.can_reject or len(self.looks) < 2:
            return -1.0
        directions, usual = self._neighbours
        cosines = dot_rows(look.direction[None], directions, threads=False)[0]
        return min(usual, float(cosines[cosines < SAME_LOOK].max(initial=-1)))

    @cached_property
    def _neighbours(self) -> tuple[np.ndarray, float]:
        directions = np.array(sorted((looks[0].direction for looks in self.looks.values()), key=bytes)[:FLOOR_CLASSES])
        cosines = directions @ directions.T
        return directions, float(np.median(np.where(cosines < SAME_LOOK, cosines, -1).max(1)))

    def _look(self, row: int) -> Look:
        name = self.table.names[row]
        return self.looks[name][self.table.classes[name].index(row)]

    def _rule(self, winner: int, keep: float, with_objectness: bool) -> Rule:
        if self._is_from_shots:  # the stranger test loses known objects too, so each may lose half
            keep = (1 + keep) / 2
        key = self.table.photos(winner), keep, with_objectness
        if key not in self._rules:
            if len(self._rules) > 1000:  # a server's clients may each choose a `keep`
                self._rules.clear()
            self._rules[key] = Rule.of(self.calibration, *key)
        if self.looks and not (self._is_from_shots or with_objectness) and self._look(winner).radius:
            return self._rules[key]._replace(threshold=-math.inf, none=-math.inf)  # the base says nothing of it
        return self._rules[key]

    def _candidates(self, indices: list[int], scores: list[float]) -> tuple[Candidate, ...]:
        """Names settle a tie, so that the order of enrolment does not."""
        names = self.table.names
        ranked = sorted([(-score, names[index]) for index, score in zip(indices, scores, strict=True)])
        return tuple([Candidate(name, -score) for score, name in ranked])
