"""Passing over a still scene's frames must change no event."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from fbn_benchmarks.field.videos import CODECS, encode
from fbn_runtime import Recognizer
from fbn_runtime.live.frames import Feed
from fbn_runtime.live.sources import Source
from fbn_runtime.live.stillness import ChangeDetector
from fbn_runtime.live.watcher import HOLD_SECONDS, Watcher
from tests.bundles import photo, photos

COD, EEL, PIKE = (cv2.resize(photo(kind, 1), (160, 128)).astype(float) for kind in ("cod", "eel", "pike"))


def noisy(pictures):
    random = np.random.default_rng(0)
    return [(each + random.normal(0, 3, each.shape)).clip(0, 255).astype(np.uint8) for each in pictures]


def entering(rows):
    return np.vstack([EEL[:rows], COD[rows:]])


def watch(fbn, video, *, gated, on_frame=lambda number: None):
    """The events, and the share of the frames that were embedded."""

    def frames(feed):
        for frame in feed:
            on_frame(frame.number)
            yield replace(frame, scene=frame.scene if gated else None, can_wait=False)

    with Feed(Source.parse(str(video)), fbn.bundle.preprocessing) as feed:
        watcher = Watcher(fbn)
        events = [(event.frame, event.seen.label, event.seen.confidence) for event in watcher.events(frames(feed))]
    return events, watcher.embedded / watcher.frames


@pytest.mark.parametrize(
    "pictures",
    [
        [COD] * 100 + [EEL] * 5 + [COD] * 100,
        [COD + (EEL - COD) * min(max(step / 1000 - 0.1, 0), 1) for step in range(1200)],
        [COD] * 200 + [entering(rows) for rows in range(128)] + [EEL] * 200,
    ],
    ids=["shortest-visit", "drift-of-a-tenth-of-a-level-a-frame", "creeping-in"],
)
def test_a_still_scene_gives_the_same_events_from_fewer_frames(fbn, tmp_path, pictures):
    encode(video := tmp_path / "a.mp4", noisy(pictures), *CODECS["H.264"])
    (events, share), (expected, everything) = (watch(fbn, video, gated=gated) for gated in (True, False))
    assert events == expected and {"cod", "eel"} <= {label for _, label, _ in events}
    assert everything == 1 and share < 0.5


def test_an_enrolment_shows_at_once_in_a_still_scene(bundle, tmp_path):
    encode(video := tmp_path / "a.mp4", noisy([PIKE] * 50), *CODECS["H.264"])

    def run(gated):
        gallery = tmp_path / f"{gated}.db"

        def enrol(number):
            if number == 30:
                Recognizer(bundle, gallery, "cpu").enroll("pike", photos("pike", 8))

        return watch(Recognizer(bundle, gallery, "cpu"), video, gated=gated, on_frame=enrol)

    (events, share), (expected, _) = run(True), run(False)
    assert events == expected and [event[:2] for event in events] == [(4, None), (30, "pike")] and share < 0.5


def test_a_close_call_is_never_held_and_a_clear_one_not_for_long(fbn, tmp_path):
    encode(video := tmp_path / "a.mp4", [COD.astype(np.uint8)] * 300, *CODECS["H.264"])
    assert 10 / HOLD_SECONDS <= 300 * watch(fbn, video, gated=True)[1] < 15
    fbn.enroll("twin", photos("cod", 40))
    assert watch(fbn, video, gated=True)[1] == 1


@pytest.mark.parametrize(
    ("plane", "area", "levels", "is_change"),
    [(0, 0, 0, False), (0, 16, 20, True), (1, 8, 20, True), (0, 2000, 2, True)],
    ids=["sensor-noise", "16-pixel-object", "colour-alone", "light"],
)
def test_what_counts_as_a_change_in_1080p(plane, area, levels, is_change):
    random, changes = np.random.default_rng(0), ChangeDetector(224)

    def planes():
        return [random.normal(100, 2, shape).astype(np.uint8) for shape in [(1080, 1920), (540, 960), (540, 960)]]

    first, second = planes(), planes()
    second[plane][3 : 3 + area, 5 : 5 + area] += levels
    assert changes.has_changed(first) and changes.has_changed(second) == is_change
