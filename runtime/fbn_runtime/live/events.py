"""From a prediction a frame to the few changes worth telling. Nothing here reads a frame or runs a model."""

import itertools
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime, timezone
from statistics import fmean
from typing import Any, Literal

from fbn_runtime.errors import FbnError
from fbn_runtime.head.detections import Detection, Prediction

STEADY = 5


@dataclass(frozen=True)
class Event:
    """From this `frame` on, the source shows what `seen` says; or it is "lost", and shows nothing."""

    kind: Literal["label", "lost"]
    frame: int
    seconds: float
    seen: Prediction
    time: datetime = field(default_factory=lambda: datetime.now(timezone.utc))

    def as_json(self) -> dict[str, Any]:
        seen = {key: value for key, value in self.seen.as_json().items() if key != "path"}
        time = self.time.isoformat(timespec="milliseconds")
        return {"event": self.kind, "time": time, "frame": self.frame, "seconds": round(self.seconds, 3), **seen}


class Steadier:
    """A label comes once it is in `frames` of the last `span` frames, and goes once as many agree on what replaced it.

    That is about two thirds, so two labels that alternate cannot take turns. An object with a box is replaced by its
    absence, and one that fills the frame by another label; if it is in no frame and none can take over, the answer is
    unknown. A change in the number of objects is no change. `seen` is None before the first answer.
    """

    def __init__(self, frames: int = STEADY) -> None:
        if frames < 1:
            raise FbnError(f"steady is {frames}; expected at least one frame.")
        self.span = frames + frames // 2
        self.seen: Prediction | None = None
        self._frames = frames
        self._recent: deque[dict[str | None, list[Detection]]] = deque(maxlen=self.span)  # each frame's, by label

    def add(self, predictions: Iterable[Prediction]) -> bool:
        """Count further frames, and say whether the labels have changed."""
        self._recent.extend(map(_by_label, predictions))
        votes, standing = self._votes(), _by_label(self.seen) if self.seen else {}
        labels = [
            label
            for label, count in votes.items()
            if count >= self._frames or (label in standing and self._against(label) < self._frames)
        ]
        is_early = len(self._recent) < self.span and not labels and self._against(object()) < self._frames
        return not is_early and self._settle(labels)

    def revise(self, predictions: Iterable[Prediction]) -> bool:
        """`add`, in place of all earlier frames."""
        self._recent.clear()
        return self.add(predictions)

    def conclude(self) -> bool:
        """Give a recording that was too short for an answer the labels that nothing outvotes."""
        labels = [label for label, count in self._votes().items() if count >= self._against(label)]
        return self.seen is None and bool(self._recent) and self._settle(labels)

    def reset(self) -> None:
        self.seen = None
        self._recent.clear()

    def _votes(self) -> Counter[str | None]:
        return Counter(label for frame in self._recent for label in frame)

    def _against(self, label: object) -> int:
        """The most frames without `label` that agree on what fills them, be that nothing."""
        rivals = [
            tuple(other for other, detections in frame.items() if not detections[0].box)
            for frame in self._recent
            if label not in frame
        ]
        return max(map(rivals.count, rivals), default=0)

    def _settle(self, labels: list[str | None]) -> bool:
        """`seen` gets the latest objects of each label. One that fills the frame gets its voters' mean confidence."""
        before, last = self.seen, next(iter(self._recent[-1].values()), None)
        if last and not last[0].box:
            label = labels[0] if labels else None
            voters = [frame[label][0] for frame in self._recent if label in frame]
            confidence = fmean(voter.confidence for voter in voters) if voters else 0.0
            detections = [Detection(label, confidence, (voters or last)[-1].top)]
        else:
            latest = {label: frame[label] for frame in self._recent for label in labels if label in frame}
            detections = sorted(itertools.chain(*latest.values()), key=lambda each: -each.confidence)
        self.seen = Prediction.of(None, detections)
        return before is None or _by_label(before).keys() != _by_label(self.seen).keys()


def _by_label(prediction: Prediction) -> dict[str | None, list[Detection]]:
    groups: dict[str | None, list[Detection]] = {}
    for detection in prediction.detections:
        groups.setdefault(detection.label, []).append(detection)
    return groups
