"""Class folders as labelled pixels."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from fbn_runtime.console import Progress, quietly
from fbn_runtime.data.views import Embed
from fbn_runtime.head.base import BaseStatistics
from fbn_runtime.head.fitting import TRAINED, fit_base
from fbn_runtime.preprocessing import Preprocessing
from fbn_training.data.pixels import Pixels
from fbn_training.distributed import ONE_PROCESS, World
from fbn_training.recipe import Recipe
from fbn_training.tensor_file import digest

MAX_HELD_OUT = 50  # a class; more adds little to a threshold, and is better spent on training


@dataclass(frozen=True)
class Photos:
    """`pixels` is uint8 (N, size, size, 3) and `labels` (N,) indexes `names`. Rows are in file order."""

    names: tuple[str, ...]
    paths: tuple[Path, ...]
    pixels: Pixels
    labels: np.ndarray

    @classmethod
    def read(
        cls,
        classes: Mapping[str, Sequence[Path]],
        preprocessing: Preprocessing,
        progress: Progress = quietly,
        world: World = ONE_PROCESS,
    ) -> "Photos":
        """Unreadable files, and classes that have no other, are named in the log and left out."""
        name_of = {path: name for name, paths in classes.items() for path in paths}
        readable: list[Path] = []

        def images() -> Iterator[np.ndarray]:
            for path, image in preprocessing.read_each(list(name_of), progress):
                readable.append(path)
                yield image

        pixels = Pixels.store(images(), preprocessing.size, world)
        paths = world.once_per_node(lambda: readable)
        found = dict.fromkeys(name_of[path] for path in paths)
        for name in classes:
            if name not in found:
                logging.getLogger("fbn").warning("Skipped the class %s: it has no readable image.", name)
        label_of = {name: label for label, name in enumerate(found)}
        labels = np.array([label_of[name_of[path]] for path in paths], np.int64)
        return cls(tuple(found), tuple(paths), pixels, labels)

    def __len__(self) -> int:
        return len(self.paths)

    def split(self, share: float) -> tuple["Photos", "Photos"]:
        """The photos to train on, and the last `share` of each class, rounded down.

        A tail, and not a random draw: neighbouring files are often frames of one clip, and a frame whose
        neighbours were trained on says nothing about unseen photos.
        """
        counts = np.bincount(self.labels)
        kept = counts - np.minimum(counts * share, MAX_HELD_OUT).astype(int)
        trained = self._ranks() < kept[self.labels]
        return self._rows(np.flatnonzero(trained)), self._rows(np.flatnonzero(~trained))

    def fit_base(
        self, embed: Embed, preprocessing: Preprocessing, recipe: Recipe, progress: Progress
    ) -> BaseStatistics:
        """For a network that `recipe` trained on these photos. Only those that it held out may set thresholds."""
        trained, held_out = (part.by_class() for part in self.split(recipe.hold_out))
        return fit_base(embed, preprocessing, trained, held_out or None, progress, recipe.shot_correction, TRAINED)

    def sample(self, count: int) -> "Photos":
        """At most `count` photos, shared equally among the classes and drawn from all over each."""
        golden = (self._ranks() * 0.6180339887) % 1  # any run of these from the start is evenly spread
        order = np.lexsort((golden, self.labels))
        return self._rows(np.sort(order[np.argsort(self._ranks(), kind="stable")[:count]]))

    def by_class(self) -> dict[str, list[Path]]:
        """The paths of each class that has any."""
        classes: dict[str, list[Path]] = {}
        for path, label in zip(self.paths, self.labels, strict=True):
            classes.setdefault(self.names[label], []).append(path)
        return classes

    def fingerprint(self) -> str:
        """Changes with what the network sees, and not with where the files are."""
        return digest([self.names, self.pixels.digest()], {"labels": torch.from_numpy(self.labels)})

    def _ranks(self) -> np.ndarray:
        """Each photo's place in its class."""
        return np.arange(len(self)) - np.searchsorted(self.labels, self.labels)

    def _rows(self, rows: np.ndarray) -> "Photos":
        return Photos(self.names, tuple(self.paths[row] for row in rows), self.pixels.subset(rows), self.labels[rows])
