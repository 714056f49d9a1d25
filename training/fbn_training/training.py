"""From class folders to a checkpoint."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fbn_runtime.console import Progress, quietly
from fbn_runtime.data.folders import class_folders, has_split
from fbn_runtime.errors import FbnError
from fbn_training.checkpoint import Checkpoint
from fbn_training.classification.trainer import Trainer
from fbn_training.compressing.session import base_importance
from fbn_training.data.footage import find_footage
from fbn_training.data.photos import Photos
from fbn_training.distributed import ALONE, Team
from fbn_training.loop import resume
from fbn_training.models.resnet import Architecture
from fbn_training.recipe import Recipe

SAMPLE_BYTES, SAMPLE_COUNTS = 4 << 20, (64, 512)

log = logging.getLogger("fbn")


@dataclass(frozen=True)
class Accuracy:
    """The mean of the accuracies of `classes` classes, from 0 to 1, on `photos` photos from `split`."""

    mean: float
    photos: int
    classes: int
    split: str
    measure: str = "Accuracy"


def train(
    data: Path | Mapping[str, Sequence[Path]],
    recipe: Recipe,
    out: Path,
    earlier: resume.EarlierRun | None = None,
    progress: Progress = quietly,
    team: Team = ALONE,
    unlabelled: Sequence[Path] = (),
) -> Accuracy | None:
    """Train on class folders, or on the photos of each class, and write the checkpoint `out`.

    Goes on with an `earlier` run if there is one. The leader of the `team` gets the accuracy on `data`/test where
    there is one, else on the photos held out, if any. A recipe's teacher also sets lessons on `unlabelled` footage.
    """
    if earlier:
        earlier.check_recipe(recipe)
    if (footage := find_footage(unlabelled)) and not recipe.teacher:
        raise FbnError("Only a teacher can make use of unlabelled footage. Add --teacher timm:NAME.")
    preprocessing = Architecture.of(recipe).preprocessing
    photos = Photos.read(class_folders(data) if isinstance(data, Path) else data, preprocessing, progress, team)
    if len(photos.names) < 2:
        raise FbnError(
            f"Training needs two classes with readable images, and there are {len(photos.names)}. "
            "Add classes, or use a pretrained network: fbn-export timm:NAME."
        )
    if earlier:
        earlier.check_photos(photos, footage)
    trained, held_out = photos.split(recipe.hold_out)

    if earlier and earlier.state is None:
        if not team.leads:
            return None
        log.info("This run had already finished.")
        checkpoint = Checkpoint.load(out)
    else:
        run = resume.describe(recipe, photos, footage)
        lessons = None
        if recipe.teacher:
            from fbn_training.classification.distillation import prepare_lessons  # timm takes seconds to import

            lessons = prepare_lessons(recipe, trained, footage, team, progress)
        trainer = Trainer(recipe, trained.pixels, trained.labels, team.device, team, lessons)
        log.info(
            "Training on %d photos of %d classes (%d more held out) for %d epochs, on the %s.",
            *(len(trained), len(trained.names), len(held_out), trainer.epochs),
            team.describe(),
        )
        resume.run_epochs(trainer, out, run, earlier, progress)
        if not team.leads:
            return None

        embedder = trainer.finish()
        base = photos.fit_base(embedder.embed, preprocessing, recipe, progress)
        sample = photos.sample(int(np.clip(SAMPLE_BYTES // (3 * recipe.size**2), *SAMPLE_COUNTS)))
        importance = base_importance(embedder, base, sample.pixels[:], sample.labels, recipe)
        checkpoint = Checkpoint(trainer.architecture, embedder, base, sample.pixels[:], sample.labels, run, importance)
        checkpoint.save(out, recipe.compact)
        resume.snapshot_path(out).unlink(missing_ok=True)

    if isinstance(data, Path) and has_split(data, "test"):
        return _accuracy(checkpoint, Photos.read(class_folders(data, "test"), preprocessing, progress), "test")
    return _accuracy(checkpoint, held_out, "held-out")


def _accuracy(checkpoint: Checkpoint, photos: Photos, split: str) -> Accuracy | None:
    truth = np.array(photos.names)[photos.labels]
    if strangers := [name for name in photos.names if name not in checkpoint.base.names]:
        log.warning("Left out of the accuracy, as they were not trained on: %s.", ", ".join(strangers))
    known = [name for name in checkpoint.base.names if name in truth]
    if not known:
        return None
    right = checkpoint.first_choices(photos.pixels) == truth
    mean = np.mean([right[truth == name].mean() for name in known])
    return Accuracy(float(mean), int(np.isin(truth, known).sum()), len(known), split)
