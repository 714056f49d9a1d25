"""The processes that train one network together: several under `torchrun`, else this one alone."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed, nn

from fbn_runtime.errors import FbnError

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """This process is number `rank` of `size`, and number `local_rank` on its machine."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0

    @property
    def is_primary(self) -> bool:
        """Whether this process writes the files and the reports."""
        return self.rank == 0

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", self.local_rank) if torch.cuda.is_available() else torch.device("cpu")

    def describe(self) -> str:
        return ("GPU" if self.device.type == "cuda" else "CPU") + f" in {self.size} processes" * (self.size > 1)

    def data_parallel(self, module: nn.Module) -> nn.Module:
        """`module`, with its gradients averaged over the processes."""
        return nn.parallel.DistributedDataParallel(module) if self.size > 1 else module

    def all_gather(self, value: T) -> list[T]:
        """Every process's `value`, by rank, once all have got this far."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def once_per_node(self, work: Callable[[], T]) -> T:
        """The first process of each machine does `work`, and the others get its result."""
        results: list[Any] = self.all_gather(None if self.local_rank else work())
        return results[self.rank - self.local_rank]


ONE_PROCESS = World()


@contextmanager
def init_distributed() -> Iterator[World]:
    """The processes that `torchrun` describes in the environment, if it started this process."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield ONE_PROCESS
        return
    world = World(*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")))
    if torch.cuda.is_available():
        if world.local_rank >= (gpus := torch.cuda.device_count()):
            raise FbnError(f"This machine has {gpus} GPUs, too few for a process each. Lower --nproc-per-node.")
        torch.cuda.set_device(world.device)
    # The others may wait hours while one process decodes. If one fails, torchrun ends them all.
    distributed.init_process_group(timeout=timedelta(days=1))
    try:
        yield world
        distributed.barrier()
    finally:
        # A trainer that is not collected yet keeps the group's threads alive, and those can abort Python's exit.
        gc.collect()
        distributed.destroy_process_group()
