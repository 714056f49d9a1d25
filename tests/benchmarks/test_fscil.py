import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from fbn_benchmarks.cli import main
from fbn_benchmarks.costs import costs
from fbn_benchmarks.fscil import peers
from fbn_benchmarks.fscil.ablation import TRANSFORMS, variants
from fbn_benchmarks.fscil.figures import auroc, figures
from fbn_benchmarks.fscil.protocol import Protocol
from fbn_benchmarks.fscil.run import Run
from fbn_runtime import FbnError, Recognizer
from fbn_runtime.backends import open_backend
from fbn_runtime.head.whitening import unit
from fbn_training.models.resnet import Architecture
from fbn_training.recipe import Recipe
from tests.bundles import BASE, make_bundle, save_photos

SESSIONS = [list(BASE), ["pike", "perch"], ["tench"]]


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sessions").mkdir()
    for number, session in zip((1, 2, 10), SESSIONS, strict=True):
        lines = [f"train/{name}/{shot}.jpg\n" for name in session for shot in (6, 0, 3)]  # the files are PNG
        Path(f"sessions/session_{number}.txt").write_text("".join(lines))
        for name in session:
            save_photos(Path("train", name), name, 8)
            save_photos(Path("test", name), name, 4, first=100)
    return Path()


def bench(*arguments):
    return CliRunner().invoke(main, [*arguments, "--data", ".", "--draws", "2"], catch_exceptions=False)


@pytest.mark.parametrize("base", [BASE, ()], ids=["base-in-the-bundle", "base-enrolled"])
def test_fscil_scores_each_session_beside_its_peers(data, base):
    make_bundle(base=base).save("model.fbn")
    assert "Official shots" in bench("fscil").stdout and Path("fscil.png").exists()
    results = json.loads(Path("fscil.json").read_text())
    assert (results["classes_by_session"], results["shots"], results["draws"]) == ([6, 8, 9], 3, 2)
    for heads in (results["official"], results["heads"]):
        assert list(heads) == ["fbn", "mean prototypes", "tuned prototypes", "SimpleShot"]
        assert all(row["last"] > 80 for row in heads.values())
    assert results["unknowns"]["auroc"] > 90


def test_our_figures_are_those_of_the_recognizer_even_where_it_is_wrong(data):
    for name, other in (("pike", "cod"), ("eel", "tench")):
        save_photos(Path("test", name), other, 3, first=200)
    bundle = make_bundle()
    protocol = Protocol.read(data, BASE)
    found = Run(protocol, bundle, open_backend("cpu", bundle)).measure(None, 1)["official"]["fbn"]
    with Recognizer(bundle, "g.db", "cpu") as fbn:
        for session in protocol.official:
            fbn.enroll_classes(session)
        right = [[each.top[0].label == name for each in fbn.predict(paths)] for name, paths in protocol.test.items()]
    assert found["last"] == pytest.approx(100 * np.mean([np.mean(each) for each in right]), abs=0.01)
    assert found["last"] < 95


def test_a_recipe_is_trained_once_and_validated_without_test_photos_or_new_classes(data):
    for folder in ("test", "train/pike", "train/perch", "train/tench"):
        shutil.rmtree(folder)
    Path("r.toml").write_text("size = 8\nwidth = 8\nepochs = 1\n")
    assert bench("fscil", "--validate", "--recipe", "r.toml").exit_code == 0
    first, trained = json.loads(Path("fscil.json").read_text()), Path("fscil.safetensors").stat().st_mtime_ns
    assert first["validation"] and first["classes_by_session"] == [4, 6] and not first["official"]
    assert first["training"]["seconds"] > 0 and first["training"]["recipe"]["width"] == 8
    bench("fscil", "--validate", "--recipe", "r.toml")
    assert json.loads(Path("fscil.json").read_text()) == first
    Path("r.toml").write_text("size = 8\nwidth = 8\nepochs = 2\n")
    assert "epochs was 1, now 2" in bench("fscil", "--validate", "--recipe", "r.toml").stderr
    assert Path("fscil.safetensors").stat().st_mtime_ns == trained


def test_validation_parts_each_base_class_into_a_head_and_a_tail(data):
    protocol = Protocol.validation(data)
    assert protocol.sessions == [["bass", "bream", "eel", "ling"], ["cod", "sole"]]
    assert protocol.train["cod"] + protocol.test["cod"] == [Path(f"train/cod/{number}.png") for number in range(8)]


def test_official_shots_are_the_listed_ones(data):
    assert Protocol.read(data).official[1] == {"tench": [Path(f"train/tench/{shot}.png") for shot in (6, 0, 3)]}
    Path("train/tench/3.png").unlink()
    with pytest.raises(FbnError, match="lists the shot '3'"):
        Protocol.read(data)


def test_draws_that_cannot_differ_count_as_one(data):
    make_bundle().save("model.fbn")
    assert "there is one draw" in bench("fscil", "--shots", "8").stderr
    assert json.loads(Path("fscil.json").read_text())["draws"] == 1


def test_figures_by_hand():
    truth = np.array([0, 0, 0, 1, 2])
    found = figures([np.array([0, 0, 0, 1, 0]), np.array([0, 2, 2, 1, 2])], truth, [2, 3])
    assert found["sessions"] == pytest.approx([100, 700 / 9]) and found["sessions_by_photo"] == [100, 60]
    expected = {"average": 800 / 9, "base": 200 / 3, "new": 100, "harmonic_mean": 80, "drop": 200 / 9}
    assert {key: found[key] for key in expected} == pytest.approx(expected)


def test_prototypes_are_tuned_as_autograd_would():
    earlier, *classes = unit(np.random.default_rng(0).random((3, 4, 10)))
    head = peers.TunedPrototypes(earlier[:, None], earlier)
    new = torch.tensor(head.means(classes), requires_grad=True)
    optimiser = torch.optim.SGD([new], peers.RATE, peers.MOMENTUM, dampening=peers.MOMENTUM)
    for _ in range(peers.STEPS):
        prototypes = torch.nn.functional.normalize(torch.cat([torch.tensor(earlier), new]))
        logits = peers.SCALE * torch.tensor(np.concatenate(classes)) @ prototypes.T
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(logits, torch.tensor([4] * 4 + [5] * 4)).backward()
        optimiser.step()
    np.testing.assert_allclose(head.learn(classes, earlier), new.detach(), atol=1e-9)
    assert np.abs(new.detach().numpy() - head.means(classes)).max() > 0.05


def test_session_lists_may_come_from_windows(data):
    Path("sessions/session_2.txt").write_bytes(b"\xef\xbb\xbfpike\\0.png\r\n\r\ntrain\\perch\\0.png \r\n")
    assert Protocol.read(data, BASE).sessions == SESSIONS


def test_a_model_that_has_seen_a_new_class_is_refused(data):
    with pytest.raises(FbnError, match="base classes are not those"):
        Protocol.read(data, (*BASE, "pike"))


def test_auroc_by_hand():
    assert auroc(np.array([3, 2]), np.array([1, 2])) == 3.5 / 4


def test_ablation_trains_each_distinct_variant_once(data):
    Path("r.toml").write_text('size = 8\nwidth = 16\nepochs = 1\ntransforms = "rot4"\n')
    arguments = ["ablation", "--recipe", "r.toml", "--only=rot4", "--only=none-equal-parameters", "--only=gamma-0.1"]
    assert "tuned prototypes" in bench(*arguments).stdout
    banked, plain, twin = json.loads(Path("ablation.json").read_text())["variants"].values()
    assert twin == banked and len(list(Path("ablation").glob("*.safetensors"))) == 2
    assert plain["parameters"] == pytest.approx(banked["parameters"], rel=0.02)
    assert plain["multiply_adds"] < banked["multiply_adds"] / 3


def test_sets_of_transforms_cost_the_same_arithmetic():
    recipes, image = variants(Recipe(size=8, width=16)), torch.zeros(1, 8, 8, 3)
    found = [costs(Architecture.of(recipes[name]).build(), image) for name in TRANSFORMS]
    assert len({each.multiply_adds for each in found}) == 1
    assert [found[0].parameters / each.parameters for each in found] == pytest.approx([1, 2, 2, 4, 8])
    assert costs(torch.nn.Conv2d(3, 4, 3), torch.zeros(1, 3, 4, 4)) == (4 * 27 + 4, 4 * 27 * 4)


def test_tradeoff_reuses_results_but_only_a_models_own(data):
    make_bundle().save("a.fbn")
    make_bundle(seed=1).save("b.fbn")
    bench("fscil", "--model", "a.fbn", "--out", "a.json")
    measured = Path("a.json").stat().st_mtime_ns
    models = ["--model", "A", "a.fbn", "a.json", "--model", "B", "b.fbn", "b.json"]
    assert bench("tradeoff", "--seconds", "0.02", *models).exit_code == 0
    rows = json.loads(Path("tradeoff.json").read_text())["models"]
    assert rows["B"]["last"] == json.loads(Path("b.json").read_text())["heads"]["fbn"]["last"]
    assert rows["A"]["median_ms"] > 0 and Path("tradeoff.png").exists()
    assert Path("a.json").stat().st_mtime_ns == measured
    assert "results of another model" in bench("tradeoff", "--model", "B", "b.fbn", "a.json").stderr
