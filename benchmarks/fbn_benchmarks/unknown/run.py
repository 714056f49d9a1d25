"""Scoring each method on each case."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from fbn_benchmarks.fscil.protocol import Classes
from fbn_benchmarks.unknown.cases import CORRECTIONS, SHOTS, Photos, Trial, draw
from fbn_benchmarks.unknown.methods import Cosine, Embedder, Method, ours
from fbn_runtime.head.open_set import KEEP

ROUNDS = 4  # in which corrections are made


def methods(embedder: Embedder, choosing: Photos, draws: int, keep: float | None) -> dict[str, Method]:
    """A peer's threshold keeps `KEEP` of the known objects of 5 classes of 5 shots, among the `choosing` classes."""
    peers = {"fixed cosine": Cosine(embedder, nearest_shot=False), "nearest neighbour": Cosine(embedder, True)}
    trials = [draw(choosing, 5, SHOTS, np.random.default_rng(seed)) for seed in range(draws)]
    known = [embedder([path for name in trial.shots for path in trial.queries[name]]) for trial in trials]
    for peer in peers.values():
        cosines = [peer.nearest(*pair)[1] for pair in zip(trials, known, strict=True)]
        peer.threshold = float(np.quantile(np.concatenate(cosines), 1 - KEEP))
    return {"fbn": partial(ours, embedder, keep), **peers}


def measure(
    method: Method, case: Callable[[np.random.Generator], Trial], embedder: Embedder, draws: int
) -> dict[str, float]:
    """Per cent of known objects `kept` and named `right`, and of strangers `admitted`, as a mean over draws."""
    figures, first = [], case(np.random.default_rng(0))
    repeats = 1 if first.negatives else max(5 // len(first.shots | first.base), 1)  # one class says little in a draw
    for seed in range(draws * repeats):
        trial = _corrected(method, case(np.random.default_rng(seed)), embedder)
        truth, labels = _ask(method, trial, trial.queries, embedder)
        known = np.array([name in trial.shots or name in trial.base for name in truth])
        labelled = np.array([label is not None for label in labels])
        figures.append([labelled[known].mean(), (labels == truth)[known].mean(), labelled[~known].mean()])
    return dict(zip(("kept", "right", "admitted"), (100 * np.mean(figures, 0)).tolist(), strict=True))


def _ask(method: Method, trial: Trial, photos: Classes, embedder: Embedder) -> tuple[np.ndarray, np.ndarray]:
    """Each photo's class, and its label."""
    truth = np.array([name for name, paths in photos.items() for _ in paths], object)
    return truth, np.array(method(trial, embedder([path for paths in photos.values() for path in paths])), object)


def _corrected(method: Method, trial: Trial, embedder: Embedder) -> Trial:
    """As a user would: show it photos, and enrol some of those that it gets wrong."""
    paths = [path for group in trial.lessons.values() for path in group]
    for _ in range(ROUNDS if paths else 0):
        truth, labels = _ask(method, trial, trial.lessons, embedder)
        shots = {name: list(images) for name, images in trial.shots.items()}
        wrong = [index for index in np.flatnonzero(labels != truth) if paths[index] not in shots[truth[index]]]
        for index in np.random.default_rng(0).permutation(np.array(wrong, int))[: CORRECTIONS // ROUNDS]:
            shots[truth[index]].append(paths[index])
        trial = replace(trial, shots=shots)
    return trial
