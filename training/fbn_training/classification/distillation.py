"""Distillation's transfer set: views of the user's images, each with the teacher's embedding of it.

A few base classes show little of what new ones may look like, so most views are recoloured into kinds that
do not exist. They need no label, as the teacher says what they resemble.
"""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fbn_plugins.files import atomic_write, cache_dir
from fbn_runtime.console import Progress
from fbn_runtime.head.whitening import Whitening, unit
from fbn_runtime.preprocessing import Preprocessing
from fbn_training.classification.trainer import TransferSet
from fbn_training.data import augment
from fbn_training.data.footage import read_footage
from fbn_training.data.photos import Photos
from fbn_training.data.pixels import Pixels
from fbn_training.distributed import World
from fbn_training.loop.optimisers import mixed_precision
from fbn_training.models.pretrained import load_pretrained
from fbn_training.recipe import TIMM, Recipe

BATCH = 16
NATURAL = 3  # one view in so many keeps its colours
WIDTH = 256  # of the targets
FITTING_ROWS = 20_000  # the most that the targets' axes are fitted to


def make_transfer_set(
    recipe: Recipe, photos: Photos, footage: Sequence[Path], world: World, progress: Progress
) -> TransferSet:
    """`photos` are those to train on. The targets lie in the space where our head compares the teacher's classes."""
    teacher = _Teacher(recipe, world, progress)
    views = range(recipe.teacher_views_for(len(photos)))
    sources = [photos.pixels, *_stored(footage, Preprocessing(recipe.size), world, progress)]
    large = [
        *_stored(photos.paths, teacher.preprocessing, world, progress),
        *_stored(footage, teacher.preprocessing, world, progress),
    ]
    embeddings = [teacher.embeddings(pixels, view) for pixels in large for view in views]
    images = (batch for pixels in sources for view in views for batch in rendered(pixels, view, recipe, world.device))
    return TransferSet(
        Pixels.store((batch.round().byte().cpu().numpy() for batch in images), recipe.size, world),
        _targets(embeddings, embeddings[: len(views) : NATURAL], photos.labels),
    )


def rendered(pixels: Pixels, view: int, recipe: Recipe, device: torch.device) -> Iterator[Tensor]:
    """Batches of float32 (N, size, size, 3), which show the same at whatever size the images are."""
    generator = torch.Generator().manual_seed(view)
    for batch in pixels.batches(BATCH):
        views = _augmentation(recipe).draw(len(batch), generator)
        images = augment.apply(torch.from_numpy(batch).to(device), views.to(device))
        yield augment.recolour(images, generator) if view % NATURAL else images


def _augmentation(recipe: Recipe) -> augment.Augmentation:
    return augment.Augmentation(0.7, recipe.rotation if recipe.upright else 180, recipe.mirror, 0.3)


def _stored(files: Sequence[Path], preprocessing: Preprocessing, world: World, progress: Progress) -> list[Pixels]:
    pixels = Pixels.store(read_footage(files, preprocessing, progress), preprocessing.size, world)
    return [pixels] if len(pixels) else []


class _Teacher:
    """Its answers take most of a run on a CPU, so they are kept in the cache folder."""

    def __init__(self, recipe: Recipe, world: World, progress: Progress) -> None:
        self._recipe, self._team, self._progress = recipe, world, progress
        self._network = load_pretrained(str(recipe.teacher).removeprefix(TIMM)).to(world.device)
        self.preprocessing = self._network.preprocessing
        for module in self._network.modules():
            if world.device.type == "cpu" and hasattr(module, "fused_attn"):
                module.fused_attn = False  # type: ignore[assignment]  # slower than plain products in bfloat16

    def embeddings(self, pixels: Pixels, view: int) -> np.ndarray:
        """float16 (N, D), mapped from a file."""
        key = f"{self._recipe.teacher} {_augmentation(self._recipe)} {view} {pixels.digest()}"
        path = cache_dir() / "teacher" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.npy"

        def write() -> None:
            if not path.exists():
                batches = rendered(pixels, view, self._recipe, self._team.device)
                batches = iter(
                    self._progress(batches, f"Asking the teacher, view {view + 1}", -(-len(pixels) // BATCH))
                )
                with torch.inference_mode(), mixed_precision(self._team.device):
                    answers = [self._network(batch).half().cpu().numpy() for batch in batches]
                with atomic_write(path) as file:
                    np.save(file, np.concatenate(answers))

        self._team.once_per_node(write)
        return np.load(path, mmap_mode="r")


def _targets(embeddings: Sequence[np.ndarray], natural: Sequence[np.ndarray], labels: np.ndarray) -> np.ndarray:
    """All `embeddings`, whitened by the classes in the `natural` ones, along their main axes: float16 (M, WIDTH)."""
    rows = np.arange(0, len(labels), -(-len(labels) * len(natural) // FITTING_ROWS))
    sample = np.stack([each[rows] for each in natural], 1).astype(np.float32)
    whitening = Whitening.fit([sample[labels[rows] == label] for label in np.unique(labels[rows])], sample.shape[-1])
    spacing = -(-sum(map(len, embeddings)) // FITTING_ROWS)
    spread = whitening(np.concatenate([each[::spacing] for each in embeddings]).astype(np.float32))
    axes = np.linalg.eigh(spread.T @ spread)[1][:, -WIDTH:]
    chunks = itertools.chain(*(np.array_split(each, -(-len(each) // FITTING_ROWS)) for each in embeddings))
    return np.concatenate([unit(whitening(chunk.astype(np.float32)) @ axes).astype(np.float16) for chunk in chunks])
