"""A class as the mean of its photos, and a table of classes to rank queries against."""

import itertools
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
    """For each query, the best few classes first: `indices` of their best rows, and `scores`. Both (N, K)."""

    indices: np.ndarray
    scores: np.ndarray


class Table:
    """A row for each prototype, of which a class may have several. `names` has the class of each row.

    Adding or dropping a class takes the same time however many there are, and leaves the rest alone.
    """

    def __init__(self, noise: float, width: int) -> None:
        self.names: list[str] = []
        self.classes: dict[str, list[int]] = {}  # the rows of each
        self._noise, self._serials = noise, itertools.count()
        self._owners = np.empty(0, np.int64)  # equal for the rows of one class
        self._photos = np.empty(0, np.int64)
        self._rows = np.empty((0, width), np.float32)

    def __contains__(self, name: str) -> bool:
        return name in self.classes

    @property
    def is_large(self) -> bool:
        return len(self.names) > 2000

    def row(self, name: str) -> np.ndarray:
        """That of the class's first prototype."""
        return self._rows[self.classes[name][0]]

    def rows(self, name: str) -> np.ndarray:
        return self._rows[self.classes[name]]

    def photos(self, index: int) -> int:
        return int(self._photos[index])

    def put(self, name: str, *prototypes: Prototype) -> None:
        """A class that keeps its number of prototypes keeps its rows."""
        if len(self.classes.get(name, ())) != len(prototypes):
            self.drop(name)
            self.classes[name] = list(range(len(self.names), len(self.names) + len(prototypes)))
            self.names += [name] * len(prototypes)
        while len(self._rows) < len(self.names):
            self._owners, self._photos, self._rows = _grown(self._owners), _grown(self._photos), _grown(self._rows)
        self._owners[self.classes[name]] = next(self._serials)
        for index, prototype in zip(self.classes[name], prototypes, strict=True):
            self._photos[index], self._rows[index] = prototype.photos, prototype.row(self._noise)

    def drop(self, name: str) -> None:
        for index in sorted(self.classes.pop(name, ()), reverse=True):  # the last row takes each one's place
            moved, last = self.names.pop(), len(self.names)
            if index != last:
                self.names[index], rows = moved, self.classes[moved]
                rows[rows.index(last)] = index
                for column in (self._owners, self._photos, self._rows):
                    column[index] = column[last]

    def rank(self, queries: np.ndarray) -> Ranking:
        """The best `TOP` classes for whitened (N, D)."""
        indices = self._best(dot_rows(queries, self._rows[: len(self.names)], self.is_large))
        # Scored again, since the last bit of a matrix product depends on where a class sits in the table.
        scores = np.einsum("nkd,nd->nk", self._rows[indices], queries)
        order = np.arange(len(queries))[:, None], (-scores).argsort(1)
        return Ranking(indices[order], scores[order])

    def _best(self, products: np.ndarray) -> np.ndarray:
        """The best row of each of the `TOP` best classes. It spoils `products`."""
        has_siblings = len(self.classes) < len(self.names)
        if products.size < 500 and not has_siblings:  # where NumPy's calls cost more than their work
            return (-products).argsort(1, "stable")[:, :TOP]
        each, indices = np.arange(len(products)), np.empty((len(products), min(TOP, len(self.classes))), np.intp)
        for place in range(indices.shape[1]):  # quicker than argpartition for so few
            indices[:, place] = best = products.argmax(1)
            products[each, best] = -np.inf
            if has_siblings:
                products[self._owners[best, None] == self._owners[: len(self.names)]] = -np.inf
        return indices


def _grown(column: np.ndarray) -> np.ndarray:
    grown = np.empty((2 * len(column) + 16, *column.shape[1:]), column.dtype)
    grown[: len(column)] = column
    return grown
