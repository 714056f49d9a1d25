"""The rule for unknown. A region gets its best class's label only if it passes three tests.

- Look-alikes: it scores as most known objects do (`Rule`).
- Strangers: it is more like the class than unrelated photos are (`stranger_margin`).
- "Not this": it is more like the class than like any photo that must get no label (`negative_margin`).
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from statistics import NormalDist, fmean
from typing import NamedTuple

import numpy as np

from fbn_runtime.head.calibration import Calibration
from fbn_runtime.head.looks import Look
from fbn_runtime.head.reference import Reference

KEEP = 0.9  # the share of known objects that get a label; at 0.95, half of their look-alikes do too
CAUTIOUS_KEEP = 0.8  # where there are base classes but no reference, so that only the first test stops a stranger
DETECTOR_KEEP = 0.6  # so a box gets one from a confidence of 0.4
NONE_OF_THESE = 0.99  # it scores what this share of known objects reach, so it hardly costs them any confidence
OBJECTNESS_WEIGHT = 0.4  # beside the best class's score; chosen on the validation split of Aquarium
REJECTED_LOGIT = 2.0  # the most by which a score that is rejected by default may beat "none of these": 88% sure
MAX_LOGIT = 50  # a confidence is nil long before, and `exp` overflows not far after

# The stranger test's threshold at `KEEP`, in deviations: sqrt(ONE_CLASS + PER_LOG_CLASS · ln classes), as the best of
# many normal scores grows, plus up to MANY_SHOTS, since a mean of many is more like everything. About 6% then pass.
ONE_CLASS, PER_LOG_CLASS, MANY_SHOTS = 12.5, 8.5, 1.05
PER_RADIUS = 8.0  # deviations that a look's radius counts as
KNOWN_DEVIATION = 2.0  # that of known objects' scores, in the same unit: how far `keep` moves the threshold
NEGATIVE_ODDS = 25.0  # log odds for each unit of cosine by which a class beats the nearest "not this" photo
TIE = 0.1  # of the distance to that photo goes to the class, since the nearest of many is often near by chance

# What `fbn-bench unknown` gives with `fast` at `KEEP`, over both halves of the everyday objects.
KEPT_OF_SHOTS, KEPT_IN_RADIUS = (0.8, 0.85, KEEP), (0.45, 0.5, 0.75)  # for 1 shot, 2, and more
ADMITTED, ADMITTED_PER_LOG_CLASS = 0.055, 0.018


class Expectation(NamedTuple):
    """Roughly what shares of `known` objects and of unrelated ones get a label. Only a reference tells `strangers`."""

    known: float
    strangers: float | None

    def __str__(self) -> str:
        known = f"Expect a label on about {5 * round(20 * self.known)}% of known objects"
        if self.strangers is None:
            return f"{known}. This model cannot say how many unrelated ones get one: export it with --strangers DIR."
        return f"{known} and {self.strangers:.0%} of unrelated ones. Look-alikes get one more often."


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
        doubt = calibration.threshold(shots, max(keep, CAUTIOUS_KEEP)) - REJECTED_LOGIT / temperature
        return cls(calibration.threshold(shots, keep), max(none, doubt), temperature)


def stranger_margin(cosine: float, look: Look, reference: Reference | None, classes: int, floor: float) -> float:
    """By how many deviations a query with that `cosine` to the look passes at `KEEP`. It is also the log odds.

    The threshold is no lower than the cosine `floor`.
    """
    margin = PER_RADIUS * (1 - (1 - cosine) / look.radius) if look.radius else math.inf
    if not reference:
        return margin
    threshold = math.sqrt(ONE_CLASS + PER_LOG_CLASS * math.log(classes)) + MANY_SHOTS * (1 - 1 / look.shots)
    return min(margin, _fisher(cosine, reference) - max(threshold, _fisher(floor, reference)))


def _fisher(cosine: float, reference: Reference) -> float:
    """Fisher's z, in deviations, so that no threshold lies beyond a cosine of 1."""
    return math.atanh(min(max(cosine, -0.999), 0.999)) / reference.deviation


def negative_margin(to_class: np.ndarray, to_negative: np.ndarray) -> np.ndarray:
    """The log odds of a class over the nearest "not this" photo, from the query's likeness to each."""
    return NEGATIVE_ODDS * (to_class - to_negative + TIE * (1 - to_negative))


@lru_cache
def least_margin(keep: float) -> float:
    return KNOWN_DEVIATION * (NormalDist().inv_cdf(KEEP) - NormalDist().inv_cdf(keep))


def default_keep(*, finds_boxes: bool, has_reference: bool, has_base: bool) -> float:
    return DETECTOR_KEEP if finds_boxes else CAUTIOUS_KEEP if has_base and not has_reference else KEEP


def expect(keep: float, looks: Sequence[Look], classes: int, has_reference: bool) -> Expectation:
    """For a gallery whose classes have these main `looks`. `classes` is as for `stranger_margin`."""
    if keep == 1:
        return Expectation(1.0, 1.0)
    shares = [
        (KEPT_IN_RADIUS if look.radius else KEPT_OF_SHOTS)[min(look.shots, len(KEPT_OF_SHOTS)) - 1] for look in looks
    ]
    known = NormalDist().cdf(NormalDist().inv_cdf(fmean(shares or [KEEP])) - least_margin(keep) / KNOWN_DEVIATION)
    admitted = ADMITTED + ADMITTED_PER_LOG_CLASS * math.log(classes)
    odds = admitted / (1 - admitted) * math.exp(-least_margin(keep))
    return Expectation(known, odds / (1 + odds) if has_reference else None)


def contenders(scores: np.ndarray, objectness: np.ndarray | None) -> np.ndarray:
    """What competes with "none of these": the ranked `scores` (N, K), or the best plus its objectness (N, 1)."""
    return scores if objectness is None else scores[:, :1] + OBJECTNESS_WEIGHT * objectness[:, None]


def confidence(
    scores: np.ndarray, none: np.ndarray | float, temperature: np.ndarray | float, odds: np.ndarray | float = 0.0
) -> np.ndarray:
    """(N,): the first place's share of a softmax over `scores` (N, K) and `none`. For one score, that is a sigmoid.

    `odds` (N,) against it, from the other tests, join the denominator.
    """
    logits = np.empty((len(scores), scores.shape[1] + 1))
    logits[:, :-1], logits[:, -1] = scores, none
    return 1 / (np.exp(np.minimum((logits.T - logits[:, 0]) * temperature, MAX_LOGIT)).sum(0) + odds)
