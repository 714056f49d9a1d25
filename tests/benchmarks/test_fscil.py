import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from fbn_benchmarks.cli import main
from fbn_benchmarks.fscil.protocol import Protocol
from fbn_benchmarks.fscil.run import auroc
from fbn_runtime import FbnError
from tests.bundles import BASE, make_bundle, save_photos

SESSIONS = [list(BASE), ["pike", "perch"], ["tench"]]


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sessions").mkdir()
    for number, session in zip((1, 2, 10), SESSIONS, strict=True):
        Path(f"sessions/session_{number}.txt").write_text("".join(f"train/{name}/0.png\n" for name in session))
        for name in session:
            save_photos(Path("train", name), name, 8)
            save_photos(Path("test", name), name, 4, first=100)
    return Path()


@pytest.mark.parametrize("base", [BASE, ()], ids=["base-in-the-bundle", "base-enrolled"])
def test_fscil_scores_each_session_beside_its_peers(data, base):
    make_bundle(base=base).save("model.fbn")
    result = CliRunner().invoke(main, ["fscil", "--data", ".", "--draws", "2"], catch_exceptions=False)
    assert result.exit_code == 0 and Path("fscil.png").exists()
    results = json.loads(Path("fscil.json").read_text())
    assert results["classes_by_session"] == [6, 8, 9]
    assert list(results["heads"]) == ["fbn", "mean prototypes", "SimpleShot"]
    for row in results["heads"].values():
        assert row["last"] == pytest.approx((6 * row["base"] + 3 * row["new"]) / 9, abs=0.01) and row["last"] > 80
        assert row["drop"] == pytest.approx(row["sessions"][0] - row["sessions"][-1], abs=0.01)
    assert results["unknowns"]["auroc"] > 90


def test_session_lists_may_come_from_windows(data):
    Path("sessions/session_2.txt").write_bytes(b"\xef\xbb\xbfpike\\0.png\r\n\r\ntrain\\perch\\0.png \r\n")
    assert Protocol.read(data, BASE).sessions == SESSIONS


def test_a_model_that_has_seen_a_new_class_is_refused(data):
    with pytest.raises(FbnError, match="base classes are not those"):
        Protocol.read(data, (*BASE, "pike"))


def test_auroc_by_hand():
    assert auroc(np.array([3, 2]), np.array([1, 2])) == 3.5 / 4
