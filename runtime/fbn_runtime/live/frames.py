"""Frames from a source, decoded in a thread: all of a recording, and only the newest of a live camera."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fbn_runtime.data.boxes import Box
from fbn_runtime.data.images import cut
from fbn_runtime.errors import FbnError
from fbn_runtime.live.decoders import Capture, Decoded, Video
from fbn_runtime.live.sources import Source
from fbn_runtime.live.stillness import ChangeDetector
from fbn_runtime.preprocessing import HALVING_GAP, Preprocessing, View

AHEAD = 16  # frames of a recording that wait for the network
RETRY_SECONDS = (0.25, 0.5, 1, 1, 2, 2, 5)  # the last goes on for ever

log = logging.getLogger("fbn")


@dataclass
class Frame:
    """`number` counts dropped frames too. `seconds` is the place in a recording, or the time since watching began.

    Frames that look the same have the same `scene`; None is unlike any other. One that `can_wait` is a recording's,
    and must be embedded, so it may go in a batch. Pixels are converted only when they are asked for.
    """

    number: int
    seconds: float
    decoded: Decoded
    preprocessing: Preprocessing
    crop: Box | None = None
    scene: int | None = None
    can_wait: bool = False

    @property
    def area(self) -> Box:
        """Where `picture` lies in the frame, in pixels."""
        return self.crop or Box(0, 0, *self.decoded.planes[0].shape[1::-1])

    @cached_property
    def picture(self) -> np.ndarray:
        """The crop at its full resolution: `uint8` RGB (H, W, 3)."""
        return cut(self.decoded.rgb(), self.crop)

    @cached_property
    def view(self) -> View:
        """`picture` as the network takes it. The first halving of a large frame comes before its conversion to RGB."""
        half_rgb, sides = self.decoded.half_rgb, self.decoded.planes[0].shape[:2]
        if half_rgb and not self.crop and min(sides) >= HALVING_GAP * self.preprocessing.size:
            return View(self.preprocessing.pixels(half_rgb()), self.area)
        return View(self.preprocessing.pixels(self.picture), self.area)


class Break(NamedTuple):
    """Stands among the frames where a live source was lost."""

    number: int
    seconds: float


class Feed:
    """Reads for as long as its `with` block lasts. It counts the frames that it `dropped`, and `damaged` ones.

    A live source is opened again after a break. With `paced`, a recording plays at its own speed, as if live.
    """

    def __init__(
        self, source: Source, preprocessing: Preprocessing, crop: Box | None = None, *, paced: bool = False
    ) -> None:
        self.source, self.dropped, self.damaged = source, 0, 0
        self.problem: str | None = None  # why no frames are coming
        self._preprocessing, self._crop, self._paced = preprocessing, crop, paced
        self._changes, self._scene = ChangeDetector(preprocessing.size), 0
        source.load_libraries()
        self._waiting: deque[Frame | Break] = deque()
        self._changed = threading.Condition()
        self._closed = False
        self._error: Exception | None = None
        self._read, self._start = 0, time.monotonic()
        self._reader = threading.Thread(target=self._run, name="fbn-frames", daemon=True)

    def __enter__(self) -> "Feed":
        self._reader.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
        self._reader.join(2)  # long enough to release a camera; a stalled stream is not waited for

    def __iter__(self) -> Iterator[Frame | Break]:
        while frame := self._take():
            yield frame
        if self._error:
            raise self._error

    def close(self) -> None:
        """End the iteration, from any thread."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _take(self) -> Frame | Break | None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed)
            self._changed.notify_all()
            return self._waiting.popleft() if self._waiting else None

    def _put(self, frame: Frame | Break, *, replace: bool) -> None:
        with self._changed:
            if replace and self._waiting and isinstance(self._waiting[-1], Frame):
                self._waiting.pop()
                self.dropped += 1
            self._changed.wait_for(lambda: len(self._waiting) < AHEAD or self._closed)
            self._waiting.append(frame)
            self._changed.notify_all()

    def _sleep(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed, seconds)

    def _run(self) -> None:
        try:
            self._follow()
        except Exception as error:  # raised where the frames are used
            self._error = error
        finally:
            self.close()

    def _follow(self) -> None:
        failures = 0
        while True:
            before, is_recording = self._read, False
            if decoder := self.source.open():
                is_recording = decoder.is_recording
                with closing(decoder):
                    self._play(decoder)
            if self._closed or (is_recording and self._read > before):
                return
            if self._read > before:
                failures = 0
                self._complain(f"Lost {self.source.name}. Trying again until it is back.")
                self._put(Break(self._read + self.damaged, time.monotonic() - self._start), replace=False)
            elif not self._read:
                if is_recording or self.source.kind != "stream":  # a network camera may start later than we do
                    raise self.source.failure()
                self._complain(f"{self.source.failure()} Trying again until it answers.")
            self._sleep(RETRY_SECONDS[min(failures, len(RETRY_SECONDS) - 1)])
            failures += 1
            if self._closed:
                return

    def _complain(self, problem: str) -> None:
        if problem != self.problem:
            log.warning("%s", problem)
        self.problem = problem

    def _play(self, decoder: Video | Capture) -> None:
        began, has_played = time.monotonic(), False
        is_live, replace = not decoder.is_recording, self._paced or not decoder.is_recording
        for decoded in decoder:
            if self._closed:
                return
            if not decoded:
                if has_played or not is_live:  # a stream is joined between two key frames
                    self._skip()
                continue
            if is_live and not has_played:
                self.problem = None
                log.info("Watching %s.", self.source.name)
            if self._paced and not is_live:
                self._sleep(began + decoded.seconds - time.monotonic())
            seconds = time.monotonic() - self._start if is_live else decoded.seconds
            is_new = self._changes.has_changed(self._cropped_planes(decoded))
            self._scene += is_new
            number, can_wait = self._read + self.damaged, is_new and not replace
            frame = Frame(number, seconds, decoded, self._preprocessing, self._crop, self._scene, can_wait)
            if can_wait:
                _ = frame.view  # here, beside the network
            self._read, has_played = self._read + 1, True
            self._put(frame, replace=replace)

    def _skip(self) -> None:
        if not self.damaged:
            log.warning("%s is damaged near frame %d. Damaged frames are skipped.", self.source.name, self._read)
        self.damaged += 1

    def _cropped_planes(self, decoded: Decoded) -> list[np.ndarray]:
        if not (crop := self._crop):
            return decoded.planes
        height, width = decoded.planes[0].shape[:2]
        if crop.right > width or crop.bottom > height:
            raise FbnError(f"The frames are {width}×{height}, which does not hold the crop {','.join(map(str, crop))}.")
        edges = (crop.scaled(plane.shape[1] / width, plane.shape[0] / height) for plane in decoded.planes)
        return [
            plane[top:bottom, left:right]
            for plane, (left, top, right, bottom) in zip(decoded.planes, map(Box.whole_pixels, edges), strict=True)
        ]
