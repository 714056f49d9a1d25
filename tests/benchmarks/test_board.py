import os
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

from fbn_benchmarks.board import cli, steps
from fbn_runtime import Recognizer
from tests.bundles import BASE, make_bundle, photos


@pytest.fixture
def report(tmp_path, monkeypatch):
    """Runs some steps in a home that holds bobcats.fbn, after `startup` in each, and gives each one's section."""
    monkeypatch.chdir(tmp_path)
    for name, value in {"HOME": tmp_path, "FBN_CACHE": tmp_path / "cache", "FBN_MODEL": "bobcats.fbn"}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    make_bundle().save("bobcats.fbn")

    def run(*titles, startup=""):
        monkeypatch.setattr(steps, "STEPS", titles or steps.STEPS)
        Path("sitecustomize.py").write_text(f"import os, sys, time\nsys.modules['torch'] = None\n{startup}")
        result = CliRunner().invoke(cli.board, ["--seconds", "0.001"], catch_exceptions=False)
        assert result.exit_code == 0
        return dict(section.split("\n\n", 1) for section in Path("board.md").read_text().split("\n## ")[1:])

    return run


def test_the_report_needs_no_torch_and_leaves_out_what_is_private(report):
    with Recognizer("bobcats.fbn", backend="cpu") as fbn:
        fbn.enroll("lynx", photos("lynx", 3))
    files = set(Path().iterdir())
    before = {path: path.read_bytes() for path in files if path.is_file()}
    sections = report()
    text = "".join(sections.values())
    assert "numpy" in sections["Machine"] and "ok      ONNX Runtime" in sections["Install"]
    for work in ("batch of 1 ", "batch of 4 ", "batch of 16 ", "frame to label", "JPEG to label", "Enrol"):
        assert work in sections["cpu"]
    assert not any(word in text for word in ("WRONG", "FAILED", "CRASHED", "cut short"))
    assert not {"lynx", "bobcats.fbn", "stripes", *BASE} & set(text.replace(",", " ").split())
    assert {path.name for path in set(Path().iterdir()) - files} == {"board.md", "sitecustomize.py"}
    assert all(path.read_bytes() == content for path, content in before.items())


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_the_report_goes_on_after_a_crash_and_an_error(report):
    crash = "if 'cpu' in sys.orig_argv: print('So far', os.getcwd() + '/x'); os.abort()"
    sections = report("cpu", "no such step", "Machine", startup=crash)
    assert "So far ~/x" in sections["cpu"] and "CRASHED" in sections["cpu"]
    assert "FAILED" in sections["no such step"] and "KeyError" in sections["no such step"]
    assert "numpy" in sections["Machine"]


def test_a_step_that_hangs_is_ended(report, monkeypatch):
    monkeypatch.setattr(cli, "STEP_SECONDS", 0.2)
    assert "TIMED OUT" in report("cpu", startup="time.sleep(60)")["cpu"]


def test_wrong_probes_and_a_missing_model_are_reported(report):
    bundle = make_bundle()
    replace(bundle, probe_embeddings=-bundle.probe_embeddings).save("bobcats.fbn")
    assert report("cpu")["cpu"].count("WRONG") == len(steps.BATCHES)
    Path("bobcats.fbn").unlink()
    assert "no bundle at MODEL" in report("cpu")["cpu"]


def test_the_report_cannot_replace_a_gallery(report):
    Path("gallery.db").write_text("classes")
    assert CliRunner().invoke(cli.board, ["--out", "gallery.db"]).exit_code == 2
    assert Path("gallery.db").read_text() == "classes"
