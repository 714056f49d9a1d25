"""Training: a banked step against a plain and an e2cnn one, and an epoch against a Pillow DataLoader."""

import importlib.util
import logging
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from fbn_benchmarks.latency.race import Contender, NotRun, Race, Row
from fbn_training.recipe import Recipe

if TYPE_CHECKING:
    import torch

STEPS = {
    "ResNet-8, rot4, 64 channels, 48 px": Recipe(arch="resnet8", transforms="rot4", width=64, size=48),
    "ResNet-20, rot8, 32 channels, 32 px": Recipe(arch="resnet20", transforms="rot8", width=32, size=32),
}
STEP_BATCH = {"cpu": 32, "cuda": 256}
CIFAR = Recipe(arch="resnet20", transforms="none", width=16, size=32, batch_size=256, epochs=10_000)
CIFAR_CLASSES = 60
CIFAR_PHOTOS = {"cpu": 1024, "cuda": 30_000}  # a CPU gets a part of CIFAR-100's base set
PLACES = {"cpu": "CPU", "cuda": "GPU"}


def rows() -> list[Row]:
    found = []
    for device, place in PLACES.items():
        for name, recipe in STEPS.items():
            work = f"{place}, training step, {name}, batch {STEP_BATCH[device]}"
            found.append(Row(work, partial(step_race, recipe, STEP_BATCH[device], device)))
        work = f"{place}, an epoch of {CIFAR_PHOTOS[device]:,} CIFAR-sized images, ResNet-20"
        found.append(Row(work, partial(epoch_race, CIFAR, CIFAR_PHOTOS[device], device)))
    return found


def step_race(recipe: Recipe, batch: int, device_name: str) -> Race:
    """Only the convolutions and norms differ. All use SGD, as Muon has less to do for banks' few weights."""
    import torch

    from fbn_benchmarks.latency.peers.training_loop import EagerLoop
    from fbn_training.models.resnet import Architecture

    device = _device(device_name)
    pixels, labels = (torch.tensor(array, device=device) for array in _photos(batch, recipe.size))

    def contender(name: str, architecture: Architecture, target: float | None) -> Contender:
        loop = EagerLoop(architecture, CIFAR_CLASSES, batch, device)
        step = partial(loop.step, pixels, labels, torch.arange(batch, device=device))
        return Contender(name, lambda _: _wait(step()), target)

    banked = Architecture.of(recipe)
    peers = [contender("Plain network of the same width", replace(banked, transforms=[], form=None), 1 / 1.15)]
    if importlib.util.find_spec("e2cnn"):
        from fbn_benchmarks.latency.peers.steerable import Steerable

        peers.append(contender("e2cnn with the same group", Steerable(**vars(banked)), 1.5))
    else:
        logging.getLogger("fbn").info("e2cnn is not installed, so it is left out.")
    return Race(contender("fbn", banked, None), peers, images=batch)


def epoch_race(recipe: Recipe, photos: int, device_name: str) -> Race:
    """The same network, losses and precision, from images that are already decoded in memory."""
    from fbn_benchmarks.latency.peers.training_loop import EagerLoop, pillow_loader
    from fbn_training.classification.trainer import ClassifierTrainer

    device = _device(device_name)
    pixels, labels = _photos(photos, recipe.size)
    trainer = ClassifierTrainer(recipe, pixels, labels, device)
    loop = EagerLoop(trainer.architecture, CIFAR_CLASSES, photos, device)
    loader = pillow_loader(pixels, labels, recipe, device)
    target = 3 if device.type == "cuda" else None  # a CPU spends its time in the network, whoever feeds it
    peer = Contender("Pillow DataLoader, eager loop", lambda _: _wait(loop.epoch(loader)), target)
    return Race(Contender("fbn", lambda _: _wait(trainer.run_epoch())), [peer], images=photos)


def _photos(count: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Noise, since the time does not depend on what the pictures show."""
    pixels = np.random.default_rng(0).integers(0, 256, (count, size, size, 3), np.uint8)
    return pixels, np.arange(count) % CIFAR_CLASSES


def _device(name: str) -> "torch.device":
    import torch

    if name == "cuda" and not torch.cuda.is_available():
        raise NotRun("no NVIDIA GPU")
    return torch.device(name)


def _wait(loss: Any) -> None:
    """Reading the loss waits for the device. Different networks' losses cannot be compared."""
    if not np.isfinite(float(loss)):
        raise ArithmeticError("A timed network diverged.")
