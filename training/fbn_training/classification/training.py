"""A classifier's part of a run: its photos, its head and its accuracy."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fbn_runtime.data.folders import class_folders, has_split
from fbn_runtime.errors import FbnError
from fbn_runtime.head.classifier import Head
from fbn_training.checkpoint import Checkpoint
from fbn_training.classification.session import base_importance
from fbn_training.classification.trainer import ClassifierTrainer
from fbn_training.data.photos import Photos
from fbn_training.data.pixels import Pixels
from fbn_training.loop.run import Accuracy, Run
from fbn_training.models.resnet import Architecture
from fbn_training.recipe import Recipe

SAMPLE_BYTES, SAMPLE_COUNTS = 4 << 20, (64, 512)
EMBED_BATCH = 64


def train_classifier(data: Path | Mapping[str, Sequence[Path]], recipe: Recipe, run: Run) -> Accuracy | None:
    """On class folders, or on the photos of each class."""
    preprocessing, progress, world = Architecture.of(recipe).preprocessing, run.progress, run.world
    photos = Photos.read(class_folders(data) if isinstance(data, Path) else data, preprocessing, progress, world)
    if len(photos.names) < 2:
        raise FbnError(
            f"Training needs two classes with readable images, and there are {len(photos.names)}. "
            "Add classes, or use a pretrained network: fbn-export timm:NAME."
        )
    trained, held_out = photos.split(recipe.hold_out)

    def start() -> ClassifierTrainer:
        transfer_set = None
        if recipe.teacher:
            from fbn_training.classification.distillation import make_transfer_set  # timm takes seconds to import

            transfer_set = make_transfer_set(recipe, trained, run.footage, world, progress)
        return ClassifierTrainer(recipe, trained.pixels, trained.labels, world.device, world, transfer_set)

    def finish(trainer: ClassifierTrainer, record: dict[str, Any]) -> Checkpoint:
        embedder = trainer.finish()
        base = photos.fit_base(embedder.embed, preprocessing, recipe, progress)
        sample = photos.sample(int(np.clip(SAMPLE_BYTES // (3 * recipe.size**2), *SAMPLE_COUNTS)))
        checkpoint = Checkpoint(trainer.architecture, embedder, base, record, (), sample.pixels[:], sample.labels)
        return replace(checkpoint, importance=base_importance(checkpoint, recipe))

    summary = f"on {len(trained)} photos of {len(photos.names)} classes ({len(held_out)} more held out)"
    if not (checkpoint := run.fit(photos, summary, start, finish)):
        return None
    if isinstance(data, Path) and has_split(data, "test"):
        return _accuracy(checkpoint, Photos.read(class_folders(data, "test"), preprocessing, progress), "test")
    return _accuracy(checkpoint, held_out, "held-out")


def _accuracy(checkpoint: Checkpoint, photos: Photos, split: str) -> Accuracy | None:
    truth = np.array(photos.names)[photos.labels]
    if untrained := ", ".join(name for name in photos.names if name not in checkpoint.base.names):
        logging.getLogger("fbn").warning("Left out of the accuracy, as they were not trained on: %s.", untrained)
    if not (known := [name for name in checkpoint.base.names if name in truth]):
        return None
    right = top1(checkpoint, photos.pixels) == truth
    mean = np.mean([right[truth == name].mean() for name in known])
    return Accuracy(float(mean), int(np.isin(truth, known).sum()), len(known), split)


def top1(checkpoint: Checkpoint, pixels: Pixels | np.ndarray) -> np.ndarray:
    """The name of the base class that each image is most like."""
    head, starts = Head.from_base(checkpoint.base), range(0, len(pixels), EMBED_BATCH)
    batches = (checkpoint.embedder.embed(pixels[start : start + EMBED_BATCH]) for start in starts)
    return np.array([decision.top[0].label for batch in batches for decision in head.decide(batch)])
