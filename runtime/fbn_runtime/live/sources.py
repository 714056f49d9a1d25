"""What the user typed as a source, and how it is opened without repeating a password."""

import importlib
import logging
import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple

from fbn_runtime.errors import FbnError
from fbn_runtime.live.decoders import Capture, Video
from fbn_runtime.preprocessing import load_opencv
from fbn_runtime.remedies import Machine

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")


class CameraMode(NamedTuple):
    """What a camera is asked for. By default, what nearly every USB camera gives uncompressed at full speed."""

    width: int = 640
    height: int = 480
    rate: float = 30
    fourcc: str | None = None

    @classmethod
    def parse(cls, text: str) -> "CameraMode":
        """Motion JPEG unless a format is named, since USB 2 carries only five uncompressed 1080p frames a second."""
        parts = re.fullmatch(
            r"([1-9][0-9]{0,4})[x×]([1-9][0-9]{0,4})(?:@([0-9]{1,4}(?:\.[0-9]+)?))?(?::(\w{4}))?", text
        )
        if not parts or not float(parts[3] or 30):
            raise FbnError(f"The camera mode is {text!r}; expected one like 1920x1080, 1280x720@60 or 640x480@30:YUYV.")
        return cls(int(parts[1]), int(parts[2]), float(parts[3] or 30), (parts[4] or "MJPG").upper())

    def __str__(self) -> str:
        return f"{self.width}x{self.height}@{self.rate:.4g}{f':{self.fourcc}' if self.fourcc else ''}"


@dataclass(frozen=True)
class Source:
    """`target` is for the decoder alone, since it may hold a password. Messages use `name`."""

    kind: Literal["file", "camera", "stream", "pipeline"]
    name: str
    target: str | int = field(repr=False)
    mode: CameraMode | None = None

    @classmethod
    def parse(cls, text: str, camera_mode: str | None = None) -> "Source":
        """From a video's path, a camera's index or device, a URL, or a GStreamer pipeline."""
        mode = CameraMode.parse(camera_mode) if camera_mode else None
        if re.fullmatch(r"[0-9]{1,4}", text.strip()):
            return cls("camera", f"camera {int(text)}", int(text), mode)
        if text.startswith(("/dev/video", "/dev/v4l/")):
            return cls("camera", text, text, mode)
        if mode:
            raise FbnError("A camera mode is for a camera, such as 0 or /dev/video0. Leave it out for this source.")
        if os.path.isfile(text):  # noqa: PTH113 (never raises, however long a pipeline is)
            return cls("file", text, str(Path(text).absolute()))  # or FFmpeg takes 12:30.mp4 for a URL
        if scheme := _SCHEME.match(url := text.strip()):
            return cls("stream", scheme[0] + _host(url[scheme.end() :]), scheme[0].lower() + url[scheme.end() :])
        if (element := re.match(r"\s*([\w-]+)[\s!]", text)) and "!" in text:
            return cls("pipeline", f"the {element[1]} pipeline", _ending_in_bgr(text))
        shown = "The source" if re.search("[@=]", text) else repr(text)  # perhaps a mistyped URL
        raise FbnError(f"{shown} is no video file, camera index, URL (as in rtsp://HOST/PATH) or GStreamer pipeline.")

    def load_libraries(self) -> None:
        """Raise now if one that this source needs is missing."""
        if self.kind in ("file", "stream"):
            importlib.import_module("av")
        load_opencv()

    def open(self) -> Video | Capture | None:
        """None if the source does not answer."""
        if self.kind in ("file", "stream"):
            return Video.open(str(self.target), self.name, self.kind == "file")
        cv2 = load_opencv()
        _silence(cv2, self.kind == "pipeline")
        capture = self._open_camera(cv2) if self.kind == "camera" else self._open_pipeline(cv2)
        if not capture.isOpened():
            return None
        has_end = self.kind == "pipeline" and (
            bool(re.search(r"\b(filesrc|num-buffers=[0-9]+)\b", str(self.target)))
            or capture.get(cv2.CAP_PROP_FRAME_COUNT) > 0
        )
        return Capture(capture, has_end)

    def _open_camera(self, cv2: ModuleType) -> Any:
        # Left to choose, JetPack's OpenCV takes GStreamer, and that takes the largest raw mode however slow it is.
        capture = cv2.VideoCapture(self.target, cv2.CAP_V4L2 if sys.platform == "linux" else cv2.CAP_ANY)
        mode = self.mode or CameraMode()
        if mode.fourcc:  # first, as it decides which sizes there are, and those which rates
            capture.set(cv2.CAP_PROP_FOURCC, cv2.VideoWriter_fourcc(*mode.fourcc))
        settings = cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT, cv2.CAP_PROP_FPS
        for setting, value in zip(settings, mode[:3], strict=True):
            capture.set(setting, value)
        width, height, rate = (round(capture.get(setting)) for setting in settings)
        if capture.isOpened() and (width, height, rate) != (mode.width, mode.height, round(mode.rate)):
            message = "There is no mode %s on %s, which gives %s. `v4l2-ctl --list-formats-ext` lists its modes."
            logging.getLogger("fbn").warning(message, mode, self.name, CameraMode(width, height, rate))
        return capture

    def _open_pipeline(self, cv2: ModuleType) -> Any:
        if not has_gstreamer():
            raise FbnError(f"This OpenCV was built without GStreamer. Run: {Machine.detect().gstreamer()}")
        if tuple(map(int, cv2.__version__.split(".")[:2])) < (4, 7):  # later ones give up after 30 seconds
            logging.getLogger("fbn").warning("Before 4.7, OpenCV waits for ever on a pipeline that cannot start.")
        return cv2.VideoCapture(self.target, cv2.CAP_GSTREAMER)

    def failure(self) -> FbnError:
        """For a source that gives no frame."""
        advice = {
            "file": "It is no video, or is damaged",
            "camera": "Check that it is plugged in and idle, and that you are in the group video",
            "stream": "Check the address, the path and the password",
            "pipeline": "gst-launch-1.0 will say what is wrong with it",
        }
        return FbnError(f"No frame comes from {self.name}. {advice[self.kind]}.")


def has_gstreamer() -> bool:
    cv2 = load_opencv()
    return cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER)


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
    """OpenCV and GStreamer both log the address that they were given, past Python's logging."""
    if is_secret or "OPENCV_LOG_LEVEL" not in os.environ:
        getattr(cv2.utils, "logging", cv2).setLogLevel(0)  # where it is depends on the version
    if is_secret:
        os.environ["GST_DEBUG"] = "0"
