"""A class's shots as one or more looks, such as by day and by night, each with what the rule for unknown needs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fbn_runtime.head.base import BaseStatistics
from fbn_runtime.head.prototypes import Prototype
from fbn_runtime.head.reference import Reference
from fbn_runtime.head.whitening import Whitening, compress, unit

MAX_LOOKS = 8
ALIKE = 4.5  # deviations of the reference; two groups of shots whose means are less alike are two looks
SPLIT_STEPS = 5  # of 2-means, which has settled by then
# Shots are far from some photos at so many times those photos' own mean squared distance from their centre, as it
# stands or once it is whitened.
FAR, FAR_WHITENED = 1.5, 1.3
NEAR_COPY = (
    1.5  # squared distance, as a multiple of `_view_variance`; a burst's lie under 1.2, and other photos' over 2
)
VIEWS_SHARE = 0.4  # a photo's six views vary by about this share of what a class's photos do
USUAL_VARIANCE = 0.3  # of a class's photos, for a model with neither views nor base classes to tell
MIRROR = 8.0  # six views vary so many times more than a photo and its mirror image alone
VIEW_WEIGHTS = np.array([2, 2, 1, 1, 1, 1], np.float32)  # in a look's direction, as most queries are upright
CHUNK = 64  # shots that are transformed at once, so that a large class takes little more memory than its vectors
COUNTED = 20  # shots of a look that are searched for near-copies; no threshold tells more from that many

# The radius of a look that is far from all that the model knows, as a multiple of its own spread in 1 − cosine.
RADIUS_OF_VIEWS = 4.5  # for one or two shots, from the spread of each one's views: it keeps about half
RADIUS, RADIUS_OF_FEW = 1.35, 3.0  # for n shots, from their spread: the first plus the second / n^1.5 keeps about 85%
BASE_SHARE = 0.5  # of the way to the base photos, at most: a network that knows only those may lump all else
LEAST_RADIUS = 0.01  # a network may give all views one vector


class Look(NamedTuple):
    """`prototype` is in the head's whitened space, and the unit-length `direction` (D,) in that of `Space`.

    `shots` leaves out near-copies. `radius` is the most that 1 − cosine with `direction` may be, or 0 for no limit.
    """

    prototype: Prototype
    direction: np.ndarray
    shots: int
    radius: float = 0.0

    def packed(self) -> np.ndarray:
        return np.concatenate([self.prototype.mean, self.direction, [self.prototype.photos, self.shots, self.radius]])

    @staticmethod
    def packed_length(width: int) -> int:
        return 2 * width + 3

    @classmethod
    def unpacked(cls, values: np.ndarray) -> "Look":
        (photos, shots, radius), width = values[-3:].tolist(), len(values) // 2 - 1
        return cls(Prototype(values[:width], int(photos)), values[width:-3], int(shots), radius)


class Space:
    """Where a query is compared with looks: the reference's space, or without one that of the embeddings."""

    def __init__(self, reference: Reference | None = None, base: BaseStatistics | None = None) -> None:
        self.reference, self.base = reference, base
        self._base_means: np.ndarray
        self._base_means, self._base_length = base.unwhitened() if base else (np.empty(0), 0.0)
        within = 1 - float(np.square(self._base_means).sum(1).mean()) if base else USUAL_VARIANCE
        self._as_if_views = VIEWS_SHARE * within

    def __call__(self, embeddings: np.ndarray) -> np.ndarray:
        return self.reference(embeddings) if self.reference else embeddings

    def split(self, vectors: np.ndarray) -> list[np.ndarray]:
        """A class's (shots, views, D) as its looks, the largest first. Only a reference can say what is unlike."""
        if not self.reference:
            return [vectors]
        looks: list[np.ndarray] = []
        placed = np.concatenate([self(chunk).mean(1) for chunk in chunks_of(vectors)])
        waiting = [np.arange(len(vectors))]
        while waiting:
            rows = waiting.pop(0)
            side = _bisect(placed[rows])
            parts = [rows[side], rows[~side]]
            has_room = len(looks) + len(waiting) + 2 <= MAX_LOOKS
            if has_room and all(map(len, parts)) and not self._alike(*(placed[part].sum(0) for part in parts)):
                waiting += parts
            else:
                looks.append(rows)
        # The base's whitening already allows for the ways that classes of its own kind vary.
        if len(looks) == 1 or (
            self.base and not any(self._is_far_from_base(vectors[rows[:COUNTED], 0]) for rows in looks)
        ):
            return [vectors]
        return [vectors[rows] for rows in sorted(looks, key=len, reverse=True)]

    def look(self, vectors: np.ndarray, whitening: Whitening) -> Look:
        """Of (shots, views, D)."""
        unlike, chunks = self.unlike(vectors), chunks_of(vectors)
        direction = unit(VIEW_WEIGHTS[: vectors.shape[1]] @ sum(self(chunk).sum(0) for chunk in chunks))
        radius = self._radius(self(unlike), direction) if self.is_far(vectors) else 0.0
        prototype = Prototype.merge([Prototype.of(whitening(chunk)) for chunk in chunks])
        return Look(prototype, direction, len(unlike), float(np.float32(radius)))

    def unlike(self, vectors: np.ndarray) -> np.ndarray:
        """Up to `COUNTED` of (shots, views, D), without near-copies."""
        return without_near_copies(vectors[:COUNTED], self._as_if_views)

    def base_looks(self) -> dict[str, Look]:
        if not (base := self.base):
            return {}
        directions = self.reference.place(self._base_means) if self.reference else unit(self._base_means)
        return {
            name: Look(prototype, direction, min(prototype.photos, COUNTED))
            for (name, prototype), direction in zip(base.prototypes().items(), directions, strict=True)
        }

    def join(self, bases: Sequence[Look], enrolled: Sequence[Look]) -> list[Look]:
        """A class's looks. Each joins the first of its base classes that it is like, weighed by its photos."""
        joined: list[Look] = []
        anchors = 0  # how many of `joined` hold a base class
        for number, look in enumerate((*bases, *enrolled)):
            alike = [self._alike(base.direction, look.direction) for base in joined[:anchors]]
            if any(alike):
                pair = joined[place := alike.index(True)], look
                direction = unit(np.sum([each.direction * each.prototype.photos for each in pair], 0))
                joined[place] = Look(Prototype.merge([each.prototype for each in pair]), direction, pair[0].shots)
            else:
                joined.append(look)
                anchors += number < len(bases)
        return joined

    def is_far(self, vectors: np.ndarray) -> bool:
        """Whether (shots, views, D) lie far from the reference's photos and the base photos, or there are neither."""
        upright, reference = vectors[:COUNTED, 0], self.reference
        if reference and not _is_far(compress(upright, reference.power), reference.centre):
            return False
        if not self.base:
            return True
        mahalanobis = np.median(np.square(self.base.calibration.whitening.unscaled(upright)).sum(1))
        return bool(mahalanobis > FAR_WHITENED * self._base_length**2) or self._is_far_from_base(upright)

    def _is_far_from_base(self, shots: np.ndarray) -> bool:
        assert self.base
        return _is_far(compress(shots, self.base.calibration.whitening.power), self._base_means.mean(0))

    def _radius(self, placed: np.ndarray, direction: np.ndarray) -> float:
        """From (shots, views, D). The median shot decides, so that an odd one cannot; of two, neither may."""
        if len(placed) < 3:
            radius = RADIUS_OF_VIEWS * _view_variance(placed, self._as_if_views) / 2  # 1 − cosine is half a square
        else:
            radius = (RADIUS + RADIUS_OF_FEW / len(placed) ** 1.5) * np.median(1 - (placed @ direction).mean(1))
        if self.base and not self.reference:
            radius = min(radius, BASE_SHARE * (1 - unit(self._base_means.mean(0)) @ direction))
        return max(float(radius), LEAST_RADIUS)

    def _alike(self, one: np.ndarray, other: np.ndarray) -> bool:
        return not self.reference or bool(unit(one) @ unit(other) >= np.tanh(ALIKE * self.reference.deviation))


def without_near_copies(vectors: np.ndarray, as_if_views: float = VIEWS_SHARE * USUAL_VARIANCE) -> np.ndarray:
    """Of (photos, views, D). Near-copies would pass for proof that the class hardly varies."""
    limit = NEAR_COPY * _view_variance(vectors, as_if_views)
    kept = [0]
    for index in range(1, len(vectors)):
        if np.square(vectors[kept] - vectors[index]).sum(-1).mean(-1).min() >= limit:
            kept.append(index)
    return vectors[kept]


def _is_far(shots: np.ndarray, mean: np.ndarray) -> bool:
    """Of (N, D), from unit-length vectors with that `mean`."""
    return bool(np.median(np.square(shots - mean).sum(1)) > FAR * (1 - mean @ mean))


def chunks_of(vectors: np.ndarray) -> list[np.ndarray]:
    return np.split(vectors, range(CHUNK, len(vectors), CHUNK))


def _view_variance(vectors: np.ndarray, as_if_views: float) -> float:
    """That of a photo's own views in (photos, views, D), or what it would be with all six."""
    if vectors.shape[1] == 1:
        return as_if_views
    return float(vectors.var(1).sum(-1).mean()) * (1 if vectors.shape[1] > 2 else MIRROR)


def _bisect(points: np.ndarray) -> np.ndarray:
    """Which of (N, D) spherical 2-means puts with the point that is least like the rest."""
    side = np.arange(len(points)) == (unit(points) @ points.sum(0)).argmin()
    for _ in range(SPLIT_STEPS):
        side = points @ (unit(points[side].sum(0)) - unit(points[~side].sum(0))) > 0
    return side
