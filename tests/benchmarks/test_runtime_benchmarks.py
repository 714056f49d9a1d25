import re

import pytest
from click.testing import CliRunner

from fbn_benchmarks.cli import main
from tests.bundles import make_bundle, save_photos


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_bundle().save("model.fbn")
    return lambda *arguments: CliRunner().invoke(main, arguments, catch_exceptions=False).stdout


def test_scale_times_a_filled_gallery(bench):
    assert bench("scale", "--classes", "20").startswith("20 classes: enrol")


def test_scaled_decoding_keeps_the_answers(bench, tmp_path):
    save_photos(tmp_path / "photos", "cod", 3)
    report = bench("decoding", "--photos", "photos")
    assert float(re.search(r"largest ([\d.]+)\.", report)[1]) < 0.03
    assert "first choice: 100.0%" in report
