"""Our rule in a real gallery, and two plain ones on the same network's embeddings of the upright photos."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Protocol

import numpy as np

from fbn_benchmarks.fscil.protocol import Classes
from fbn_benchmarks.unknown.cases import Trial
from fbn_runtime import Recognizer
from fbn_runtime.backends import Backend
from fbn_runtime.bundle import Bundle
from fbn_runtime.data.images import ImageSource
from fbn_runtime.data.names import NOT_THIS, natural_order
from fbn_runtime.gallery.photos import Photo, encode, shrink
from fbn_runtime.gallery.shots import Shot
from fbn_runtime.head.fitting import PRETRAINED, fit_base, spread
from fbn_runtime.head.whitening import unit


class Method(Protocol):
    def __call__(self, trial: Trial, queries: np.ndarray) -> Sequence[str | None]: ...


class Embedder:
    """A base takes at most `base_photos` of each class, and is fitted once."""

    def __init__(self, bundle: Bundle, backend: Backend, base_photos: int) -> None:
        self.bundle, self.backend, self.base_photos = bundle, backend, base_photos
        self._of_file = cache(self._one)
        self._shots: dict[Path, tuple[Photo, np.ndarray]] = {}
        self._with_base = bundle if bundle.base else None

    def __call__(self, images: Sequence[ImageSource]) -> np.ndarray:
        return np.stack([self._of_file(image) if isinstance(image, Path) else self._one(image) for image in images])

    def bundle_with(self, base: Classes) -> Bundle:
        if base and not self._with_base:
            allowance = PRETRAINED._replace(a_class=self.base_photos)
            folders = {name: base[name] for name in sorted(base, key=natural_order)}  # as `fbn-export` takes them
            fitted = fit_base(self.backend.embed, self.bundle.preprocessing, folders, allowance=allowance)
            self._with_base = replace(self.bundle, base=fitted)
        return self._with_base if base and self._with_base else replace(self.bundle, base=None)

    def shot(self, fbn: Recognizer, name: str, image: ImageSource) -> Shot:
        """As `enroll` makes it, but only once for each file."""
        if not (isinstance(image, Path) and (made := self._shots.get(image))):
            made = encode(copy := shrink(image)), fbn.intake.embed(copy)
        if isinstance(image, Path):
            self._shots[image] = made
        return Shot(name, made[0], None, made[1])

    def _one(self, image: ImageSource) -> np.ndarray:
        return self.backend.embed(self.bundle.preprocessing.pixels(image)[None])[0]


def ours(embedder: Embedder, keep: float | None, trial: Trial, queries: np.ndarray) -> list[str | None]:
    bundle = embedder.bundle_with(trial.base)
    with (
        tempfile.TemporaryDirectory() as folder,
        Recognizer(bundle, Path(folder, "g.db"), embedder.backend, keep=keep) as fbn,
    ):
        classes = trial.shots | {NOT_THIS: trial.negatives}
        if shots := [embedder.shot(fbn, name, image) for name, images in classes.items() for image in images]:
            fbn.intake.store(shots, "enrol")
        return [detection.label for detection in fbn.classify(queries)]


class Cosine:
    """The nearest class mean, or with `nearest_shot` the nearest shot, if its cosine reaches one fixed threshold."""

    def __init__(self, embedder: Embedder, nearest_shot: bool) -> None:
        self._embedder, self._nearest_shot, self.threshold = embedder, nearest_shot, -1.0

    def __call__(self, trial: Trial, queries: np.ndarray) -> list[str | None]:
        names, cosines = self.nearest(trial, queries)
        return [name if cosine >= self.threshold else None for name, cosine in zip(names, cosines, strict=True)]

    def nearest(self, trial: Trial, queries: np.ndarray) -> tuple[list[str | None], np.ndarray]:
        """A "not this" photo is a neighbour with no name."""
        base = {name: spread(paths, self._embedder.base_photos) for name, paths in trial.base.items()}
        rows: list[tuple[str | None, np.ndarray]] = [(None, self._embedder([image])[0]) for image in trial.negatives]
        classes: dict[str, Sequence[ImageSource]] = {**base, **trial.shots}
        for name, images in classes.items():
            vectors = self._embedder(images)
            rows += [(name, row) for row in (vectors if self._nearest_shot else unit(vectors.mean(0, keepdims=True)))]
        cosines = queries @ np.stack([row for _, row in rows]).T
        return [rows[index][0] for index in cosines.argmax(1)], cosines.max(1)
