"""What is reported of a run. Accuracies are per cent, top-1 with no threshold, as a mean over classes."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

Figures: TypeAlias = dict[str, Any]


def by_class(answers: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Each class's accuracy. `answers` and `truth` (N,) number the classes in order of arrival."""
    return 100 * np.bincount(truth, answers == truth) / np.bincount(truth)


def figures(answers: Sequence[np.ndarray], truth: np.ndarray, seen: Sequence[int]) -> Figures:
    """From the `answers` (N,) to all test photos after each session, when so many classes had been `seen`.

    `sessions_by_photo` is the share of photos, as most papers give it. On a balanced test set it is the same.
    """
    sessions = [by_class(given, truth)[:known].mean() for given, known in zip(answers, seen, strict=True)]
    base, new = (part.mean() for part in np.split(by_class(answers[-1], truth), [seen[0]]))
    return {
        "sessions": sessions,
        "sessions_by_photo": [
            100 * (given == truth)[truth < known].mean() for given, known in zip(answers, seen, strict=True)
        ],
        "last": sessions[-1],
        "average": np.mean(sessions),
        "base": base,
        "new": new,
        "harmonic_mean": 2 * base * new / max(base + new, 1e-9),
        "drop": sessions[0] - sessions[-1],
    }


def mean(draws: Sequence[Figures]) -> Figures:
    """Each figure's mean, ready for JSON."""
    return {key: np.mean([draw[key] for draw in draws], 0).round(3).tolist() for key in draws[0]}


def summary(draws: Sequence[Figures], keys: Sequence[str] = ("last",)) -> Figures:
    """`mean`, with the standard deviation of each of `keys`."""
    return mean(draws) | {f"{key}_deviation": round(float(np.std([draw[key] for draw in draws])), 2) for key in keys}


def auroc(known: np.ndarray, unknown: np.ndarray) -> float:
    """The chance that a known object scores above an unknown one."""
    ordered = np.sort(unknown)
    below = np.searchsorted(ordered, known, "left") + np.searchsorted(ordered, known, "right")
    return float(below.mean() / 2 / len(unknown))
