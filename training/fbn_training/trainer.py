"""The training loop: a network, its objective and optimisers, and photos that stay on the device."""

import itertools
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.optim.swa_utils import update_bn

from fbn_runtime.console import Progress, quietly
from fbn_runtime.errors import FbnError
from fbn_training import augment
from fbn_training.embedder import Embedder
from fbn_training.losses import Objective
from fbn_training.muon import Muon
from fbn_training.networks import Architecture
from fbn_training.recipe import Recipe
from fbn_training.tensor_file import prefixed, section

WARM_UP, COOL_DOWN = 0.05, 0.7  # shares of the run in which the learning rate rises from, and falls to, zero
ADAM_RATIO = 0.15  # of the learning rate, for all that is not a filter
NORM_BATCHES = 50


def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it. It has float32's range, so gradients need no scaling."""
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


class Trainer:
    """Trains on `pixels`, uint8 (N, size, size, 3), whose `labels` (N,) count from zero.

    An epoch's order and views depend only on the seed and the epoch's number, so `state` is all that a
    run needs to go on exactly as if it had never stopped.
    """

    def __init__(self, recipe: Recipe, pixels: np.ndarray, labels: np.ndarray, device: torch.device) -> None:
        self.recipe, self.device, self.dtype = recipe, device, fast_dtype(device)
        self.pixels, self.labels = torch.from_numpy(pixels).to(device), torch.from_numpy(labels).to(device)
        self.epoch, self.epochs = 0, recipe.epochs_for(len(labels))
        self.augmentation = augment.Augmentation(recipe.crop, recipe.rotation, recipe.mirror, recipe.colour)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(recipe.seed)
            self.architecture = Architecture.of(recipe)
            self.embedder = self.architecture.build().to(device)
            self.objective = Objective(
                self.architecture.embedding_width, labels.max() + 1, len(labels), recipe.scale, recipe.gamma
            ).to(device)

        parameters = [*self.embedder.parameters(), *self.objective.parameters()]
        filters = [parameter for parameter in parameters if parameter.ndim == 4]
        others = [parameter for parameter in parameters if parameter.ndim != 4]
        self.optimisers = {
            "muon": Muon(filters, recipe.learning_rate, recipe.weight_decay, self.dtype),
            "adam": torch.optim.Adam(others, ADAM_RATIO * recipe.learning_rate, fused=True),
        }

    def run_epoch(self, progress: Progress = quietly) -> float:
        """Show the network one view of each photo, and return the mean loss."""
        order, views = self._batches()
        steps = len(order)
        self.embedder.train()
        total = torch.zeros((), device=self.device)
        for step in progress(range(steps), f"Epoch {self.epoch + 1}/{self.epochs}", steps):
            self._set_rate((self.epoch + (step + 0.5) / steps) / self.epochs)
            total += self.step(order[step], views[step])
        self.epoch += 1
        if not total.isfinite():
            raise FbnError(f"Training diverged in epoch {self.epoch}. Lower learning_rate in a recipe.")
        return total.item() / steps

    def step(self, rows: Tensor, views: Tensor) -> Tensor:
        """One update, on these rows of the training set. Never waits for the device."""
        images = augment.apply(self.pixels[rows], views)
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            embeddings = self.embedder(images)
        loss = self.objective(embeddings, self.labels[rows], rows)
        loss.backward()
        for optimiser in self.optimisers.values():
            optimiser.step()
            optimiser.zero_grad()
        return loss.detach()

    def finish(self) -> Embedder:
        """The network in eval mode, with batch-norm statistics taken afresh.

        The running ones lag behind the weights, which ruins a run of few steps.
        """
        batches = itertools.islice(zip(*self._batches(), strict=True), NORM_BATCHES)
        update_bn((augment.apply(self.pixels[rows], views) for rows, views in batches), self.embedder)
        return self.embedder.eval()

    def _batches(self) -> tuple[Tensor, Tensor]:
        """This epoch's rows (steps, batch) and their views (steps, batch, ...)."""
        seed = np.random.SeedSequence((self.recipe.seed, self.epoch)).generate_state(1)
        generator = torch.Generator().manual_seed(int(seed[0]))
        count, size = len(self.labels), min(self.recipe.batch_size, len(self.labels))
        steps = count // size  # whole batches only: a different few photos sit out each epoch
        order = torch.randperm(count, generator=generator)[: steps * size].view(steps, size)
        views = self.augmentation.draw(steps * size, generator).view(steps, size, -1)
        return order.to(self.device), views.to(self.device)

    def _set_rate(self, done: float) -> None:
        factor = min(done / WARM_UP, 1, (1 - done) / COOL_DOWN)
        for optimiser in self.optimisers.values():
            optimiser.param_groups[0]["lr"] = factor * optimiser.defaults["lr"]

    def state(self) -> dict[str, Tensor]:
        state = {"epoch": torch.tensor(self.epoch)}
        state |= prefixed("network", self.embedder.state_dict())
        state |= prefixed("objective", self.objective.state_dict())
        for name, optimiser in self.optimisers.items():
            for index, tensors in optimiser.state_dict()["state"].items():
                state |= prefixed(f"{name}.{index}", tensors)
        return state

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self.epoch = int(state["epoch"])
        self.embedder.load_state_dict(section("network", state))
        self.objective.load_state_dict(section("objective", state))
        for name, optimiser in self.optimisers.items():
            saved = optimiser.state_dict()
            for index in saved["param_groups"][0]["params"]:
                saved["state"][index] = section(f"{name}.{index}", state)
            optimiser.load_state_dict(saved)
