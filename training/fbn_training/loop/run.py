"""A run: its epochs, the snapshot that it keeps beside its checkpoint, and whether it may go on from one."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from fbn_runtime.console import Progress
from fbn_runtime.errors import FbnError
from fbn_training import checkpoint
from fbn_training.checkpoint import Checkpoint
from fbn_training.data.photos import Photos
from fbn_training.data.scenes import LabelledScenes
from fbn_training.distributed import World
from fbn_training.loop.trainer import Trainer
from fbn_training.recipe import DetectorRecipe, Recipe, Settings
from fbn_training.tensor_file import read_tensors, write_tensors

T = TypeVar("T", bound=Trainer)

KIND = "training snapshot"
SNAPSHOT_SECONDS = 15  # short epochs would otherwise spend their time writing

log = logging.getLogger("fbn")


class Accuracy(NamedTuple):
    """The mean of the accuracies of `classes` classes, from 0 to 1, on `photos` photos from `split`."""

    mean: float
    photos: int
    classes: int
    split: str
    measure: str = "Accuracy"


def snapshot_path(out: Path) -> Path:
    return out.with_name(f"{out.name}.resume")


def describe(recipe: Settings, photos: Photos | LabelledScenes, footage: Sequence[Path]) -> dict[str, Any]:
    """All that decides a run's result, as JSON."""
    return {
        "detector": isinstance(recipe, DetectorRecipe),
        "recipe": asdict(recipe),
        "photos": len(photos),
        "fingerprint": photos.fingerprint(),
        # Only their number and their bytes in all, since hashing hours of video would take too long.
        "footage": [len(footage), sum(path.stat().st_size for path in footage if path.exists())],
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

    def check_data(self, run: Mapping[str, Any]) -> None:
        if run["fingerprint"] != self.run["fingerprint"]:
            self._refuse(f"other photos or classes ({self.run['photos']} photos then, {run['photos']} now)")
        if run["footage"] != self.run["footage"]:
            self._refuse(f"other unlabelled footage ({self.run['footage'][0]} files then, {run['footage'][0]} now)")

    def _refuse(self, difference: str) -> None:
        raise FbnError(
            f"Cannot resume: {self.path} comes from {difference}. Undo the change, or delete that file to start again."
        )


@dataclass(frozen=True)
class Run:
    """The arguments of `training.train` that mean the same for every kind of network."""

    recipe: Settings
    out: Path
    earlier: EarlierRun | None
    progress: Progress
    world: World
    footage: Sequence[Path]

    def fit(
        self,
        photos: Photos | LabelledScenes,
        summary: str,
        start: Callable[[], T],
        finish: Callable[[T, dict[str, Any]], Checkpoint],
    ) -> Checkpoint | None:
        """Write the checkpoint, unless an earlier run has. Only the primary process gets it.

        `start` builds the trainer. `finish` makes the checkpoint from it, and from what `describe` gave.
        """
        record = describe(self.recipe, photos, self.footage)
        if self.earlier:
            self.earlier.check_data(record)
            if self.earlier.state is None:
                log.info("This run had already finished.")
                return Checkpoint.load(self.out) if self.world.is_primary else None
        trainer = start()
        log.info("Training %s for %d epochs, on the %s.", summary, trainer.epochs, self.world.describe())
        self._run_epochs(trainer, record)
        if not self.world.is_primary:
            return None
        finished = finish(trainer, record)
        finished.save(self.out)
        snapshot_path(self.out).unlink(missing_ok=True)
        return finished

    def _run_epochs(self, trainer: Trainer, record: Mapping[str, Any]) -> None:
        if self.earlier and self.earlier.state:
            trainer.restore(self.earlier.state)
            log.info("Resuming after epoch %d.", trainer.epoch)
        elif snapshot_path(self.out).exists():
            log.warning("Starting again. To go on with the unfinished run, stop now and add --resume.")
        first, start = trainer.epoch, time.monotonic()
        due = start
        for epoch in range(first + 1, trainer.epochs + 1):
            loss = trainer.run_epoch(self.progress)
            if self.world.is_primary and ((now := time.monotonic()) >= due or epoch == trainer.epochs):
                save_snapshot(self.out, record, trainer.state())
                due = now + SNAPSHOT_SECONDS
                left = (now - start) / (epoch - first) * (trainer.epochs - epoch)
                log.info("Epoch %d/%d: loss %.2f, %d:%02d left.", epoch, trainer.epochs, loss, *divmod(left, 60))


def _shown(value: object) -> str:
    return "the default" if value is None else str(value)
