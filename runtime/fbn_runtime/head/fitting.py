"""Fitting the head in closed form, by rehearsing enrolment on held-out photos and classes."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import NormalDist
from typing import NamedTuple, TypeVar

import numpy as np

from fbn_runtime.console import Progress, quietly
from fbn_runtime.data.images import ImageSource
from fbn_runtime.data.views import Embed, embed_views
from fbn_runtime.errors import FbnError
from fbn_runtime.head.base import BaseStatistics
from fbn_runtime.head.calibration import NO_THRESHOLD, SHARES, Calibration
from fbn_runtime.head.looks import without_near_copies
from fbn_runtime.head.open_set import NONE_OF_THESE, confidence
from fbn_runtime.head.prototypes import Prototype, Table
from fbn_runtime.head.whitening import Whitening
from fbn_runtime.preprocessing import Preprocessing

T = TypeVar("T")

FOLDS = 3
SHOTS = (1, 2, 5, 20)  # the enrolments that are rehearsed
DRAWS = 8  # of the shots of each
CLIP_GAP = 12  # one photo in so many is left out on each side of the held ones, as neighbours share a clip
CENTRED_CLASSES = 9  # the mean of fewer holds much of each one's own signal, so only a share of it is taken away

# From the scores of held-out photos to thresholds.
FAMILIARITY = 0.5  # deviations by which a trained network scores its own classes above truly new ones
ENOUGH = 100  # photos from which on their quantiles are taken as they are; fewer lean on a normal curve
PRIOR_SPREAD = 0.3  # a guess at that curve's deviation, as a share of the mean score's distance from 1
PRIOR_PHOTOS = 2  # the guess weighs as so many photos, or two like scores would give a curve with no width
LEAST_DISTANCE = 0.02  # from 1, since a mean score can reach it
TAIL_PHOTOS = 3  # n photos widen the tails by this / n, as Student's t does for a deviation that is estimated

# From the same scores to a temperature.
LOGITS_A_DEVIATION = 2  # where the search is centred, so that it suits scores of any spread
LOG_FACTORS = np.linspace(-2, 2, 41)  # by which it departs from there
TEMPERATURE_PRIOR = 0.1  # on the squared factor; without it, photos that are all right would ask for certainty
UNFITTED_TEMPERATURE = 8.0  # with nothing held out: mild, so that a lead of 0.25 is about 88% sure


class Allowance(NamedTuple):
    """The most photos that the head is fitted to. Each class keeps ten, however many classes there are."""

    a_class: int
    in_all: int

    def for_each_of(self, classes: int) -> int:
        return int(np.clip(self.in_all // classes, 10, self.a_class))


PRETRAINED = Allowance(100, 10_000)  # embedding them is most of an export's time
TRAINED = Allowance(500, 30_000)  # a small part of a run's, and a varied class's mean is still noisy at 100


class _Trial(NamedTuple):
    """Held-out queries: ranked `scores` (N, K), whether the first is `right`, and which `photo` each was."""

    scores: np.ndarray
    right: np.ndarray
    photo: np.ndarray


def fit_base(
    embed: Embed,
    preprocessing: Preprocessing,
    classes: Mapping[str, Sequence[ImageSource]],
    unseen: Mapping[str, Sequence[ImageSource]] | None = None,
    progress: Progress = quietly,
    correction: float = 1.0,
    allowance: Allowance = PRETRAINED,
) -> BaseStatistics:
    """Embed a bounded sample of each class and fit the head to it.

    A network that was trained on `classes` scores them too well, so give it `unseen` photos of them too.
    `correction` is the share of the shot-count correction to apply; less of it favours classes of many photos.
    """
    most = allowance.for_each_of(len(classes))
    vectors, queries = [], []
    for name, sources in progress(classes.items(), "Embedding the base classes", len(classes)):
        pixels, _ = preprocessing.read_all(spread(sources, most))
        if not len(pixels):
            raise FbnError(f"The class {name!r} has no usable image. Mend or remove its folder.")
        vectors.append(embed_views(embed, pixels, preprocessing.views))
        pixels, _ = preprocessing.read_all(spread((unseen or {}).get(name, ()), most))
        queries.append(embed(pixels) if len(pixels) else vectors[-1][:0, 0])

    calibration = calibrate(vectors, vectors[0].shape[-1], queries if any(map(len, queries)) else None, correction)
    means, photos = zip(*(Prototype.of(calibration.whitening(group)) for group in vectors), strict=True)
    return BaseStatistics(tuple(classes), np.stack(means), np.array(photos), calibration)


def spread(items: Sequence[T], most: int) -> list[T]:
    """At most so many, evenly spaced."""
    return [items[index] for index in np.linspace(0, len(items) - 1, min(len(items), most)).round().astype(int)]


def calibrate(
    classes: Sequence[np.ndarray], width: int, unseen: Sequence[np.ndarray] | None = None, correction: float = 1.0
) -> Calibration:
    """From each class's (photos, views, D) in file order, and perhaps its `unseen` (photos, D)."""
    centring = min((len(classes) - 1) / (CENTRED_CLASSES - 1), 1)
    trials: dict[int, list[_Trial]] = {}
    for fold in range(FOLDS):
        for shots, trial in _rehearse(classes, width, centring, correction, unseen, fold):
            trials.setdefault(shots, []).append(trial)

    levels = sorted(trials)
    fitted = [_fit_level(trials[shots], 0 if unseen is None else FAMILIARITY) for shots in levels]
    if not fitted:
        levels, fitted = [1], [(np.full(len(SHARES), NO_THRESHOLD), UNFITTED_TEMPERATURE)]
    quantiles, temperatures = map(np.array, zip(*fitted, strict=True))
    whitening = Whitening.fit(classes, width, centring)
    noise = correction * noise_of([whitening(vectors) for vectors in classes])
    return Calibration(whitening, noise, np.array(levels), quantiles, temperatures)


def calibrate_on_shots(looks: Sequence[np.ndarray], width: int) -> Calibration:
    """Without base classes, from each look's (shots, views, D).

    Near-copies count as one shot. So do two that are left: they may be the ends of one burst, and would then set a
    threshold that no other view reaches.
    """
    unlike = map(without_near_copies, looks)
    return calibrate([shots if len(shots) > 2 else shots[:1] for shots in unlike], width)


def noise_of(whitened: Sequence[np.ndarray]) -> float:
    """The variance of a photo about its class's mean, from each class's (photos, views, D)."""
    squares = sum(float(vectors.mean(1).var(0).sum()) * len(vectors) for vectors in whitened)
    return squares / max(sum(len(vectors) - 1 for vectors in whitened), 1)


def _rehearse(
    classes: Sequence[np.ndarray],
    width: int,
    centring: float,
    correction: float,
    unseen: Sequence[np.ndarray] | None,
    fold: int,
) -> Iterator[tuple[int, _Trial]]:
    """Hold some photos and some whole classes out of the fit, enrol those classes, and score the photos.

    Yields the queries that classes of each size won.
    """
    kept, queries = list(classes), list(unseen or ())
    if unseen is None:
        for index, vectors in enumerate(classes):
            kept[index], held = _hold_out(vectors, fold)
            queries.append(held[:, 0])
    truth = np.repeat(np.arange(len(classes)), [len(vectors) for vectors in queries])
    if not len(truth):
        return
    new = range(fold, len(classes), FOLDS) if len(classes) > FOLDS else range(0)
    old = [index for index in range(len(classes)) if index not in new]
    whitening = Whitening.fit([kept[index] for index in old], width, centring)
    kept, whitened = [whitening(vectors) for vectors in kept], whitening(np.concatenate(queries))
    table = Table(correction * noise_of([kept[index] for index in old]), width)
    for index, vectors in enumerate(kept):
        table.put(str(index), Prototype.of(vectors))
    photos = np.arange(len(truth)) * FOLDS + (fold if unseen is None else 0)

    def won_by(winners: Sequence[int]) -> _Trial:
        indices, scores = table.rank(whitened)
        won = np.isin(indices[:, 0], winners)
        return _Trial(scores[won], (indices[:, 0] == truth)[won], photos[won])

    usual = int(np.median([len(vectors) for vectors in classes]))
    yield usual, won_by(range(len(classes)))
    random = np.random.default_rng(fold)
    enrolled = new or range(fold, len(classes), FOLDS)
    for shots in (shots for shots in SHOTS if shots < usual):
        for _ in range(DRAWS):
            for index in enrolled:
                table.put(str(index), Prototype.of(kept[index][random.permutation(len(kept[index]))[:shots]]))
            if len((trial := won_by(enrolled)).right):
                yield shots, trial


def _hold_out(vectors: np.ndarray, fold: int) -> tuple[np.ndarray, np.ndarray]:
    """The photos kept and those held."""
    count = len(vectors)
    start, stop = (count * fold // FOLDS, count * (fold + 1) // FOLDS) if count > 1 else (0, 0)
    gap = count // CLIP_GAP
    return np.concatenate([vectors[: max(start - gap, 0)], vectors[stop + gap :]]), vectors[start:stop]


def _fit_level(trials: Sequence[_Trial], discount: float) -> tuple[np.ndarray, float]:
    """The quantiles of the winning scores less `discount` deviations, and the temperature that suits them."""
    scores, right, photos = map(np.concatenate, zip(*trials, strict=True))
    top, count = scores[:, 0], len(np.unique(photos))
    # A few scores say little of a tail. Lean on a normal curve, as wide as its own uncertainty makes it.
    guess = PRIOR_SPREAD * max(1 - top.mean(), LEAST_DISTANCE)
    width = np.sqrt((count * top.var() + PRIOR_PHOTOS * guess**2) / (count - 1 + PRIOR_PHOTOS))
    deviations = np.array([NormalDist().inv_cdf(share) for share in SHARES])
    normal = top.mean() + width * ((1 + TAIL_PHOTOS / count) * deviations - discount)
    # The best of many classes never scores very low, so a tail can be too short to step that far down.
    by_rank = np.quantile(top, [NormalDist().cdf(each - discount) for each in deviations])
    observed = np.maximum(np.quantile(top, SHARES) - discount * width, by_rank)
    trust = min(count / ENOUGH, 1) ** 2
    quantiles = trust * observed + (1 - trust) * normal

    temperatures = LOGITS_A_DEVIATION / width * np.exp(LOG_FACTORS)
    none = np.full(len(top), np.interp(1 - NONE_OF_THESE, SHARES, quantiles))
    confidences = np.stack([confidence(scores, none, temperature) for temperature in temperatures])
    loss = count * np.square(confidences - right).mean(1) + TEMPERATURE_PRIOR * LOG_FACTORS**2  # Brier's score
    return quantiles, float(temperatures[loss.argmin()])
