"""Runs a recognizer on frames, and hands its answers to the steadier and to the store of unknown sightings."""

import math
from collections import deque
from collections.abc import Iterable, Iterator

from fbn_runtime.head.detections import Prediction
from fbn_runtime.head.regions import Regions
from fbn_runtime.live.events import STEADY, Event, Steadier
from fbn_runtime.live.frames import Break, Frame
from fbn_runtime.live.sightings import Sightings
from fbn_runtime.recognizer import Recognizer

SIGHTING_SECONDS = 1.0  # at most one is kept in so long


class Watcher:
    """Other threads may read `latest`: the newest frame, and the steady answer if there is one yet."""

    def __init__(self, recognizer: Recognizer, steady: int = STEADY, sightings: Sightings | None = None) -> None:
        self.frames = 0
        self.latest: tuple[Frame, Prediction | None] | None = None
        self._recognizer, self._sightings = recognizer, sightings
        self._steadier = Steadier(steady)
        self._recent: deque[Regions] = deque(maxlen=self._steadier.span)
        self._revision = recognizer.revision()
        self._offered = -math.inf

    def events(self, frames: Iterable[Frame | Break]) -> Iterator[Event]:
        self._forget()
        frame = None
        for frame in frames:
            if isinstance(frame, Break):
                self._forget()
                yield Event("lost", frame.number, frame.seconds, Prediction(None))
                continue
            regions = self._find(frame)
            prediction, changed = self._vote(regions)
            seen = self._steadier.seen
            self.frames += 1
            self.latest = frame, seen
            if seen and changed:
                yield Event("label", frame.number, frame.seconds, seen)
            is_unknown = seen and seen.label is None and prediction.label is None
            if self._sightings and is_unknown and abs(frame.seconds - self._offered) >= SIGHTING_SECONDS:
                self._offered = frame.seconds
                self._sightings.offer(frame.picture, regions.main_vector())
        if frame and self._steadier.conclude() and self._steadier.seen:
            yield Event("label", frame.number, frame.seconds, self._steadier.seen)

    def _find(self, frame: Frame) -> Regions:
        finder = self._recognizer.finder
        return finder.find([finder.read(frame.picture, None) if finder.takes_frames else frame.view])[0]

    def _vote(self, regions: Regions) -> tuple[Prediction, bool]:
        """This frame's own prediction, and whether the steady label has changed."""
        self._recent.append(regions)
        (prediction,) = self._recognizer.detect([regions])
        if (revision := self._recognizer.revision()) == self._revision:
            return prediction, self._steadier.add([prediction])
        # Earlier frames vote again, so that a new class shows on the next frame however slow the camera is.
        self._revision = revision
        return prediction, self._steadier.revise(self._recognizer.detect(self._recent))

    def _forget(self) -> None:
        self.latest = None
        self._recent.clear()
        self._steadier.reset()
