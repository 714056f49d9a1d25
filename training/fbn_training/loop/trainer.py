"""The epoch loop."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fbn_runtime.console import Progress, quietly
from fbn_runtime.errors import FbnError
from fbn_training.distributed import World
from fbn_training.loop.optimisers import Optimisers
from fbn_training.tensor_file import prefixed, section


class Trainer(ABC):
    """Trains `model`, a module from one of the `batches` to its loss, for `epochs` of so many `steps`.

    An epoch's randomness depends only on the `seed` and the epoch's number, so `state` is all that a run needs
    to go on exactly as if it had never stopped. The processes of the `world` share each batch.
    """

    def __init__(
        self, model: nn.Module, optimisers: Optimisers, epochs: int, steps: int, seed: int, world: World
    ) -> None:
        self.model, self.optimisers, self.seed, self.world = model, optimisers, seed, world
        self.epoch, self.epochs, self.steps = 0, epochs, steps
        self.device = next(model.parameters()).device
        self._parallel = world.data_parallel(model)

    @abstractmethod
    def batches(self) -> Iterator[Any]:
        """This process's share of each of this epoch's batches."""

    def run_epoch(self, progress: Progress = quietly) -> float:
        """Returns the mean loss."""
        self.model.train()
        total = torch.zeros((), device=self.device)
        with seeded(mixed_seed(self.seed, self.epoch, self.world.rank), self.device):  # torchvision samples with it
            batches = progress(self.batches(), f"Epoch {self.epoch + 1}/{self.epochs}", self.steps)
            for step, batch in enumerate(batches):
                self.optimisers.set_rate((self.epoch + (step + 0.5) / self.steps) / self.epochs)
                total += self.step(batch)
        self.epoch += 1
        if not math.isfinite(loss := sum(self.world.all_gather(total.item())) / self.world.size / self.steps):
            raise FbnError(f"Training diverged in epoch {self.epoch}. Lower learning_rate in a recipe.")
        return loss

    def step(self, batch: Any) -> Tensor:
        """One update. The loss stays on the device, so that nothing waits for it."""
        loss = self._parallel(batch)
        loss.backward()
        self.optimisers.step()
        return loss.detach()

    def state(self) -> dict[str, Tensor]:
        weights = prefixed("learner", self.model.state_dict())
        return {"epoch": torch.tensor(self.epoch)} | weights | self.optimisers.state()

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self.epoch = int(state["epoch"])
        self.model.load_state_dict(section("learner", state))
        self.optimisers.restore(state)


def mixed_seed(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds torch's global generators, and gives the caller's back afterwards."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        yield
