"""The head: from regions to detections."""

import math
from collections.abc import Sequence

import numpy as np

from fbn_runtime.data.boxes import Box, nms
from fbn_runtime.head.base import BaseStatistics
from fbn_runtime.head.calibration import Calibration
from fbn_runtime.head.detections import Candidate, Detection
from fbn_runtime.head.open_set import KEEP, Rule, confidence, contenders
from fbn_runtime.head.prototypes import Ranking, Table
from fbn_runtime.head.regions import Regions


class Head:
    def __init__(self, calibration: Calibration) -> None:
        self.calibration = calibration
        self.table = Table(calibration.noise, calibration.width)
        self._rules: dict[tuple[int, float, bool], Rule] = {}

    @classmethod
    def from_base(cls, base: BaseStatistics) -> "Head":
        head = cls(base.calibration)
        for name, prototype in base.prototypes().items():
            head.table.put(name, prototype)
        return head

    @property
    def names(self) -> list[str]:
        return self.table.names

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
        indices, scores = self.rank(np.concatenate([regions.vectors for regions in images]))  # in one product
        detections, stop = [], 0
        for regions in images:
            start, stop = stop, stop + len(regions.vectors)
            detections.append(self._detect(regions, Ranking(indices[start:stop], scores[start:stop]), keep))
        return detections

    def margin(self, regions: Regions, keep: float = KEEP) -> float:
        """The least change of a logit, a score times its temperature, that would add a label or take one away."""
        indices, scores = self.rank(regions.vectors)
        if not scores.size:
            return math.inf
        winners = indices[:, 0]
        rules = [self._rule(winner, keep, regions.objectness is not None) for winner in winners.tolist()]
        threshold, _, temperature = np.array(rules).T
        leads = contenders(scores, regions.objectness)[:, 0] - threshold
        if scores.shape[1] > 1:
            leads = np.minimum(leads, scores[:, 0] - scores[:, 1])
        return min(abs(float((leads * temperature)[winners == winner].max())) for winner in set(winners.tolist()))

    def _detect(self, regions: Regions, ranking: Ranking, keep: float) -> list[Detection]:
        count = len(regions.vectors)
        known, confidences = np.zeros(count, bool), np.zeros(count)
        rows: Sequence[int] = range(count if regions.certain else 0)
        if ranking.scores.size:
            scores, winners = contenders(ranking.scores, regions.objectness), ranking.indices[:, 0]
            rules = [self._rule(winner, keep, regions.objectness is not None) for winner in winners.tolist()]
            threshold, none, temperature = np.array(rules).T
            known, confidences = scores[:, 0] >= threshold, confidence(scores, none, temperature)
            for row in regions.blank:
                known[row], confidences[row] = False, 0
            if not regions.certain:
                rows = nms(regions.boxes, scores[:, 0], winners, known)
        detections = []
        for row in rows:
            top = self._candidates(ranking.indices[row].tolist(), ranking.scores[row].tolist())
            box = regions.area and Box(*regions.boxes[row].tolist()).placed(regions.area)
            detections.append(Detection(top[0].label if known[row] else None, float(confidences[row]), top, box))
        return detections

    def _rule(self, winner: int, keep: float, with_objectness: bool) -> Rule:
        key = self.table.photos(self.names[winner]), keep, with_objectness
        if key not in self._rules:
            if len(self._rules) > 1000:  # a server's clients may each choose a `keep`
                self._rules.clear()
            self._rules[key] = Rule.of(self.calibration, *key)
        return self._rules[key]

    def _candidates(self, indices: list[int], scores: list[float]) -> tuple[Candidate, ...]:
        """Names settle a tie, so that the order of enrolment does not."""
        names = self.names
        ranked = sorted([(-score, names[index]) for index, score in zip(indices, scores, strict=True)])
        return tuple([Candidate(name, -score) for score, name in ranked])
