"""What the user typed as a source, and how OpenCV opens it without repeating a password."""

import logging
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from fbn_runtime.errors import FbnError
from fbn_runtime.preprocessing import load_opencv
from fbn_runtime.remedies import Machine

OPEN_SECONDS = 10  # which includes the wait for a key frame
READ_SECONDS = 5  # a stream that is silent for longer has broken

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")


@dataclass(frozen=True)
class Source:
    """`target` is for OpenCV alone, since it may hold a password. Messages use `name`."""

    kind: Literal["file", "camera", "stream", "pipeline"]
    name: str
    target: str | int = field(repr=False)

    @classmethod
    def parse(cls, text: str) -> "Source":
        """From a video's path, a camera's index or device, a URL, or a GStreamer pipeline."""
        if re.fullmatch(r"[0-9]{1,4}", text.strip()):
            return cls("camera", f"camera {int(text)}", int(text))
        if text.startswith(("/dev/video", "/dev/v4l/")):
            return cls("camera", text, text)
        if os.path.isfile(text):  # noqa: PTH113 (never raises, however long a pipeline is)
            return cls("file", text, str(Path(text).absolute()))  # or FFmpeg takes 12:30.mp4 for a URL
        if scheme := _SCHEME.match(url := text.strip()):
            return cls("stream", scheme[0] + _host(url[scheme.end() :]), scheme[0].lower() + url[scheme.end() :])
        if (element := re.match(r"\s*([\w-]+)[\s!]", text)) and "!" in text:
            return cls("pipeline", f"the {element[1]} pipeline", _ending_in_bgr(text))
        shown = "The source" if re.search("[@=]", text) else repr(text)  # perhaps a mistyped URL
        raise FbnError(f"{shown} is no video file, camera index, URL (as in rtsp://HOST/PATH) or GStreamer pipeline.")

    def open(self) -> Any:
        """A `cv2.VideoCapture`, or None if the source does not answer."""
        cv2 = load_opencv()
        _silence(cv2, self.kind in ("stream", "pipeline"))
        if self.kind == "camera":
            capture = cv2.VideoCapture(self.target, cv2.CAP_V4L2 if isinstance(self.target, str) else cv2.CAP_ANY)
        elif self.kind == "pipeline":
            if not has_reader("GSTREAMER"):
                raise FbnError(f"This OpenCV was built without GStreamer. Run: {Machine.detect().gstreamer()}")
            if tuple(map(int, cv2.__version__.split(".")[:2])) < (4, 7):  # later ones give up after 30 seconds
                logging.getLogger("fbn").warning("Before 4.7, OpenCV waits for ever on a pipeline that cannot start.")
            capture = cv2.VideoCapture(self.target, cv2.CAP_GSTREAMER)
        else:
            limits = [
                *(cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, 1000 * OPEN_SECONDS),
                *(cv2.CAP_PROP_READ_TIMEOUT_MSEC, 1000 * READ_SECONDS),
            ]
            capture = cv2.VideoCapture(self.target, cv2.CAP_FFMPEG if has_reader("FFMPEG") else cv2.CAP_ANY, limits)
            capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # a phone's video lies on its side
        return capture if capture.isOpened() else None

    def is_recording(self, capture: Any) -> bool:
        """Whether it has an end, and waits for its reader. A pipeline or a URL may play a file."""
        if self.kind == "camera" or self.name.lower().startswith("rtsp"):
            return False
        if self.kind == "pipeline" and re.search(r"\b(filesrc|num-buffers=[0-9]+)\b", str(self.target)):
            return True
        return self.kind == "file" or capture.get(load_opencv().CAP_PROP_FRAME_COUNT) > 0

    def failure(self) -> FbnError:
        """For a source that gives no frame."""
        advice = {
            "file": "It is no video, or is damaged",
            "camera": "Check that it is plugged in and idle, and that you are in the group video",
            "stream": "Check the address, the path and the password",
            "pipeline": "gst-launch-1.0 will say what is wrong with it",
        }
        return FbnError(f"No frame comes from {self.name}. {advice[self.kind]}.")


def has_reader(name: str) -> bool:
    """Whether OpenCV was built with "FFMPEG" or "GSTREAMER"."""
    cv2 = load_opencv()
    return cv2.videoio_registry.hasBackend(getattr(cv2, f"CAP_{name}"))


def _host(rest: str) -> str:
    """Of a URL after its scheme. Cameras also take passwords in the path and the query, so those are never shown."""
    before, _, after = rest.rpartition("@")
    host = re.split("[/?#]", after)[0]
    is_certain = not re.search("[/?#]", before) and re.fullmatch(r"(\[[\w:]+\]|[\w.-]+)(:[0-9]+)?", host)
    return host if is_certain else "…"


def _ending_in_bgr(pipeline: str) -> str:
    """OpenCV hands on whatever reaches the sink, and YUV would pass for a tall grey picture."""
    start, _, last = pipeline.rpartition("!")
    start, sink = (start, last) if last.split()[:1] == ["appsink"] else (pipeline, "appsink")
    return f"{start.strip(' !')} ! videoconvert ! video/x-raw,format=BGR ! {sink.strip()}"


def _silence(cv2: ModuleType, is_secret: bool) -> None:
    """OpenCV, FFmpeg and GStreamer all log the address that they were given, past Python's logging."""
    if is_secret or "OPENCV_LOG_LEVEL" not in os.environ:
        getattr(cv2.utils, "logging", cv2).setLogLevel(0)  # where it is depends on the version
    os.environ["OPENCV_FFMPEG_LOGLEVEL"] = "-8"  # at any other level, it prints among the events
    if is_secret:
        os.environ["GST_DEBUG"] = "0"
