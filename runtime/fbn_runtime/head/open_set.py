"""The rule for unknown: a region gets its best class's label if its score reaches a threshold."""

import math
from typing import NamedTuple

import numpy as np

from fbn_runtime.head.calibration import Calibration

KEEP = 0.95  # the share of known objects that get a label: the usual operating point of open-set recognition
DETECTOR_KEEP = 0.6  # so a box gets one from a confidence of 0.4
NONE_OF_THESE = 0.99  # it scores what this share of known objects reach, so it hardly costs them any confidence
OBJECTNESS_WEIGHT = 0.4  # beside the best class's score; chosen on the validation split of Aquarium
MAX_LOGIT = 50  # a confidence is nil long before, and `exp` overflows not far after


class Rule(NamedTuple):
    """The least score that gets a label, the score of "none of these", and the softmax's temperature."""

    threshold: float
    none: float
    temperature: float

    @classmethod
    def of(cls, calibration: Calibration, shots: int, keep: float, with_objectness: bool) -> "Rule":
        """For a winner of so many photos.

        Scores with objectness were calibrated against background, which has one level, at which a box is right
        half of the time. It tells nothing of the share kept, so the threshold is where confidence is 1 − `keep`.
        """
        none, temperature = calibration.threshold(shots, NONE_OF_THESE), calibration.temperature(shots)
        if keep == 1:
            return cls(-math.inf, none, temperature)
        if with_objectness:
            return cls(none + math.log(1 / keep - 1) / temperature, none, temperature)
        return cls(calibration.threshold(shots, keep), none, temperature)


def contenders(scores: np.ndarray, objectness: np.ndarray | None) -> np.ndarray:
    """What competes with "none of these": the ranked `scores` (N, K), or the best plus its objectness (N, 1)."""
    return scores if objectness is None else scores[:, :1] + OBJECTNESS_WEIGHT * objectness[:, None]


def confidence(scores: np.ndarray, none: np.ndarray | float, temperature: np.ndarray | float) -> np.ndarray:
    """(N,): the first place's share of a softmax over `scores` (N, K) and `none`. For one score, that is a sigmoid."""
    logits = np.empty((len(scores), scores.shape[1] + 1))
    logits[:, :-1], logits[:, -1] = scores, none
    return 1 / np.exp(np.minimum((logits.T - logits[:, 0]) * temperature, MAX_LOGIT)).sum(0)
