"""How well predictions match the classes that photos are filed under."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fbn_runtime.data.names import natural_order
from fbn_runtime.head.detections import Prediction

UNKNOWN = "(unknown)"


def calibration_error(confidences: np.ndarray, right: np.ndarray, bins: int = 10) -> float:
    """The expected calibration error: the gap between confidence and accuracy, over bins of equal width."""
    places = np.minimum((confidences * bins).astype(int), bins - 1)
    return float(np.abs(np.bincount(places, confidences - right)).sum() / len(places))


@dataclass
class Evaluation:
    """A tally of predictions. Photos of a class that is not among `known` are right when they get no label."""

    known: Collection[str]
    answers: Counter[tuple[str, str | None]] = field(default_factory=Counter)  # by (class, label)
    ranked_first: Counter[str] = field(default_factory=Counter)
    confidences: list[tuple[float, bool]] = field(default_factory=list)
    unreadable: list[Prediction] = field(default_factory=list)

    def add(self, name: str, prediction: Prediction) -> None:
        if prediction.error:
            self.unreadable.append(prediction)
            return
        self.answers[name, prediction.label] += 1
        if name in self.known:
            right = bool(prediction.top) and prediction.top[0].label == name  # a detector may have found nothing
            self.ranked_first[name] += right
            self.confidences.append((prediction.confidence, right))

    def as_json(self) -> dict[str, Any]:
        """Shares are from 0 to 1. `top1` ignores the threshold; in `accuracy`, a wrong "unknown" is an error."""
        images = Counter[str]()
        for (name, _), count in self.answers.items():
            images[name] += count
        right = {name: self.answers[name, self._expected(name)] for name in images}
        classes: list[dict[str, Any]] = [
            {
                "name": name,
                "known": name in self.known,
                "images": count,
                "accuracy": right[name] / count,
                "top1": self.ranked_first[name] / count if name in self.known else None,
                "unknown": self.answers[name, None] / count,
            }
            for name, count in images.items()
        ]
        confidences, ranked_first = np.array(self.confidences).reshape(-1, 2).T
        return {
            "images": images.total(),
            "accuracy": sum(right.values()) / images.total(),
            "mean_class_accuracy": float(np.mean([row["accuracy"] for row in classes])),
            "top1": float(ranked_first.mean()) if self.confidences else None,
            "known_labelled": self._labelled(known=True),
            "strangers_labelled": self._labelled(known=False),
            "calibration_error": calibration_error(confidences, ranked_first) if self.confidences else None,
            "classes": classes,
            "confusions": [
                {"class": name, "label": label, "images": count}
                for (name, label), count in self.answers.most_common()
                if label not in (name, None)
            ][:10],
            "unreadable": [prediction.as_json() for prediction in self.unreadable],
        }

    def matrix(self) -> tuple[list[str], list[str], np.ndarray]:
        """The classes, the labels given with `UNKNOWN` last, and the count of each pair."""
        rows = sorted({name for name, _ in self.answers}, key=natural_order)
        given = {label for _, label in self.answers if label is not None}
        columns = sorted(given.union(name for name in rows if name in self.known), key=natural_order)
        counts = np.array([[self.answers[name, label] for label in (*columns, None)] for name in rows])
        return rows, [*columns, UNKNOWN], counts

    def _labelled(self, known: bool) -> float | None:
        """The share that got any label, of the photos of known classes or of the others, if there were some."""
        answers = [(label, count) for (name, label), count in self.answers.items() if (name in self.known) == known]
        total = sum(count for _, count in answers)
        return sum(count for label, count in answers if label is not None) / total if total else None

    def _expected(self, name: str) -> str | None:
        return name if name in self.known else None
