"""Runs a recognizer on frames, and hands its answers to the steadier and to the store of unknown sightings."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fbn_runtime.head.detections import Prediction
from fbn_runtime.head.regions import Regions
from fbn_runtime.live.events import STEADY, Event, Steadier
from fbn_runtime.live.frames import Break, Frame
from fbn_runtime.live.sightings import Sightings
from fbn_runtime.recognizer import Recognizer

SIGHTING_SECONDS = 1.0  # at most one is kept in so long
HOLD_SECONDS = 2.0  # a still scene is embedded again after so long
MARGIN = 2.0  # in logits; more than the most that they move between frames that look the same


class _Hold(NamedTuple):
    """A frame's answer, which stands for later frames of its scene."""

    scene: int
    seconds: float
    prediction: Prediction


class Watcher:
    """Other threads may read `latest`: the newest frame, and the steady answer if there is one yet.

    Of all its `frames`, it has `embedded` some. It passes over one only where that cannot change an event: the scene
    and the gallery are the same, the last answer has been told, and that answer was no close call.
    """

    def __init__(self, recognizer: Recognizer, steady: int = STEADY, sightings: Sightings | None = None) -> None:
        self.frames = self.embedded = 0
        self.latest: tuple[Frame, Prediction | None] | None = None
        self._recognizer, self._sightings = recognizer, sightings
        self._steadier = Steadier(steady)
        self._recent: deque[Regions | Frame] = deque(maxlen=self._steadier.span)  # a frame was passed over
        self._hold: _Hold | None = None
        self._revision = recognizer.revision()
        self._offered = -math.inf

    def events(self, frames: Iterable[Frame | Break]) -> Iterator[Event]:
        self._forget()
        frame = None
        for frame, regions in self._ahead(frames):
            if isinstance(frame, Break):
                self._forget()
                yield Event("lost", frame.number, frame.seconds, Prediction(None))
                continue
            if held := self._held(frame):
                self._recent.append(frame)
                changed = self._steadier.add([held])
            else:
                changed = self._look(frame, regions or self._find([frame])[0])
            self.frames += 1
            self.latest = frame, self._steadier.seen
            if changed and self._steadier.seen:
                yield Event("label", frame.number, frame.seconds, self._steadier.seen)
        if frame and self._steadier.conclude() and self._steadier.seen:
            yield Event("label", frame.number, frame.seconds, self._steadier.seen)

    def _held(self, frame: Frame) -> Prediction | None:
        """An earlier frame's prediction, if it stands for this one."""
        hold = self._hold
        if hold and hold.scene == frame.scene and 0 <= frame.seconds - hold.seconds < HOLD_SECONDS:
            return hold.prediction if self._recognizer.gallery.revision() == self._revision else None
        return None

    def _look(self, frame: Frame, regions: Regions) -> bool:
        """Count the vote of a frame that was embedded, and say whether the steady labels have changed."""
        self._recent.append(regions)
        (prediction,) = self._recognizer.detect([regions])
        if (revision := self._recognizer.revision()) == self._revision:
            changed = self._steadier.add([prediction])
        else:  # earlier frames vote again, so that a new class shows on the next frame however slow the camera is
            self._revision = revision
            recent = [self._find([each])[0] if isinstance(each, Frame) else each for each in self._recent]
            changed = self._steadier.revise(self._recognizer.detect(recent))

        seen, self._hold = self._steadier.seen, None
        if not seen or _labels(seen) != _labels(prediction):
            return changed
        is_still = self.latest and self.latest[0].scene == frame.scene  # or the margin is not worth its time
        if frame.scene is not None and is_still and self._recognizer.margin(regions) >= MARGIN:
            self._hold = _Hold(frame.scene, frame.seconds, prediction)
        if self._sightings and seen.label is None and abs(frame.seconds - self._offered) >= SIGHTING_SECONDS:
            self._offered = frame.seconds
            self._sightings.offer(frame.picture, regions.main_vector())
        return changed

    def _ahead(self, frames: Iterable[Frame | Break]) -> Iterator[tuple[Frame | Break, Regions | None]]:
        """Each frame, with its regions if it could wait for a batch."""
        waiting: list[Frame] = []
        for frame in frames:
            if can_wait := isinstance(frame, Frame) and frame.can_wait:
                waiting.append(frame)
            if not can_wait or len(waiting) == self._recognizer.backend.batch:
                yield from zip(waiting, self._find(waiting), strict=True)
                waiting = []
            if not can_wait:
                yield frame, None
        yield from zip(waiting, self._find(waiting), strict=True)

    def _find(self, frames: list[Frame]) -> list[Regions]:
        finder = self._recognizer.finder
        self.embedded += len(frames)
        views = [
            finder.read(frame.picture, None) if finder.takes_frames and not frame.can_wait else frame.view
            for frame in frames
        ]
        return finder.find(views) if views else []

    def _forget(self) -> None:
        self.latest = self._hold = None
        self._recent.clear()
        self._steadier.reset()


def _labels(prediction: Prediction) -> set[str | None]:
    return {detection.label for detection in prediction.detections}
