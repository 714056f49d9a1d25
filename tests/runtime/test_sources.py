"""Opening and decoding what `watch` is given: odd and damaged videos, URLs and cameras."""

import http.server
import json
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

from fbn_benchmarks.field.videos import encode
from fbn_runtime.data.boxes import Box
from fbn_runtime.live.frames import Break, Feed
from fbn_runtime.live.sources import Source
from fbn_runtime.preprocessing import Preprocessing
from tests.bundles import SIZE, photo, photos
from tests.runtime.cameras import write_video


def read(video, size=SIZE, crop=None):
    with Feed(Source.parse(str(video)), Preprocessing(size), crop) as feed:
        return list(feed)


@contextmanager
def writing(path, codec, shape, pixel_format="yuv420p", **options):
    """The container, and a function that adds a frame to its video."""
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, 10)
        stream.codec_context.height, stream.codec_context.width, _ = shape
        stream.codec_context.pix_fmt = pixel_format
        yield container, lambda frame: container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())


@pytest.mark.parametrize(
    "shape", [(1080, 1920), (900, 960), (902, 1286), (300, 200)], ids=["1080p", "square", "odd-halves", "small"]
)
def test_a_frame_keeps_its_pixels_and_gives_the_network_nearly_a_photos(tmp_path, shape):
    y, x = np.indices(shape)
    grain = np.random.default_rng(0).normal(0, 10, (*shape, 1))  # sampling without averaging is off by 4
    rgb = (np.dstack([x / 12, y / 8, 40 * np.sin(x / 40)]) + 60 + grain).clip(0, 255).astype(np.uint8)
    encode(video := tmp_path / "a.mkv", [rgb], "ffv1", {})
    (frame,) = read(video, 224)
    assert frame.picture.shape == rgb.shape and frame.view.area == (0, 0, *shape[::-1])
    assert np.abs(frame.view.pixels.astype(int) - Preprocessing(224).pixels(rgb)).mean() < 2.5
    assert np.abs(frame.view.pixels.astype(int) - Preprocessing(224).pixels(frame.picture)).mean() < 1
    assert np.array_equal(read(video, 224, Box(7, 9, 107, 50))[0].picture, frame.picture[9:50, 7:107])


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv444p", "yuv420p10le"])
@pytest.mark.parametrize("color_range", ["MPEG", "JPEG"])
def test_the_colours_of_hd_video_are_kept(tmp_path, pixel_format, color_range):
    rgb = np.full((64, 64, 3), (40, 200, 60), np.uint8)  # 25 levels off if it is taken for BT.601
    with writing(video := tmp_path / "a.mkv", "ffv1", rgb.shape, pixel_format) as (container, _):
        frame = av.VideoFrame.from_ndarray(rgb, "rgb24").reformat(
            format=pixel_format, dst_colorspace="ITU709", dst_color_range=color_range
        )
        (stream,) = container.streams
        stream.codec_context.colorspace, stream.codec_context.color_range = 1, frame.color_range
        container.mux(stream.encode(frame))
    (frame,) = read(video)
    assert max(np.abs(each - rgb[0, 0].astype(int)).max() for each in (frame.picture, frame.view.pixels)) <= 4


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_phones_video_is_turned_upright(tmp_path, turns):
    upright = cv2.resize(np.uint8([[0, 80], [160, 240]]), (48, 64))[..., None].repeat(3, 2)
    stored = np.ascontiguousarray(np.rot90(upright, -turns))
    with writing(video := tmp_path / "a.mp4", "libx264", stored.shape) as (container, add):
        container.streams[0].set_display_rotation(90 * turns)
        add(stored)
    assert np.abs(read(video)[0].picture.astype(int) - upright).mean() < 4


@pytest.mark.parametrize("bad", [0, 10, 29])
def test_a_damaged_frame_is_skipped_and_told(edge, bad):
    with writing(video := Path("a.avi"), "mjpeg", (32, 40, 3), "yuvj420p") as (_, add):
        for picture in photos("cod", 20) + photos("eel", 10):
            add(picture)
    start, stop = list(re.finditer(rb"(?s)\xff\xd8.*?\xff\xd9", content := video.read_bytes()))[bad].span()
    video.write_bytes(content[:start] + bytes(stop - start) + content[stop:])
    result = edge("watch", video)
    assert json.loads(result.stdout.splitlines()[-1])["frame"] == 24
    assert f"near frame {bad}." in result.stderr and "29 frames, and dropped 0. Skipped 1 damaged" in result.stderr


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4", "a.avi"])
def test_sound_that_outlasts_the_picture_is_no_fault_but_a_cut_is(tmp_path, caplog, name):
    options = {"movflags": "faststart"} if name == "a.mp4" else {}  # or a cut takes the index
    with writing(video := tmp_path / name, "mpeg4", (32, 40, 3), **options) as (container, add):
        sound = container.add_stream("mp2", 16_000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 96_000), np.int16), "s16", "mono")
        silence.sample_rate, silence.pts = 16_000, 0
        container.mux(sound.encode(silence))
        for picture in photos("cod", 30):
            add(picture)
    assert len(read(video)) == 30 and not caplog.text
    video.write_bytes(video.read_bytes()[: video.stat().st_size // 3])
    assert len(read(video)) < 30 and "cut short" in caplog.text


def test_a_title_in_another_encoding_is_no_obstacle(tmp_path):
    with writing(video := tmp_path / "a.avi", "mpeg4", (32, 40, 3)) as (container, add):
        container.metadata["title"] = "cafe"
        add(photo("cod", 0))
    video.write_bytes(video.read_bytes().replace(b"cafe", "café".encode("latin-1")))
    assert len(read(video)) == 1


@pytest.mark.parametrize("is_live", [True, False])
def test_an_mp4_at_a_url_is_live_unless_it_has_a_length(tmp_path, is_live):
    with writing(video := tmp_path / "a.mp4", "mpeg4", (32, 40, 3), movflags="frag_keyframe+empty_moov") as (_, add):
        for picture in photos("cod", 30):
            add(picture)

    class Camera(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            if not is_live:
                self.send_header("Content-Length", video.stat().st_size)
            self.end_headers()
            self.wfile.write(video.read_bytes())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Camera) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        with Feed(Source.parse(f"http://127.0.0.1:{server.server_port}/a.mp4"), Preprocessing(SIZE)) as feed:
            frames = iter(feed)
            assert any(isinstance(frame, Break) for frame in frames) == is_live
            assert (next(frames, None) is not None) == is_live
        server.shutdown()


def test_what_a_c_library_prints_stays_out_of_the_events(edge):
    """As nvarguscamerasrc does, with a line that is flushed and one that waits for the exit."""
    program = """
import ctypes, sys
from fbn_runtime.cli import main
from fbn_runtime.live.sources import Source
def chatter(source, really_open=Source.open, libc=ctypes.CDLL(None)):
    libc.puts(b"GST_ARGUS: 1"), libc.fflush(None), libc.puts(b"GST_ARGUS: 2")
    return really_open(source)
Source.open = chatter
main(["watch", "a.avi"])"""
    write_video("a.avi", [photo("cod", 1)] * 8)
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert [json.loads(line)["label"] for line in done.stdout.splitlines()] == ["cod"]
    assert done.stderr.count("GST_ARGUS") == 2


class Webcam:
    """In place of OpenCV's driver. Like V4L2, it settles on the nearest mode that the format has."""

    def __init__(self, target, api):
        self.api, self.asked = api, {}
        Webcam.last = self

    def set(self, setting, value):
        self.asked[setting] = value

    def get(self, setting):
        is_compressed = next(iter(self.asked.items())) == (cv2.CAP_PROP_FOURCC, cv2.VideoWriter_fourcc(*"MJPG"))
        is_slow = self.asked[cv2.CAP_PROP_FRAME_WIDTH] > 640 and not is_compressed
        return 5 if setting == cv2.CAP_PROP_FPS and is_slow else self.asked[setting]

    def read(self):
        return True, np.full((int(self.get(cv2.CAP_PROP_FRAME_HEIGHT)), 8, 3), (255, 0, 0), np.uint8)

    isOpened = release = lambda self: True


@pytest.mark.parametrize(
    ("mode", "height", "notice"),
    [(None, 480, ""), ("1920x1080", 1080, ""), ("1280x720@60", 720, ""), ("1920x1080@30:yuyv", 1080, "1920x1080@5")],
)
def test_a_camera_is_opened_through_v4l2_in_a_quick_mode(monkeypatch, caplog, mode, height, notice):
    monkeypatch.setattr(cv2, "VideoCapture", Webcam)
    rgb = next(iter(Source.parse("0", mode).open())).rgb()
    assert Webcam.last.api == cv2.CAP_V4L2 and len(rgb) == height and tuple(rgb[0, 0]) == (0, 0, 255)
    assert notice in caplog.text and bool(caplog.text) == bool(notice)


@pytest.mark.parametrize(("source", "mode"), [("0", "1080p"), ("0", "640x480@0"), ("rtsp://cam/live", "640x480")])
def test_a_camera_mode_that_cannot_apply_is_refused(edge, source, mode):
    assert "camera mode" in edge("watch", source, "--camera-mode", mode, code=1).stderr
