import gc
import itertools
import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fbn_benchmarks.field.camera import LoopbackCamera
from fbn_runtime import FbnError, Prediction, Recognizer
from fbn_runtime.cli.watch import until_stopped
from fbn_runtime.live.decoders import Decoded
from fbn_runtime.live.events import Steadier
from fbn_runtime.live.frames import Feed, Frame
from fbn_runtime.live.sightings import Sightings
from fbn_runtime.live.sources import Source, has_gstreamer
from fbn_runtime.live.watcher import Watcher
from fbn_runtime.preprocessing import Preprocessing
from tests.bundles import SIZE, photo, photos
from tests.runtime.cameras import scene, scenes, service, wait_until, write_video

PASSWORD = "hunter2/p@ss"


def frame(number, picture):
    return Frame(number, number / 10, Decoded.of(picture), Preprocessing(SIZE))


def events(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.parametrize(
    ("frames", "told"),
    [
        ("aaaaaaaa", "4a"),
        ("aaaaabaabbaaa", "4a"),
        ("aaaaabbbbb", "4a 9b"),
        ("aaaaabb?bbb", "4a 10b"),
        ("aaaaa" + "ba" * 20, "4a"),
        ("aaaaa" + "bc" * 20, "4a 11?"),
        ("ab" * 20, "6?"),
    ],
    ids=["still", "glitches", "change", "noisy-change", "flicker", "flicker-of-others", "never-steady"],
)
def test_only_steady_changes_are_told(frames, told):
    steadier = Steadier(5)
    changes = [
        f"{number}{steadier.seen.label or '?'}"
        for number, label in enumerate(frames)
        if steadier.add([Prediction(None, None if label == "?" else label, 0.9)])
    ]
    assert " ".join(changes) == told


def test_a_video_gives_an_event_for_each_change(edge):
    cod, eel = [photo("cod", 1)], [photo("eel", 1)]
    write_video(Path("12:30 dive!.avi").absolute(), cod * 8 + eel * 2 + cod * 5 + eel * 10 + photos("pike", 10))
    result = edge("watch", "12:30 dive!.avi")
    found = events(result)
    assert [(each["frame"], each["label"]) for each in found] == [(4, "cod"), (19, "eel"), (29, None)]
    assert list(found[0]) == ["event", "time", "frame", "seconds", "label", "confidence", "top"]
    assert found[1]["seconds"] == 1.9 and "35 frames, and dropped 0" in result.stderr
    assert len(events(edge("watch", "12:30 dive!.avi", "--steady", 1))) == 5


def test_a_clip_too_short_to_be_steady_still_gets_its_label(edge):
    assert [each["label"] for each in events(edge("watch", write_video("a.avi", [photo("cod", 1)] * 2)))] == ["cod"]


def test_a_video_that_is_cut_short_says_so(edge):
    video = write_video(Path("a.avi"), photos("cod", 60))
    video.write_bytes(video.read_bytes()[: video.stat().st_size // 2])
    assert "of about 60 frames" in edge("watch", video).stderr


def test_a_crop_applies_to_the_frames(edge):
    write_video("a.avi", [np.hstack([photo("eel", 1), photo("cod", 1)])] * 5)
    assert events(edge("watch", "a.avi", "--crop", "40,0,80,32"))[0]["label"] == "cod"
    assert "80×32" in edge("watch", "a.avi", "--crop", "0,0,99,32", code=1).stderr


def test_a_stream_is_followed_through_a_break_and_an_enrolment(edge, monkeypatch):
    with LoopbackCamera(scene("pike"), password=PASSWORD) as camera:
        camera.stop()
        monkeypatch.setenv("FBN_SOURCE", camera.url)
        with service("watch") as watch:
            watch.notice("Trying again")  # the camera starts later than we do
            camera.start()
            assert watch.event()["label"] is None
            with Recognizer() as other:
                other.enroll("pike", scenes("pike", 5))
            assert watch.event()["label"] == "pike"
            camera.stop()
            assert watch.event()["event"] == "lost"
            camera.start()
            assert watch.event()["label"] == "pike"
            code, output = watch.stop()
    assert code == 0 and f"Lost rtsp://127.0.0.1:{camera.port}." in output
    assert "hunter2" not in output and "Traceback" not in output


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_the_wait_for_a_camera_that_refuses_the_password(edge, how):
    with LoopbackCamera(scene("cod")) as camera, service("watch", camera.url.replace("secret", "hunter2")) as watch:
        watch.notice("password")
        code, output = watch.stop(how)
    assert code == 0 and "hunter2" not in output and "Watched 0 frames" in output


def test_a_repeated_signal_does_not_cut_the_closing_short():
    steps = []
    with until_stopped():
        try:
            signal.raise_signal(signal.SIGTERM)
            steps.append("went on")
        finally:
            signal.raise_signal(signal.SIGTERM)
            steps.append("closed")
    assert steps == ["closed"]


def test_a_slow_reader_gets_the_newest_frame():
    with LoopbackCamera(scene("cod"), fps=100) as camera, Feed(Source.parse(camera.url), Preprocessing(SIZE)) as feed:
        frames = iter(feed)
        first = next(frames)
        camera.show(scene("eel"))
        sent = camera.sent
        wait_until(lambda: feed.dropped > sent + 20)
        second = next(frames)
    assert second.number > first.number + 20
    assert np.abs(second.picture.mean((0, 1)) - np.mean(scene("eel"), (0, 1))).max() < 4


def test_a_new_class_shows_on_the_very_next_frame(fbn, bundle, gallery):
    def frames():
        for number in range(12):
            if number == 9:
                Recognizer(bundle, gallery, "cpu").enroll("pike", photos("pike", 5))
            yield frame(number, photo("pike", 0))

    assert [(event.frame, event.seen.label) for event in Watcher(fbn).events(frames())] == [(4, None), (9, "pike")]


def test_nothing_piles_up(fbn, tmp_path):
    """`fbn-bench field` measures the whole process over 100,000 frames."""
    pictures = itertools.cycle(picture for kind in ("cod", "pike") for picture in photos(kind, 10))
    watcher = Watcher(fbn, sightings=Sightings(tmp_path / "unknown", fbn))
    stream = watcher.events(frame(number, next(pictures)) for number in itertools.count())

    def held_after(changes):
        assert len(list(itertools.islice(stream, changes))) == changes
        gc.collect()
        return len(gc.get_objects())

    before = held_after(10)
    assert held_after(100) - before < 300  # over 1,000 frames; SQLite lets up to 200 of its cursors' references lie


@pytest.mark.parametrize(
    ("text", "kind", "name"),
    [
        ("0", "camera", "camera 0"),
        ("/dev/video2", "camera", "/dev/video2"),
        ("rtsp://admin:hunter2@cam:554/live", "stream", "rtsp://cam:554"),
        ("rtsp://admin:a@hunter2@[::1]/live", "stream", "rtsp://[::1]"),
        ("rtsp://admin:hunter2/#?@cam/live", "stream", "rtsp://…"),
        ("http://cam/video?user=admin&pwd=a@hunter2", "stream", "http://…"),
        ("rtsp://cam/user=admin_password=hunter2!.sdp", "stream", "rtsp://cam"),
        ("rtsp://admin:hunter2", "stream", "rtsp://…"),
        ("rtspsrc location=rtsp://cam user-pw=hunter2 ! decodebin", "pipeline", "the rtspsrc pipeline"),
    ],
)
def test_a_source_has_a_name_without_its_password(text, kind, name):
    source = Source.parse(text)
    assert (source.kind, source.name) == (kind, name) and "hunter2" not in repr(source)


@pytest.mark.parametrize("end", ["", " ! appsink", "!appsink drop=1"])
def test_a_pipeline_always_ends_in_bgr(end):
    target = Source.parse(f"videotestsrc ! queue{end}").target
    assert target.startswith("videotestsrc ! queue ! videoconvert ! video/x-raw,format=BGR ! appsink")
    assert target.count("appsink") == 1 and ("drop=1" in target) == ("drop=1" in end)


def test_a_pipeline_runs_or_the_missing_part_is_named(edge):
    pipeline = f"filesrc location={write_video('a.avi', [photo('cod', 1)] * 8)} ! decodebin"
    if has_gstreamer():
        assert [each["label"] for each in events(edge("watch", pipeline))] == ["cod"]
        assert "Watched 6 frames" in edge("watch", "videotestsrc", "num-buffers=6", "!", "queue").stderr
    else:
        assert "without GStreamer. Run: " in edge("watch", pipeline, code=1).stderr


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("none.mp4", "'none.mp4' is no video file"),
        ("notes.mp4", "no video, or is damaged"),
        ("admin:hunter2@cam/live", "The source is no"),
        ("/dev/video9999", "plugged in"),
    ],
)
def test_a_bad_source_gets_one_line(edge, source, message):
    Path("notes.mp4").write_text("notes" * 99)
    done = subprocess.run([sys.executable, "-m", "fbn_runtime.cli", "watch", source], capture_output=True, text=True)
    (line,) = done.stderr.splitlines()  # OpenCV's own complaints pass by Python, so this needs a process
    assert done.returncode == 1 and message in line and "hunter2" not in line and not done.stdout


def test_no_steadiness_is_refused():
    with pytest.raises(FbnError, match="at least one"):
        Steadier(0)
