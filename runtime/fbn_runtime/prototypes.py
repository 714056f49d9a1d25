"""A class as the mean of its photos, and a table of classes to rank queries against."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fbn_runtime.views import POSES

SHORTLIST = 8
LENGTH_FLOOR = 0.3  # of the squared length; without it, a class of clashing shots captures every query


class Prototype(NamedTuple):
    """`mean` (poses, D) of so many whitened photos."""

    mean: np.ndarray
    photos: int

    @classmethod
    def of(cls, whitened: np.ndarray) -> "Prototype":
        """From (photos, views, D)."""
        return cls(POSES @ whitened.mean(0), len(whitened))

    @classmethod
    def merge(cls, parts: Iterable["Prototype"]) -> "Prototype":
        first, *others = parts
        if not others:
            return first
        photos = first.photos + sum(part.photos for part in others)
        return cls(
            sum((part.mean * part.photos for part in others), first.mean * first.photos) / photos, photos
        )

    def rows(self, noise: np.ndarray) -> np.ndarray:
        """The means over the lengths that they would have with endless photos, as noise adds noise / n."""
        square = np.square(self.mean).sum(-1)
        length = np.sqrt(np.maximum(square - noise / self.photos, LENGTH_FLOOR * square + 1e-12))
        return self.mean / length[:, None]


class Ranking(NamedTuple):
    """For each query, the best few classes first: `indices` into the table, and `scores`. Both (N, K)."""

    indices: np.ndarray
    scores: np.ndarray


class Table:
    """Adding or dropping a class takes the same time however many there are, and leaves the rest alone."""

    def __init__(self, noise: np.ndarray, width: int) -> None:
        self.names: list[str] = []
        self._noise = noise
        self._index: dict[str, int] = {}
        self._photos = np.empty(0, np.int64)
        self._rows = np.empty((0, len(POSES), width), np.float32)
        self._blends = np.empty((0, width), np.float32)

    def __contains__(self, name: str) -> bool:
        return name in self._index

    def photos(self, indices: np.ndarray) -> np.ndarray:
        return self._photos[indices]

    def put(self, name: str, prototype: Prototype) -> None:
        index = self._index.setdefault(name, len(self.names))
        if index == len(self.names):
            self.names.append(name)
        if index == len(self._photos):
            self._photos, self._rows, self._blends = map(_grown, (self._photos, self._rows, self._blends))
        self._photos[index] = prototype.photos
        self._rows[index] = rows = prototype.rows(self._noise)
        self._blends[index] = rows.mean(0)

    def drop(self, name: str) -> None:
        if name not in self._index:
            return
        index, last = self._index.pop(name), self.names.pop()
        if last != name:
            self.names[index], self._index[last] = last, index
            for column in (self._photos, self._rows, self._blends):
                column[index] = column[len(self.names)]

    def rank(self, queries: np.ndarray) -> Ranking:
        """Shortlist whitened (N, D) by one matrix product, then score those classes in their better pose.

        A score does not depend on where its class sits in the table, to the last bit.
        """
        rough = queries @ self._blends[: len(self.names)].T
        each = np.arange(len(queries))
        indices = np.empty((len(queries), min(SHORTLIST, len(self.names))), np.intp)
        for place in range(indices.shape[1]):  # quicker than argpartition for so few
            indices[:, place] = best = rough.argmax(1)
            rough[each, best] = -np.inf
        scores = np.einsum("nkpd,nd->nkp", self._rows[indices], queries).max(2)
        order = np.argsort(-scores, axis=1)
        return Ranking(indices[each[:, None], order], scores[each[:, None], order])


def _grown(column: np.ndarray) -> np.ndarray:
    grown = np.empty((2 * len(column) + 16, *column.shape[1:]), column.dtype)
    grown[: len(column)] = column
    return grown
