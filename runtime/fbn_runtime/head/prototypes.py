"""A class as the mean of its photos, and a table of classes to rank queries against."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fbn_runtime.head.whitening import dot_rows

TOP = 5
LENGTH_FLOOR = 0.3  # of the squared length; without it, a class of clashing shots captures every query


class Prototype(NamedTuple):
    """The `mean` (D,) of so many whitened photos."""

    mean: np.ndarray
    photos: int

    @classmethod
    def of(cls, whitened: np.ndarray) -> "Prototype":
        """From (photos, views, D)."""
        return cls(whitened.mean((0, 1)), len(whitened))

    @classmethod
    def merge(cls, parts: Sequence["Prototype"]) -> "Prototype":
        if len(parts) == 1:
            return parts[0]
        photos = sum(part.photos for part in parts)
        return cls(np.sum([part.mean * part.photos for part in parts], 0) / photos, photos)

    def row(self, noise: float) -> np.ndarray:
        """The mean over the length that endless photos would give it: n of them add noise / n to its square."""
        square = float(np.square(self.mean).sum())
        return self.mean / max(square - noise / self.photos, LENGTH_FLOOR * square, 1e-12) ** 0.5


class Ranking(NamedTuple):
    """For each query, the best few classes first: `indices` into the table, and `scores`. Both (N, K)."""

    indices: np.ndarray
    scores: np.ndarray


class Table:
    """Adding or dropping a class takes the same time however many there are, and leaves the rest alone."""

    def __init__(self, noise: float, width: int) -> None:
        self.names: list[str] = []
        self._noise = noise
        self._index: dict[str, int] = {}
        self._photos = np.empty(0, np.int64)
        self._rows = np.empty((0, width), np.float32)

    def __contains__(self, name: str) -> bool:
        return name in self._index

    @property
    def is_large(self) -> bool:
        return len(self.names) > 2000

    def row(self, name: str) -> np.ndarray:
        return self._rows[self._index[name]]

    def photos(self, name: str) -> int:
        return int(self._photos[self._index[name]])

    def put(self, name: str, prototype: Prototype) -> None:
        index = self._index.setdefault(name, len(self.names))
        if index == len(self.names):
            self.names.append(name)
        if index == len(self._rows):
            self._photos, self._rows = _grown(self._photos), _grown(self._rows)
        self._photos[index], self._rows[index] = prototype.photos, prototype.row(self._noise)

    def drop(self, name: str) -> None:
        if name not in self._index:
            return
        index, last = self._index.pop(name), self.names.pop()
        if last != name:
            self.names[index], self._index[last] = last, index
            self._photos[index], self._rows[index] = (
                self._photos[len(self.names)],
                self._rows[len(self.names)],
            )

    def rank(self, queries: np.ndarray) -> Ranking:
        """The best `TOP` classes for whitened (N, D)."""
        indices = _largest(dot_rows(queries, self._rows[: len(self.names)], self.is_large))
        # Scored again, since the last bit of a matrix product depends on where a class sits in the table.
        scores = np.einsum("nkd,nd->nk", self._rows[indices], queries)
        order = np.arange(len(queries))[:, None], (-scores).argsort(1)
        return Ranking(indices[order], scores[order])


def _largest(products: np.ndarray) -> np.ndarray:
    """The columns of each row's `TOP` largest. It spoils `products`."""
    if products.size < 500:  # where NumPy's calls cost more than their work
        return (-products).argsort(1, "stable")[:, :TOP]
    each, indices = np.arange(len(products)), np.empty((len(products), min(TOP, products.shape[1])), np.intp)
    for place in range(indices.shape[1]):  # quicker than argpartition for so few
        indices[:, place] = best = products.argmax(1)
        products[each, best] = -np.inf
    return indices


def _grown(column: np.ndarray) -> np.ndarray:
    grown = np.empty((2 * len(column) + 16, *column.shape[1:]), column.dtype)
    grown[: len(column)] = column
    return grown
