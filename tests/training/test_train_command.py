import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from fbn_benchmarks.drawn_fish import draw_folders
from fbn_runtime.console import quietly
from fbn_training.checkpoint import Checkpoint
from fbn_training.cli import main
from fbn_training.recipe import Recipe
from fbn_training.training import train

KINDS = ["barred_orange", "spotted_blue", "spotted_yellow"]
SMALL = "size = 16\nwidth = 8\nepochs = 8\nbatch_size = 16\n"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("fish")
    draw_folders(root / "train", KINDS, 20, seed=0, size=32)
    draw_folders(root / "test", KINDS, 10, seed=1, size=32)
    (root / "small.toml").write_text(SMALL)
    return root


@pytest.fixture(scope="module")
def finished(folders, tmp_path_factory):
    """The checkpoint of an unbroken run, and what the command printed."""
    out = tmp_path_factory.mktemp("finished") / "model.safetensors"
    return out, run("--data", folders, "--recipe", folders / "small.toml", "--out", out)


@pytest.fixture
def data(folders, tmp_path, monkeypatch):
    """The training classes in ./data and the recipe in ./small.toml, for a test to change."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(folders / "small.toml", tmp_path)
    return shutil.copytree(folders / "train", tmp_path / "data")


@pytest.fixture
def stopped(data):
    """A run on `data` that was interrupted in its third epoch."""

    def interrupt(items, what, total=None):
        if what.startswith("Epoch 3/"):
            raise KeyboardInterrupt
        return quietly(items, what)

    with pytest.raises(KeyboardInterrupt):
        train(data, Recipe.load(data.parent / "small.toml"), data.parent / "model.safetensors", None, interrupt)
    return data.parent / "model.safetensors.resume"


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def assert_refused(result, message):
    assert result.exit_code == 1
    assert re.fullmatch(f"Error: .*{message}.*", result.stderr.splitlines()[-1])


def test_it_learns_drawn_fish_and_leaves_only_the_checkpoint(finished):
    out, result = finished
    assert float(re.search(r"Accuracy on 30 test photos: ([\d.]+)%", result.stdout)[1]) >= 90
    assert "54 photos of 3 classes (6 more held out)" in result.stderr
    assert list(out.parent.iterdir()) == [out]
    checkpoint = Checkpoint.load(out)
    assert checkpoint.base.names == tuple(KINDS)
    assert checkpoint.sample.shape == (60, 16, 16, 3)
    assert np.bincount(checkpoint.sample_labels).tolist() == [20, 20, 20]


def test_a_killed_run_resumes_to_the_very_same_file(data, finished):
    command = "import torch, fbn_training.cli as cli; torch.set_num_threads({}); cli.main()"
    threads = torch.get_num_threads()  # sums round differently on another number
    arguments = [sys.executable, "-c", command.format(threads), "--data", data, "--recipe", "small.toml"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("Epoch 1/"))
        process.kill()
    result = run("--data", data.rename("moved"), "--resume")
    assert result.exit_code == 0
    assert (data.parent / "model.safetensors").read_bytes() == finished[0].read_bytes()


def test_an_interrupted_run_goes_on_where_it_was_saved(data, stopped, finished):
    assert not stopped.with_suffix("").exists()
    assert "Resuming after epoch" in run("--data", data, "--resume").stderr
    assert stopped.with_suffix("").read_bytes() == finished[0].read_bytes()
    assert not stopped.exists()


def test_resume_refuses_any_change_and_keeps_the_snapshot(data, stopped):
    before = stopped.read_bytes()
    assert_refused(run("--data", data, "--resume", "--epochs", 9), "epochs was 8, now 9")
    shutil.copy(data / KINDS[0] / "0001.jpg", data / KINDS[0] / "0000.jpg")
    assert_refused(run("--data", data, "--resume"), "other photos")
    assert stopped.read_bytes() == before

    stopped.write_bytes(before[:-100])
    assert_refused(run("--data", data, "--resume"), "damaged")


def test_resume_starts_a_run_that_saved_nothing_and_leaves_a_finished_one(data):
    arguments = ("--data", data, "--recipe", "small.toml", "--epochs", 1, "--resume")
    first, second = run(*arguments), run(*arguments)
    assert "from the beginning" in first.stderr
    assert "already finished" in second.stderr and "Epoch" not in second.stderr
    assert "6 held-out photos" in first.stdout and first.stdout == f"{second.stdout}Wrote model.safetensors\n"


def test_unreadable_files_and_classes_are_named_and_skipped(data):
    (data / KINDS[0] / "empty.jpg").touch()
    (data / "broken").mkdir()
    (data / "broken/text.png").write_text("not a picture")
    result = run("--data", data, "--recipe", "small.toml", "--epochs", 1)
    assert [result.stderr.count(name) for name in ("empty.jpg", "text.png", "class broken")] == [1, 1, 1]
    assert Checkpoint.load("model.safetensors").base.names == tuple(KINDS)


def test_test_classes_that_were_not_trained_on_are_left_out(data):
    data.rename("train")
    draw_folders(data.parent / "test", [KINDS[1], "new_fish"], 2, size=32)
    result = run("--data", ".", "--recipe", "small.toml", "--epochs", 1)
    assert "not trained on: new_fish" in result.stderr and "on 2 test photos" in result.stdout


@pytest.mark.parametrize("counts", [(1, 1), (1, 12)], ids=["nothing-held-out", "one-class-held-out"])
def test_tiny_classes_train_and_keep_the_natural_order(data, counts):
    for name, kind, count in zip(("10", "2"), KINDS, counts, strict=False):
        (draw_folders(data.parent / "tiny", [kind], count, size=32) / kind).rename(f"tiny/{name}")
    assert run("--data", "tiny", "--recipe", "small.toml", "--epochs", 2).exit_code == 0
    checkpoint = Checkpoint.load("model.safetensors")
    assert checkpoint.base.names == ("2", "10")
    assert np.isfinite(checkpoint.embedder.embed(checkpoint.sample)).all()


def test_custom_matrices_and_their_form_reach_the_checkpoint(data):
    matrices = [[[1, 0, 0], [0, 1, 0], [0, 0, 1]], [[1, 0, 1], [0, 1, 0], [0, 0, 1]]]
    (data.parent / "shift.toml").write_text(f"{SMALL}transforms = {matrices}")
    run("--data", data, "--recipe", "shift.toml", "--epochs", 1, "--arch", "resnet18")
    architecture = Checkpoint.load("model.safetensors").architecture
    assert (architecture.arch, architecture.transforms, architecture.form) == (
        "resnet18",
        matrices,
        "features",
    )


def test_bad_input_gets_one_line_and_writes_nothing(data):
    assert_refused(run("--data", "missing"), "missing is not a folder")
    assert_refused(run("--data", data / KINDS[0]), "no sub-folder with images")
    assert_refused(run("--data", data, "--recipe", "missing.toml"), "No such file")
    for kind in KINDS[1:]:
        shutil.rmtree(data / kind)
    assert_refused(run("--data", data), "needs two classes")
    assert sorted(path.name for path in data.parent.iterdir()) == ["data", "small.toml"]


def test_a_trained_networks_head_is_fitted_to_more_than_100_photos_of_a_class(tmp_path):
    data = draw_folders(tmp_path / "data", ["barred_orange", "spotted_blue"], 120, size=16)
    train(data, Recipe(size=8, width=4, epochs=1), tmp_path / "model.safetensors")
    prototypes = Checkpoint.load(tmp_path / "model.safetensors").base.prototypes()
    assert [prototype.photos for prototype in prototypes.values()] == [108, 108]


def test_the_shot_correction_reaches_the_head(data):
    for share in (1, 0.5):
        train(data, Recipe(size=16, width=8, epochs=1, shot_correction=share), data.parent / f"{share}.safetensors")
    whole, half = (Checkpoint.load(f"{share}.safetensors").base.calibration.noise for share in (1, 0.5))
    assert half == pytest.approx(whole / 2)
