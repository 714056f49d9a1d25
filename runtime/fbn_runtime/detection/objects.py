"""From regions to the objects of a scene, by the same head that names whole photos."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fbn_runtime.data.boxes import Box, nms
from fbn_runtime.detection.regions import Regions
from fbn_runtime.head.classifier import Candidate, Head
from fbn_runtime.head.prototypes import Ranking

KEEP = 0.6  # so a box is reported from a confidence of 0.4
OBJECTNESS_WEIGHT = 0.4  # beside the head's score


class Found(NamedTuple):
    """`confidence` is the chance that `box` overlaps an object of the class `label` by half or more."""

    label: str
    confidence: float
    top: tuple[Candidate, ...]
    box: Box


def find_objects(regions: Regions, head: Head, keep: float = KEEP) -> list[Found]:
    """Those whose confidence is at least 1 − `keep`, the surest first. Boxes are shares of the image."""
    if not head.names:
        return []
    (indices, scores), merit = appraise(regions, head)
    chances = chance(merit, head.calibration.threshold(1, 0.5), head.calibration.temperature(1))
    return [
        Found(top[0].label, float(chances[row]), top, Box(*regions.boxes[row].tolist()))
        for row in nms(regions.boxes, merit, indices[:, 0], chances >= 1 - keep)
        for top in [head.candidates(indices[row].tolist(), scores[row].tolist())]
    ]


def appraise(regions: Regions, head: Head) -> tuple[Ranking, np.ndarray]:
    """Each region's likeliest classes, and its merit (K,) as an object of the first."""
    ranking = head.table.rank(head.calibration.whitening(regions.vectors))
    return ranking, ranking.scores[:, 0] + OBJECTNESS_WEIGHT * regions.objectness


def chance(merit: np.ndarray, even: float, temperature: float) -> np.ndarray:
    """A logistic curve that passes one half at `even`."""
    return 0.5 + 0.5 * np.tanh(temperature * (merit.astype(float) - even) / 2)


def in_pixels(objects: Iterable[Found], area: Box) -> tuple[Found, ...]:
    """With boxes in the photo, of which the network saw `area`."""
    return tuple(found._replace(box=Box(*(round(edge, 1) for edge in found.box.placed(area)))) for found in objects)
