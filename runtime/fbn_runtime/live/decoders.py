"""From an open source to decoded pictures: PyAV for files and streams, OpenCV for cameras and GStreamer."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fbn_runtime.preprocessing import halve, load_opencv, usable_cores

OPEN_SECONDS = 10  # which includes the wait for a key frame
READ_SECONDS = 5  # a stream that is silent for longer has broken
MISSING_SECONDS = 0.5  # a recording may end this much before the length that it states, which is often rounded
PLANAR = ("yuv420p", "yuvj420p", "yuv422p", "yuvj422p", "yuv444p", "yuvj444p", "gray")


class Decoded(NamedTuple):
    """`planes` are the decoder's own `uint8` pixels, the first at full size, and `rgb` converts them to (H, W, 3).

    `seconds` is the place in a recording. `half_rgb` gives half the height and width, where that is quicker.
    """

    planes: list[np.ndarray]
    rgb: Callable[[], np.ndarray]
    seconds: float = 0.0
    half_rgb: Callable[[], np.ndarray] | None = None

    @classmethod
    def of(cls, rgb: np.ndarray, seconds: float = 0.0) -> "Decoded":
        return cls([rgb], lambda: rgb, seconds)


class Video:
    """A file or a stream. Iterating gives None for each damaged frame."""

    def __init__(self, container: Any, name: str, is_file: bool) -> None:
        from av.video.reformatter import VideoReformatter

        self._container, self._name, self.close = container, name, container.close
        # A live MP4 stream has a duration too, that of its first fragment, but no size.
        self.is_recording = is_file or (bool(container.duration) and (container.size or 0) > 0)
        self._stream = container.streams.best("video")
        self._stream.codec_context.thread_type = "AUTO"
        # Each thread holds back one frame.
        self._stream.codec_context.thread_count = min(usable_cores(), 16 if self.is_recording else 4)
        self._rate = float(self._stream.average_rate or self._stream.guessed_rate or 25)
        self._reformatters: dict[int, Any] = defaultdict(VideoReformatter)  # each is slow to change its size
        self._converting = threading.Lock()

    @classmethod
    def open(cls, target: str, name: str, is_file: bool) -> "Video | None":
        import av

        options: dict[str, Any] = {"options": {"rtsp_flags": "prefer_tcp"}}
        if hasattr(av.container.Container, "metadata_errors"):  # PyAV 17, the last for Python 3.10, insists on UTF-8
            options["metadata_errors"] = "replace"
        with suppress(av.FFmpegError):  # whose message would repeat a password
            container = av.open(target, timeout=None if is_file else (OPEN_SECONDS, READ_SECONDS), **options)
            if (stream := container.streams.best("video")) is not None and stream.codec_context:
                return cls(container, name, is_file)
            container.close()
        return None

    def __iter__(self) -> Iterator[Decoded | None]:
        from av import FFmpegError

        start, number = float((self._stream.start_time or 0) * self._stream.time_base), 0
        for packet in self._packets():
            try:
                frames = self._stream.codec_context.decode(packet)
            except FFmpegError:
                frames = [None]
            for frame in frames:
                if frame is None or frame.is_corrupt:
                    yield None
                else:
                    is_timed = frame.pts is not None
                    seconds = float(frame.pts * self._stream.time_base) - start if is_timed else number / self._rate
                    yield self._decoded(frame, max(seconds, 0))
                number += 1

    def _packets(self) -> Iterator[Any]:
        """The picture's, and then None, which drains the decoder. Sound counts towards the length."""
        from av import FFmpegError, time_base

        count, end = 0, 0.0
        with suppress(FFmpegError):  # a stream has broken, or the rest of a file is unreadable
            for packet in self._container.demux():
                if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                    end = max(end, float((stamp + (packet.duration or 0)) * packet.time_base))
                if packet.size and packet.stream.index == self._stream.index:
                    count += 1
                    yield packet
        yield None
        promised = (self._container.duration or 0) / time_base
        if self._container.format.name == "avi":  # whose duration FFmpeg scales down to what is left of the file
            promised = self._stream.frames / self._rate
        if self.is_recording and end and end < promised - MISSING_SECONDS - 1 / self._rate:
            message = "%s ended after %d of about %d frames. Is it cut short or damaged?"
            logging.getLogger("fbn").warning(message, self._name, count, round(promised * self._rate))

    def _decoded(self, frame: Any, seconds: float) -> Decoded:
        if frame.format.name not in PLANAR or frame.rotation:  # a phone's video lies on its side
            return Decoded.of(np.ascontiguousarray(np.rot90(self._rgb(frame), round(frame.rotation / 90))), seconds)
        half_rgb = None if frame.width % 4 or frame.height % 4 else partial(self._half_rgb, frame)
        return Decoded(_planes(frame), partial(self._rgb, frame), seconds, half_rgb)

    def _half_rgb(self, frame: Any) -> np.ndarray:
        half = type(frame)(frame.width // 2, frame.height // 2, frame.format.name)
        half.colorspace, half.color_range = frame.colorspace, frame.color_range
        for target, plane in zip(_planes(half), _planes(frame), strict=True):
            target[...] = halve(plane)
        return self._rgb(half)

    def _rgb(self, frame: Any) -> np.ndarray:
        with self._converting:  # the reader, the watcher and the server's preview may each ask
            return self._reformatters[frame.height].reformat(frame, format="rgb24", threads=1).to_ndarray()


def _planes(frame: Any) -> list[np.ndarray]:
    return [np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, : plane.width] for plane in frame.planes]


class Capture:
    """A camera or a GStreamer pipeline, from its open `cv2.VideoCapture`."""

    def __init__(self, capture: Any, is_recording: bool) -> None:
        self._capture, self.is_recording, self.close = capture, is_recording, capture.release

    def __iter__(self) -> Iterator[Decoded]:
        cv2 = load_opencv()
        while (result := self._capture.read())[0]:
            seconds = max(self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000, 0) if self.is_recording else 0
            yield Decoded([result[1]], partial(cv2.cvtColor, result[1], cv2.COLOR_BGR2RGB), seconds)
