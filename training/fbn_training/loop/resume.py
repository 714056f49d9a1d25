"""The snapshot that an unfinished run keeps beside its checkpoint, and whether a run may go on from it."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fbn_runtime.console import Progress
from fbn_runtime.errors import FbnError
from fbn_training import checkpoint
from fbn_training.distributed import Team
from fbn_training.loop.optimisers import Optimisers
from fbn_training.recipe import DetectorRecipe, Recipe, Settings
from fbn_training.tensor_file import prefixed, read_tensors, section, write_tensors

KIND = "training snapshot"
SNAPSHOT_SECONDS = 15  # short epochs would otherwise spend their time writing

log = logging.getLogger("fbn")


class Photos(Protocol):
    def __len__(self) -> int: ...

    def fingerprint(self) -> str: ...


class Resumable(ABC):
    """A trainer, whose `state` is all that it needs to go on after `epoch`."""

    epoch: int
    epochs: int
    team: Team
    learner: nn.Module
    optimisers: Optimisers

    @abstractmethod
    def run_epoch(self, progress: Progress) -> float:
        """Returns the mean loss."""

    def state(self) -> dict[str, Tensor]:
        weights = prefixed("learner", self.learner.state_dict())
        return {"epoch": torch.tensor(self.epoch)} | weights | self.optimisers.state()

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self.epoch = int(state["epoch"])
        self.learner.load_state_dict(section("learner", state))
        self.optimisers.restore(state)


def snapshot_path(out: Path) -> Path:
    return out.with_name(f"{out.name}.resume")


def describe(recipe: Settings, photos: Photos, footage: Sequence[Path]) -> dict[str, Any]:
    """All that decides a run's result, as JSON."""
    return {
        "detector": isinstance(recipe, DetectorRecipe),
        "recipe": asdict(recipe),
        "photos": len(photos),
        "fingerprint": photos.fingerprint(),
        "footage": _sizes(footage),
    }


def save_snapshot(out: Path, run: Mapping[str, Any], state: Mapping[str, Tensor]) -> None:
    write_tensors(snapshot_path(out), KIND, {"run": run}, state)


@dataclass(frozen=True)
class EarlierRun:
    """`run` is as `describe` gave it. `state` is the trainer's, or None if the run has finished."""

    path: Path
    run: dict[str, Any]
    state: dict[str, Tensor] | None

    @classmethod
    def find(cls, out: Path) -> "EarlierRun | None":
        if (path := snapshot_path(out)).exists():
            record, state = read_tensors(path, KIND)
            return cls(path, record["run"], state)
        if out.exists():
            return cls(out, read_tensors(out, checkpoint.KIND)[0]["run"], None)
        return None

    @property
    def recipe(self) -> Recipe | DetectorRecipe:
        return (DetectorRecipe if self.run.get("detector") else Recipe).from_mapping(self.run["recipe"])

    def check_recipe(self, recipe: Settings) -> None:
        if type(recipe) is not type(self.recipe):
            self._refuse("photos with boxes" if self.run.get("detector") else "class folders")
        before, now = asdict(self.recipe), asdict(recipe)
        changes = [f"{key} was {_shown(before[key])}, now {_shown(now[key])}" for key in now if now[key] != before[key]]
        if changes:
            self._refuse(f"other settings ({'; '.join(changes)})")

    def check_photos(self, photos: Photos, footage: Sequence[Path]) -> None:
        if photos.fingerprint() != self.run["fingerprint"]:
            self._refuse(f"other photos or classes ({self.run['photos']} photos then, {len(photos)} now)")
        if _sizes(footage) != self.run["footage"]:
            self._refuse(f"other unlabelled footage ({self.run['footage'][0]} files then, {len(footage)} now)")

    def _refuse(self, difference: str) -> None:
        raise FbnError(
            f"Cannot resume: {self.path} comes from {difference}. Undo the change, or delete that file to start again."
        )


def run_epochs(
    trainer: Resumable, out: Path, run: Mapping[str, Any], earlier: EarlierRun | None, progress: Progress
) -> None:
    """All that are left after an `earlier` run, with snapshots beside `out`."""
    if earlier and earlier.state:
        trainer.restore(earlier.state)
        log.info("Resuming after epoch %d.", trainer.epoch)
    elif snapshot_path(out).exists():
        log.warning("Starting again. To go on with the unfinished run, stop now and add --resume.")
    first, start = trainer.epoch, time.monotonic()
    due = start
    while trainer.epoch < trainer.epochs:
        loss = trainer.run_epoch(progress)
        if trainer.team.leads and ((now := time.monotonic()) >= due or trainer.epoch == trainer.epochs):
            save_snapshot(out, run, trainer.state())
            due = now + SNAPSHOT_SECONDS
            left = (now - start) / (trainer.epoch - first) * (trainer.epochs - trainer.epoch)
            log.info("Epoch %d/%d: loss %.2f, %d:%02d left.", trainer.epoch, trainer.epochs, loss, *divmod(left, 60))


def _sizes(files: Sequence[Path]) -> list[int]:
    """How many files there are, and their bytes in all. Hashing hours of video would take too long."""
    return [len(files), sum(path.stat().st_size for path in files if path.exists())]


def _shown(value: object) -> str:
    return "the default" if value is None else str(value)
