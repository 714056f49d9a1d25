"""`fbn-edge watch`, and the options that `serve` shares with it."""

import json
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import click

from fbn_runtime.cli.options import PATH, Device, crop_option, device_command, keep_option
from fbn_runtime.console import count, echo
from fbn_runtime.data.boxes import Box
from fbn_runtime.live.events import STEADY, Event
from fbn_runtime.live.frames import Feed
from fbn_runtime.live.sightings import MEGABYTES, Sightings
from fbn_runtime.live.sources import Source
from fbn_runtime.live.watcher import Watcher

REPEAT_SECONDS = 3  # longer than a feed takes to close

mode_option = click.option(
    "--camera-mode",
    metavar="WxH[@FPS][:FORMAT]",
    envvar="FBN_CAMERA_MODE",
    show_envvar=True,
    help="Of a USB camera, such as 1920x1080@30.  [default: 640x480@30]",
)
steady_option = click.option(
    "--steady",
    type=click.IntRange(1, 300),
    default=STEADY,
    show_default=True,
    metavar="FRAMES",
    help="How many frames a label must win before it is told.",
)
unknowns_option = click.option(
    "--unknowns",
    type=PATH,
    metavar="DIR",
    envvar="FBN_UNKNOWNS",
    show_envvar=True,
    help="Keep unknown sightings in this folder, to name later.",
)
cap_option = click.option(
    "--unknowns-mb",
    type=click.FloatRange(0, min_open=True),
    default=MEGABYTES,
    show_default=True,
    metavar="MB",
    help="The cap on that folder. The oldest go first.",
)


def watch_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed([mode_option, steady_option, unknowns_option, cap_option, keep_option, crop_option]):
        command = option(command)
    return command


@device_command("watch")
@click.argument("words", nargs=-1, required=True, metavar="SOURCE", envvar="FBN_SOURCE")
@watch_options
def watch(
    device: Device,
    words: tuple[str, ...],
    camera_mode: str | None,
    steady: int,
    unknowns: Path | None,
    unknowns_mb: float,
    keep: float | None,
    crop: Box | None,
) -> None:
    """Print a line of JSON whenever what a camera or a video shows changes.

    SOURCE is a video file, a camera's index, a URL such as rtsp://HOST/PATH, or a GStreamer pipeline. Put one
    that holds a password in FBN_SOURCE, where other users cannot see it.
    """
    source = prepare_source(words, camera_mode)
    with until_stopped(), device.open_recognizer(keep) as recognizer:
        device.note_absent_gallery()
        sightings = Sightings(unknowns, recognizer, unknowns_mb) if unknowns else None
        watcher = Watcher(recognizer, steady, sightings)
        with Feed(source, recognizer.bundle.preprocessing, crop) as feed, suppress(KeyboardInterrupt):
            for event in watcher.events(feed):
                print_event(event)
        skipped = f" Skipped {count(feed.damaged, 'damaged frame')}." if feed.damaged else ""
        echo(f"Watched {count(watcher.frames, 'frame')}, and dropped {feed.dropped}.{skipped}", err=True)


def prepare_source(words: tuple[str, ...], camera_mode: str | None) -> Source:
    """The source, with standard output kept for its events."""
    source = Source.parse(" ".join(words), camera_mode)  # click's complaint about a further word would repeat it
    source.load_libraries()  # a missing one is reported before the backend takes its time
    if sys.stdout and sys.stdout is sys.__stdout__:
        # C libraries such as nvarguscamerasrc print to descriptor 1. It is never given back, as C flushes at exit.
        sys.stdout = os.fdopen(os.dup(1), "w", encoding="utf-8")
        os.dup2(2, 1)
    return source


def print_event(event: Event) -> None:
    echo(json.dumps(event.as_json()))


@contextmanager
def until_stopped() -> Iterator[None]:
    """SIGTERM, like Ctrl-C, unwinds the block. That is how a service is meant to end, so neither is a failure."""
    deaf_until = 0.0

    def interrupt(*_: object) -> None:
        # `timeout` signals twice. The second would cut the wait for the reader short, and OpenCV then aborts the exit.
        nonlocal deaf_until
        if time.monotonic() >= deaf_until:
            deaf_until = time.monotonic() + REPEAT_SECONDS
            raise KeyboardInterrupt

    # A shell starts a background job with SIGINT ignored, and `kill -INT` would then do nothing.
    earlier = {kind: signal.signal(kind, interrupt) for kind in (signal.SIGINT, signal.SIGTERM)}
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        for kind, handler in earlier.items():
            signal.signal(kind, handler)
