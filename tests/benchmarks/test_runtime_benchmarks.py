import re

import pytest
from click.testing import CliRunner

from fbn_benchmarks.cli import main
from fbn_benchmarks.scale import measure
from fbn_runtime.gallery import Gallery
from tests.bundles import make_bundle, save_photos


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_bundle().save("model.fbn")
    return lambda *arguments: CliRunner().invoke(main, arguments, catch_exceptions=False).stdout


def test_scale_prints_a_time_for_each_step(bench):
    lines = [line.split(" classes: ") for line in bench("scale", "--classes", "3", "--classes", "20").splitlines()]
    assert [size for size, _ in lines] == ["3", "20"]
    scoring = [f"{step} {batch}" for batch in (1, 8, 256) for step in ("score", "bare product")]
    for _, figures in lines:
        times = dict(figure.rsplit(" ", 1) for figure in figures.split(", "))
        assert list(times) == ["enrol five shots", "open", *scoring] and all(float(ms) > 0 for ms in times.values())


def test_scale_times_a_gallery_that_is_filled_and_needs_no_embedding(tmp_path, caplog):
    bundle = make_bundle()
    with caplog.at_level("INFO", "fbn"):
        measure(bundle, tmp_path / "gallery.db", 20)
    shots = [info.shots for info in Gallery(tmp_path / "gallery.db").classes()]
    assert shots == [1] * 20 + [5] * 9 and "Embedding" not in caplog.text


def test_scaled_decoding_keeps_the_answers(bench, tmp_path):
    save_photos(tmp_path / "photos", "cod", 3)
    report = bench("decoding", "--photos", "photos")
    assert float(re.search(r"largest ([\d.]+)\.", report)[1]) < 0.03
    assert "first choice: 100.0%" in report
