"""Training that a benchmark can stop and go on with, and that knows how long it took in all."""

import json
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch

from fbn_benchmarks.results import write_json
from fbn_runtime.console import Progress
from fbn_runtime.errors import FbnError
from fbn_training.loop.run import EarlierRun
from fbn_training.recipe import Settings

T = TypeVar("T")


def timed_training(
    train: Callable[[EarlierRun | None, Progress], object], recipe: Settings, checkpoint: Path, progress: Progress
) -> dict[str, Any]:
    """Train `checkpoint`, or go on with it, or find it finished. Returns its recipe and what training took."""
    earlier = EarlierRun.find(checkpoint)
    if earlier and earlier.recipe != recipe:
        raise FbnError(f"{earlier.path} comes from another recipe. Delete it, or keep this run elsewhere.")
    stopwatch = Stopwatch(checkpoint.with_name(f"{checkpoint.name}.time"), progress, resumed=bool(earlier))
    if earlier and earlier.state is None:
        train(earlier, progress)  # checks that the photos are the same
    else:
        stopwatch.device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
        train(earlier, stopwatch)
        stopwatch.save()
    return {"recipe": vars(recipe), **stopwatch.read()}


class Stopwatch:
    """A `Progress` that notes the time in a file after each loop, so that a killed run's time still counts."""

    def __init__(self, path: Path, progress: Progress, resumed: bool) -> None:
        self.path, self.progress, self.device = path, progress, ""
        before = self.read() if resumed else {}
        self._starts = time.monotonic() - before.get("seconds", 0), time.process_time() - before.get("cpu_seconds", 0)

    def __call__(self, items: Iterable[T], what: str, total: int | None = None) -> Iterator[T]:
        yield from self.progress(items, what, total)
        self.save()

    def save(self) -> None:
        seconds, cpu_seconds = time.monotonic() - self._starts[0], time.process_time() - self._starts[1]
        write_json(self.path, {"seconds": round(seconds, 1), "cpu_seconds": round(cpu_seconds, 1), "on": self.device})

    def read(self) -> dict[str, Any]:
        return json.loads(self.path.read_bytes()) if self.path.exists() else {}
