"""One network through the protocol's sessions, by one method after another, scored with both heads."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import torch

from fbn_benchmarks.fscil.figures import Figures, by_class
from fbn_benchmarks.fscil.protocol import Classes, Protocol
from fbn_benchmarks.imco import methods
from fbn_runtime.data.views import embed_views
from fbn_runtime.errors import FbnError
from fbn_runtime.head.base import BaseStatistics
from fbn_runtime.head.fitting import PRETRAINED, calibrate, spread
from fbn_runtime.head.prototypes import Prototype
from fbn_runtime.head.whitening import Whitening
from fbn_runtime.preprocessing import Preprocessing
from fbn_training.checkpoint import Checkpoint
from fbn_training.classification.session import PhotoSession, base_session
from fbn_training.classification.tail import BATCH, Tail
from fbn_training.compressing.carrying import carry
from fbn_training.data.photos import Photos
from fbn_training.recipe import Recipe

PLAIN, OURS = "mean prototypes", "fbn"
Heads: TypeAlias = dict[str, BaseStatistics]


def read_photos(protocol: Protocol, preprocessing: Preprocessing) -> tuple[Photos, Photos]:
    """As many photos of each base class as a pretrained network's head is fitted to, and all the test photos."""
    base = {name: spread(paths, PRETRAINED.a_class) for name, paths in protocol.base.items()}
    test = {name: protocol.test[name] for name in protocol.classes}
    return _read(base, preprocessing), _read(test, preprocessing)


def _read(classes: Classes, preprocessing: Preprocessing) -> Photos:
    photos = Photos.read(classes, preprocessing)
    if missing := [name for name in classes if name not in photos.names]:
        raise FbnError(f"None of the photos taken from the class {missing[0]!r} can be read. Mend or remove them.")
    return photos


class Cached:
    """The first `views` of each photo, kept at the tail's cut."""

    def __init__(self, tail: Tail, photos: Photos, views: int) -> None:
        self._tail, self.labels = tail, photos.labels
        pixels = photos.pixels[:]
        images = embed_views(lambda batch: batch, pixels, views).reshape(-1, *pixels.shape[1:])
        self._activations = tail.activations(torch.from_numpy(images).split(BATCH))

    def embed(self) -> list[np.ndarray]:
        """Each class's (photos, views, D), by the network as it is now."""
        vectors = self._tail.embed(self._activations)
        vectors = vectors.reshape(len(self.labels), -1, vectors.shape[1])
        return np.split(vectors, np.cumsum(np.bincount(self.labels))[:-1])


class Trial:
    def __init__(self, checkpoint: Checkpoint, recipe: Recipe, base: Photos, test: Photos) -> None:
        self._checkpoint, self._recipe, self._names = checkpoint, recipe, tuple(base.names)
        self._tail, self._preprocessing = Tail(checkpoint.embedder), checkpoint.embedder.preprocessing
        self._originals = [weight.detach().clone() for weight in self._tail.weights]
        self._base, self._test = Cached(self._tail, base, self._preprocessing.views), Cached(self._tail, test, 1)
        self._at_first = self._fitted()
        self._base_session = base_session(self._tail, self._at_first[OURS], base.pixels[:], base.labels, recipe)

    def measure(self, draw: Sequence[Classes], rates: dict[str, float], frozen: str) -> dict[str, dict[str, Figures]]:
        """By method and head, with the shots of `draw`. The method `frozen` tunes nothing, the others at `rates`."""
        shots = [_read(classes, self._preprocessing) for classes in draw]
        enrolled = [Cached(self._tail, photos, self._preprocessing.views) for photos in shots]
        results = {frozen: self._scores(self._at_first, self._at_first, enrolled)}
        sessions = [self._session(photos, number) for number, photos in enumerate(shots) if rates]
        for name, rate in rates.items():
            carried = self._learn(name, rate, sessions)
            results[name] = self._scores(carried, self._fitted(), enrolled)
            with torch.no_grad():
                torch._foreach_copy_(self._tail.weights, self._originals)
        for by_head in results.values():
            for head, figures in by_head.items():
                figures["base_at_first"] = results[frozen][head]["base_alone"]
        return results

    def _session(self, shots: Photos, number: int) -> PhotoSession:
        names = [shots.names[label] for label in shots.labels]
        return PhotoSession(self._tail, shots.pixels[:], names, replace(self._recipe, seed=number))

    def _learn(self, name: str, rate: float, sessions: Iterable[PhotoSession]) -> Heads:
        """As `fbn-train --from` would, a session at a time. No base photo is used after the base session."""
        heads, ours = self._at_first, self._at_first[OURS]
        task = self._base_session.task(ours.calibration, ours.prototypes())
        method = methods.start(name, rate, self._checkpoint.importance, self._base_session, task)
        for session in sessions:
            before = session.probes()
            method.learn(session, session.task(heads[OURS].calibration, heads[OURS].prototypes()))
            after = session.probes()
            heads = {head: carry(statistics, before, after) for head, statistics in heads.items()}
        return heads

    def _fitted(self) -> Heads:
        """From the base photos. Mean prototypes are our head with no whitening and no noise. Neither has thresholds."""
        classes = self._base.embed()
        width = classes[0].shape[-1]
        ours = calibrate(classes, width, unseen=[vectors[:0, 0] for vectors in classes])
        heads = {}
        for head, calibration in {
            PLAIN: replace(ours, whitening=Whitening.fit([], width), noise=0),
            OURS: ours,
        }.items():
            means, photos = zip(*(_prototype(head, calibration.whitening, group) for group in classes), strict=True)
            heads[head] = BaseStatistics(self._names, np.stack(means), np.array(photos), calibration)
        return heads

    def _scores(self, carried: Heads, recomputed: Heads, enrolled: Sequence[Cached]) -> dict[str, Figures]:
        """Every session's shots are embedded again by the last network, as a device's gallery is."""
        queries = np.concatenate(self._test.embed())[:, 0]
        shots = [vectors for session in enrolled for vectors in session.embed()]
        results = {}
        for head in carried:
            found, best = (self._figures(head, heads[head], shots, queries) for heads in (carried, recomputed))
            results[head] = found | {"last_recomputed": best["last"], "gap": best["last"] - found["last"]}
        return results

    def _figures(self, head: str, base: BaseStatistics, shots: list[np.ndarray], queries: np.ndarray) -> Figures:
        whitening, count = base.calibration.whitening, len(base.names)
        prototypes = [*base.prototypes().values(), *(_prototype(head, whitening, vectors) for vectors in shots)]
        scores = whitening(queries) @ np.stack([each.row(base.calibration.noise) for each in prototypes]).T
        answers = scores.argmax(1), scores[:, :count].argmax(1), count + scores[:, count:].argmax(1)
        among_all, among_base, among_new = (by_class(given, self._test.labels) for given in answers)
        return {
            "last": among_all.mean(),
            "base": among_all[:count].mean(),
            "new": among_all[count:].mean(),
            "base_alone": among_base[:count].mean(),
            "new_alone": among_new[count:].mean(),
        }


def _prototype(head: str, whitening: Whitening, vectors: np.ndarray) -> Prototype:
    """Only our head uses a photo's other views."""
    return Prototype.of(whitening(vectors if head == OURS else vectors[:, :1]))
