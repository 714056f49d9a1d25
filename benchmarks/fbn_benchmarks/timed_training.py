"""Training that a benchmark can stop and go on with, and that knows how long it took in all."""

import json
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from fbn_benchmarks.fscil.protocol import Classes
from fbn_benchmarks.results import write_json
from fbn_runtime.console import Progress
from fbn_runtime.data.scenes import Scenes
from fbn_training.loop.run import EarlierRun
from fbn_training.recipe import DetectorRecipe, Recipe
from fbn_training.training import train


def timed_training(
    data: Classes | Scenes, recipe: Recipe | DetectorRecipe, checkpoint: Path, progress: Progress
) -> dict[str, Any]:
    """Train `checkpoint`, or go on with it, or find it finished. Returns its recipe and what training took."""
    earlier, notes = EarlierRun.find(checkpoint), checkpoint.with_name(f"{checkpoint.name}.time")
    took = json.loads(notes.read_bytes()) if earlier and notes.exists() else {}
    start, cpu_start = time.monotonic() - took.get("seconds", 0), time.process_time() - took.get("cpu_seconds", 0)

    def note() -> None:
        took.update(seconds=round(time.monotonic() - start, 1), cpu_seconds=round(time.process_time() - cpu_start, 1))
        took["on"] = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
        write_json(notes, took)

    def noting(items: Iterable, what: str, total: int | None = None) -> Iterator:
        yield from progress(items, what, total)
        note()  # after each loop, so that a killed run's time still counts

    if earlier and earlier.state is None:
        train(data, recipe, checkpoint, earlier, progress)  # checks that the recipe and the photos are the same
    else:
        train(data, recipe, checkpoint, earlier, noting)
        note()
    return {"recipe": vars(recipe), **took}
