"""Frames from a source, decoded in a thread: all of a recording, and only the newest of a live camera."""

import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fbn_runtime.data.boxes import Box
from fbn_runtime.errors import FbnError
from fbn_runtime.live.sources import Source, load_opencv
from fbn_runtime.preprocessing import Preprocessing, View

AHEAD = 4  # frames of a recording that wait for the network
LEAST_SIDE = 224  # a frame may become a shot, so it keeps this much even for a smaller network
RETRY_SECONDS = (0.25, 0.5, 1, 1, 2, 2, 5)  # the last goes on for ever

log = logging.getLogger("fbn")


class Frame(NamedTuple):
    """`number` counts dropped frames too. `seconds` is the place in a recording, or the time since watching began.

    `picture` is `uint8` RGB (H, W, 3), and `view` is that as the network takes it.
    """

    number: int
    seconds: float
    picture: np.ndarray
    view: View


class Break(NamedTuple):
    """Stands among the frames where a live source was lost."""

    number: int
    seconds: float


class Feed:
    """Reads for as long as its `with` block lasts. Cropping and resizing run here too, beside the network.

    A live source is opened again after a break. With `paced`, a recording plays at its own speed, as if live.
    """

    def __init__(
        self, source: Source, preprocessing: Preprocessing, crop: Box | None = None, *, paced: bool = False
    ) -> None:
        self.source, self.dropped = source, 0
        self.problem: str | None = None  # why no frames are coming
        self._preprocessing, self._crop, self._paced = preprocessing, crop, paced
        self._cv2 = load_opencv()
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
            if capture := self.source.open():
                try:
                    is_recording = self.source.is_recording(capture)
                    self._play(capture, is_recording)
                finally:
                    capture.release()
            if self._closed or (is_recording and self._read > before):
                return
            if self._read > before:
                failures = 0
                self._complain(f"Lost {self.source.name}. Trying again until it is back.")
                self._put(Break(self._read, time.monotonic() - self._start), replace=False)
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

    def _play(self, capture: Any, is_recording: bool) -> None:
        image, began = None, time.monotonic()
        for played in itertools.count():
            found, image = capture.read(image)
            if self._closed or not found:
                break
            if not played and not is_recording:
                self.problem = None
                log.info("Watching %s.", self.source.name)
            seconds = time.monotonic() - self._start
            if is_recording:
                seconds = max(capture.get(self._cv2.CAP_PROP_POS_MSEC) / 1000, 0)
                if self._paced:
                    self._sleep(began + seconds - time.monotonic())
            picture = shrink_frame(self._cut(image), max(self._preprocessing.size, LEAST_SIDE))
            area = self._crop or Box(0, 0, image.shape[1], image.shape[0])
            frame = Frame(self._read, seconds, picture, View(self._preprocessing.pixels(picture), area))
            self._read += 1
            self._put(frame, replace=self._paced or not is_recording)
        promised = capture.get(self._cv2.CAP_PROP_FRAME_COUNT)  # often an estimate
        if is_recording and not self._closed and 0 < played < 0.9 * promised - 2:
            log.warning("%s ended after %d of about %d frames. Is it cut short?", self.source.name, played, promised)

    def _cut(self, image: np.ndarray) -> np.ndarray:
        if not (crop := self._crop):
            return image
        height, width = image.shape[:2]
        if crop.right > width or crop.bottom > height:
            raise FbnError(f"The frames are {width}×{height}, which does not hold the crop {','.join(map(str, crop))}.")
        left, top, right, bottom = crop.whole_pixels()
        return image[top:bottom, left:right]


def shrink_frame(bgr: np.ndarray, at_least: int) -> np.ndarray:
    """A new RGB array, halved while its sides keep so many pixels, much as a JPEG is decoded at reduced scale.

    OpenCV averages 2 × 2 blocks several times faster than it or Pillow shrinks smoothly by any other factor.
    """
    cv2 = load_opencv()
    while min(bgr.shape[:2]) >= 2 * at_least:
        height, width = bgr.shape[0] // 2, bgr.shape[1] // 2
        bgr = cv2.resize(bgr[: 2 * height, : 2 * width], (width, height), interpolation=cv2.INTER_AREA)
    return cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)
