"""Several processes, and more photos than memory."""

import re
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import safetensors.torch
import torch

from fbn_benchmarks.drawn_fish import draw_folders
from fbn_runtime.data.folders import class_folders
from fbn_runtime.errors import FbnError
from fbn_runtime.preprocessing import Preprocessing
from fbn_training.checkpoint import Checkpoint
from fbn_training.classification.trainer import ClassifierTrainer
from fbn_training.data.loader import Loader
from fbn_training.data.photos import Photos
from fbn_training.data.pixels import Pixels
from fbn_training.distributed import World
from fbn_training.loop import losses
from fbn_training.loop.losses import Objective, PrototypeLoss
from fbn_training.models.resnet import Architecture
from fbn_training.recipe import Recipe

KINDS = ["barred_orange", "spotted_blue", "spotted_yellow"]

# One epoch with fixed batch norms, whose statistics are all that processes do not share.
EPOCH = """
import sys, numpy, safetensors.torch, torch
from fbn_training.classification import trainer
from fbn_training.loop import optimisers
from fbn_training.recipe import Recipe

def epoch(world):
    real = optimisers.fast_dtype
    optimisers.fast_dtype = lambda device: torch.float32
    pixels = numpy.random.default_rng(0).integers(0, 256, (24, 8, 8, 3), numpy.uint8)
    recipe = Recipe(size=8, width=8, epochs=2, batch_size=8)
    run = trainer.ClassifierTrainer(recipe, pixels, numpy.arange(24) % 3, torch.device("cpu"), world)
    run.model.eval()
    for batch in run.batches():
        run.step(batch)
    optimisers.fast_dtype = real
    return {name: weight.detach().contiguous() for name, weight in run.embedder.named_parameters()}

if __name__ == "__main__":
    from fbn_training.distributed import init_distributed
    with init_distributed() as world:
        safetensors.torch.save_file(epoch(world), f"{world.rank}.weights")
"""


def torchrun(folder, *arguments):
    """Two CPU processes, which meet through a file."""
    meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint={folder / 'meeting'}", "--rdzv-conf=store_type=file"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1", *meeting]
    done = subprocess.run([*command, *arguments], cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(autouse=True)
def on_loopback_cpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")


def test_two_processes_take_the_steps_that_one_takes(tmp_path):
    (tmp_path / "epoch.py").write_text(EPOCH)
    torchrun(tmp_path, "epoch.py")
    first, second = (safetensors.torch.load_file(tmp_path / f"{rank}.weights") for rank in (0, 1))
    exec(EPOCH, script := {"__name__": "epoch"})
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, script["epoch"](World()), rtol=0, atol=1e-4)


def test_the_command_runs_under_torchrun_and_reports_once(tmp_path, monkeypatch):
    monkeypatch.setenv("FBN_CACHE", str(tmp_path / "cache"))
    draw_folders(tmp_path / "data/train", KINDS, 20, seed=0, size=32)
    draw_folders(tmp_path / "data/test", KINDS, 10, seed=1, size=32)
    (tmp_path / "data/train" / KINDS[0] / "empty.jpg").touch()
    (tmp_path / "small.toml").write_text("size = 16\nwidth = 8\nepochs = 12\nbatch_size = 16\n")
    done = torchrun(tmp_path, "-m", "fbn_training", "--data", "data", "--recipe", "small.toml")
    (accuracy,) = re.findall(r"Accuracy on 30 test photos: ([\d.]+)%", done.stdout)
    assert float(accuracy) >= 90 and done.stdout.count("Wrote") == 1
    assert done.stderr.count("in 2 processes") == done.stderr.count("empty.jpg") == 1
    assert Checkpoint.load(tmp_path / "model.safetensors").base.names == tuple(KINDS)
    assert not list((tmp_path / "cache").iterdir())


def test_a_batch_too_small_to_share_is_refused():
    with pytest.raises(FbnError, match="4 processes need a batch_size"):
        ClassifierTrainer(
            Recipe(batch_size=4), np.zeros((9, 8, 8, 3), np.uint8), np.arange(9), torch.device("cpu"), World(0, 4)
        )


def test_photos_are_never_all_in_memory(tmp_path):
    (photo,) = class_folders(draw_folders(tmp_path, KINDS[:1], 1, size=32))[KINDS[0]]
    classes = {name: [tmp_path / f"{name}{number}.jpg" for number in range(500)] for name in "ab"}
    for path in (*classes["a"], *classes["b"]):
        path.hardlink_to(photo)
    tracemalloc.start()
    try:
        trained, _ = Photos.read(classes, Preprocessing(256, "nearest")).split(0.1)
        trained.fingerprint()
        seen = sum(map(len, Loader(trained.pixels, torch.device("cpu")).batches(torch.arange(900).view(-1, 20))))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert seen == 900 and peak < trained.pixels.nbytes / 4


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("share", [0, 0.25], ids=["streamed", "held"])
def test_a_feed_gives_the_rows_asked_for(monkeypatch, device, share):
    monkeypatch.setattr("fbn_training.data.loader.GPU_SHARE", share)
    array = np.random.default_rng(0).integers(0, 256, (12, 4, 4, 3), np.uint8)
    order = torch.tensor([[5, 0], [2, 2], [1, 4]])
    batches = Loader(Pixels.store(array, 4).subset(np.arange(6) * 2), torch.device(device)).batches(order)
    np.testing.assert_array_equal(torch.stack(list(batches)).cpu(), array[2 * order.numpy()])


def test_the_instance_loss_is_bounded_at_a_million_photos():
    torch.manual_seed(0)
    architecture = Architecture.of(Recipe(width=4))
    objective = Objective(architecture, Recipe(), classes=2, photos=10**6)
    assert len(objective.instances.prototypes) <= losses.MAX_INSTANCES
    rows = torch.tensor([0, 1, 999_999 // objective.spacing * objective.spacing, 999_999])
    objective(torch.randn(4, architecture.embedding_width), rows % 2, rows).backward()
    moved = objective.instances.prototypes.grad.any(1)
    assert moved[[0, -1]].all() and moved.sum() <= losses.MAX_NEGATIVES + 2


def test_features_with_no_prototype_add_nothing():
    torch.manual_seed(0)
    loss, features = PrototypeLoss(5, 3, 16), torch.randn(3, 3)
    cosines = torch.cosine_similarity(features[:2, None], loss.prototypes, dim=2)
    expected = torch.nn.functional.cross_entropy(16 * cosines, torch.tensor([4, 0]))
    torch.testing.assert_close(loss(features, torch.tensor([4, 0, -1])), expected)
    assert loss(features, torch.tensor([-1, -1, -1])) == 0
