import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from fbn_benchmarks.cli import main
from fbn_benchmarks.drawn_fish import KINDS, draw_folders
from fbn_benchmarks.fscil.protocol import Protocol
from fbn_benchmarks.imco import methods
from fbn_benchmarks.imco.trial import OURS, Trial, read_photos
from fbn_runtime.data.folders import class_folders
from fbn_runtime.data.views import embed_views
from fbn_runtime.head.classifier import Head
from fbn_runtime.head.prototypes import Prototype
from fbn_training.checkpoint import Checkpoint
from fbn_training.classification.session import PhotoSession
from fbn_training.classification.tail import Tail
from fbn_training.compressing import session as compressing
from fbn_training.recipe import Recipe
from fbn_training.training import train
from fbn_training.tuning import tune

NAMES = list(KINDS)[:6]
SESSIONS = [NAMES[:3], NAMES[3:5], NAMES[5:]]
METHODS = ["baseline", "Implanting", "+ fusion", "+ importance", "+ error guidance", "naive fine-tuning", "EWC", "IMM"]
RECIPE = """arch = "resnet8"
size = 8
width = 8
transforms = "none"
upright = true
epochs = 3
batch_size = 8
hold_out = 0
"""


@pytest.fixture(scope="module", autouse=True)
def short_sessions():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compressing, "STEPS", 6)
        patch.setattr("fbn_training.classification.session.PROBES", 64)
        yield


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A finished run of two seeds, beside a row of another data set."""
    root = tmp_path_factory.mktemp("imco")
    draw_folders(root / "fish/train", NAMES, 6, seed=0, size=16)
    draw_folders(root / "fish/test", NAMES, 8, seed=1, size=16)
    (root / "fish/sessions").mkdir()
    for number, session in enumerate(SESSIONS):
        lines = [f"{name}/000{shot}.jpg\n" for name in session for shot in range(3)]
        (root / f"fish/sessions/{number}.txt").write_text("".join(lines))
    (root / "r.toml").write_text(RECIPE)
    (root / "imco.json").write_text('[{"dataset": "other"}, {"dataset": "fish"}]')
    assert "+ error guidance" in bench(root, "--seeds", 2, "--out", root / "imco.json").stdout
    return root


def bench(root, *arguments):
    arguments = ("--data", root / "fish", "--recipe", root / "r.toml", "--work", root / "work", *arguments)
    return CliRunner().invoke(main, ["imco", *map(str, arguments)], catch_exceptions=False)


def session_of(root):
    checkpoint = Checkpoint.load(root / "work/fish/seed0-implanting.safetensors")
    names = [checkpoint.base.names[label] for label in checkpoint.sample_labels[::3]]
    session = PhotoSession(Tail(checkpoint.embedder), checkpoint.sample[::3], names, Recipe(), 1)
    return session, session.task(checkpoint.base.calibration, checkpoint.base.prototypes())


def test_there_is_a_row_for_each_method_and_head_and_other_data_keep_theirs(root):
    other, *rows = json.loads((root / "imco.json").read_text())
    assert other == {"dataset": "other"}
    assert [(row["dataset"], row["method"], row["head"]) for row in rows] == [
        ("fish", method, head) for method in METHODS for head in ("mean prototypes", "fbn")
    ]
    for row in rows:
        assert row["last"] == pytest.approx((row["base"] + row["new"]) / 2, abs=0.01) and row["last"] > 100 / 6
        assert row["last"] == pytest.approx(np.mean(row["last_by_seed"]), abs=0.01) and row["seeds"] == 2
        assert row["base"] <= row["base_alone"] and row["new"] <= row["new_alone"]
        assert row["gap"] == pytest.approx(row["last_recomputed"] - row["last"], abs=0.01)


def test_a_stopped_run_does_only_what_is_missing_and_ends_the_same(root):
    expected, work = (root / "imco.json").read_text(), root / "work/fish"
    (work / "seed1.json").unlink()
    kept = {path: path.stat().st_mtime_ns for path in work.iterdir()}
    bench(root, "--seeds", 2, "--out", root / "imco.json")
    assert (root / "imco.json").read_text() == expected
    assert {path: path.stat().st_mtime_ns for path in kept} == kept


@pytest.mark.parametrize("name", ["baseline", "implanting"])
def test_sharing_the_first_epochs_gives_the_network_of_a_run_of_its_own(root, tmp_path, name):
    recipe = replace(Recipe.load(root / "r.toml"), implanting=name == "implanting", seed=1)
    train(Protocol.read(root / "fish").base, recipe, tmp_path / "alone")
    assert (tmp_path / "alone").read_bytes() == (root / f"work/fish/seed1-{name}.safetensors").read_bytes()


def test_the_figures_are_those_of_the_product(root, tmp_path):
    protocol, source = Protocol.read(root / "fish"), root / "work/fish/seed0-implanting.safetensors"
    checkpoint, recipe = Checkpoint.load(source), Recipe.load(root / "r.toml")
    preprocessing = checkpoint.embedder.preprocessing
    trial = Trial(checkpoint, recipe, *read_photos(protocol, preprocessing))
    found = trial.measure(protocol.official, {"+ importance": 0.05}, "frozen")

    for number, session in enumerate(protocol.official):
        for name, paths in session.items():
            (folder := tmp_path / f"shots{number}" / name).mkdir(parents=True)
            for path in paths:
                shutil.copy(path, folder)
        tune(source, folder.parent, source := tmp_path / f"tuned{number}", "importance", 0.05, seed=number)
    tuned = Checkpoint.load(source)
    head, embed = Head.from_base(tuned.base), tuned.embedder.embed
    for name, paths in (item for session in protocol.official for item in session.items()):
        vectors = embed_views(embed, preprocessing.read_all(paths)[0], preprocessing.views)
        head.table.put(name, Prototype.of(tuned.base.calibration.whitening(vectors)))
    right = [
        decision.top[0].label == name
        for name, paths in class_folders(root / "fish", "test").items()
        for decision in head.decide(embed(preprocessing.read_all(paths)[0]))
    ]
    assert found["+ importance"][OURS]["last"] == pytest.approx(100 * np.mean(right))
    assert found["+ importance"][OURS] != found["frozen"][OURS]


def test_validation_needs_no_test_photo_and_writes_no_results(root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(root, "copy", ignore=shutil.ignore_patterns("test", "work", *NAMES[3:]))
    result = bench(Path("copy"), "--validate", "--seeds", 1, "--rate-factor", 2)
    assert "fish-validation, fbn" in result.stdout and not Path("benchmarks").exists()


def test_rates_are_not_chosen_on_test_photos_and_a_foreign_file_is_kept(root):
    assert "needs --validate" in bench(root, "--rate-factor", 2).stderr
    assert "something other" in bench(root, "--out", root / "r.toml").stderr
    assert (root / "r.toml").read_text() == RECIPE


def test_fisher_information_is_the_mean_square_of_each_views_gradient(root, monkeypatch):
    monkeypatch.setattr(methods, "FISHER_DRAWS", 200)
    session, task = session_of(root)
    losses, weight = session.outcome(task, 0).losses, session.tail.weights[1]
    exact = torch.stack([torch.autograd.grad(loss, weight, retain_graph=True)[0] for loss in losses]).square().mean(0)
    assert (methods.fisher(session, task)[1] - exact).norm() < 0.15 * exact.norm()


def test_imm_averages_the_networks_and_ewc_holds_back_where_the_information_is(root):
    def change(make):
        session, task = session_of(root)
        start = session.tail.weights[1].detach().clone()
        make(session).learn(session, task)
        return session.tail.weights[1].detach() - start

    def ewc(session):
        return methods.Ewc(0.01, [10 * torch.ones_like(weight) for weight in session.tail.weights])

    naive = change(lambda _: methods.FineTuning(0.01))
    torch.testing.assert_close(change(lambda _: methods.Imm(0.01)), naive / 2)
    assert change(ewc).norm() < 0.5 * naive.norm()


def test_the_published_results_are_complete():
    rows = json.loads((Path(__file__).parents[2] / "benchmarks/results/imco.json").read_text())
    assert {(row["dataset"], row["method"], row["head"]) for row in rows} == {
        (dataset, method, head)
        for dataset in ("mini_imagenet", "fish23")
        for method in METHODS
        for head in ("mean prototypes", "fbn")
    }
    assert all(row["seeds"] >= 3 and {"last", "base", "new"} <= row.keys() for row in rows)
