"""Images with no labels: photos, and frames of videos."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from fbn_runtime.console import Progress
from fbn_runtime.data.folders import SUFFIXES, VIDEO_SUFFIXES, find_images
from fbn_runtime.errors import FbnError
from fbn_runtime.live.frames import Feed, Frame
from fbn_runtime.live.sources import Source
from fbn_runtime.preprocessing import Preprocessing, is_blank, load_opencv

FRAME_SECONDS = 1  # frames that are closer than this teach the same


def find_footage(paths: Sequence[Path]) -> list[Path]:
    """The photos and videos in and below `paths`."""
    if missing := [path for path in paths if not path.exists()]:
        raise FbnError(f"There is nothing at {missing[0]}; expected photos, videos or a folder of them.")
    files = list(find_images(paths, SUFFIXES + VIDEO_SUFFIXES))
    if paths and not files:
        raise FbnError(f"There are no photos or videos in {', '.join(map(str, paths))}.")
    return files


def read_footage(files: Sequence[Path], preprocessing: Preprocessing, progress: Progress) -> Iterator[np.ndarray]:
    """uint8 (size, size, 3) for each photo, and for a frame a second of each video. Bad files are named and skipped."""
    videos = [path for path in files if path.suffix.lower() in VIDEO_SUFFIXES]
    photos = [path for path in files if path.suffix.lower() not in VIDEO_SUFFIXES]
    yield from (pixels for _, pixels in preprocessing.read_each(photos, progress))
    if videos:
        load_opencv()  # its absence is no fault of a file
    for video in progress(videos, "Reading videos"):
        try:
            yield from (pixels for pixels in _frames(video, preprocessing) if not is_blank(pixels))
        except FbnError as error:
            logging.getLogger("fbn").warning("Skipped: %s", error)


def _frames(video: Path, preprocessing: Preprocessing) -> Iterator[np.ndarray]:
    due = 0.0
    with Feed(Source.parse(str(video)), preprocessing) as feed:
        for frame in feed:
            if isinstance(frame, Frame) and frame.seconds >= due:
                due = frame.seconds + FRAME_SECONDS
                yield frame.view.pixels
