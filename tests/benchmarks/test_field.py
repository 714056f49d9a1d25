import itertools
import json

from click.testing import CliRunner
from PIL import Image

from fbn_benchmarks.field import serving, uploads, watching
from fbn_benchmarks.field.cli import PARTS, field
from tests.bundles import photo


def test_every_part_runs_and_checks_its_answers(tmp_path, monkeypatch):
    for module in (serving, watching):
        monkeypatch.setattr(module, "SIZES", {"VGA": (64, 48), "1080p": (96, 56)})
    monkeypatch.setattr(uploads, "PHONE", (300, 200))
    monkeypatch.setattr(uploads, "_loads", lambda loads=uploads._loads: itertools.islice(loads(), 2))
    watching.tiny_bundle().save(tmp_path / "model.fbn")
    for kind in ("pike", "perch"):
        Image.fromarray(photo(kind, 0)).save(tmp_path / f"{kind}.png")
    options = {"model": tmp_path / "model.fbn", "photos": tmp_path, "out": tmp_path / "field.json"}
    options |= {"backend": "cpu", "seconds": 0.05, "frames": 1000}
    result = CliRunner().invoke(field, [f"--{name}={value}" for name, value in options.items()], catch_exceptions=False)
    assert result.exit_code == 0, result.output

    figures = json.loads((tmp_path / "field.json").read_text())
    assert list(figures) == list(PARTS) and all(figures.values())
    assert figures["serve"]["of those requests and enrolments failed"] == 0
    assert [value for name, value in figures["watch"].items() if "1 is yes" in name] == [1] * 8
    assert 0 < figures["memory"]["MB of sightings, under a cap of 0.25"] <= 0.25
