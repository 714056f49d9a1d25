"""A classifier's tuning session: its last two convolutions, on views of the shots."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fbn_runtime.data.datasets import has_boxes
from fbn_runtime.errors import FbnError
from fbn_runtime.gallery.photos import object_in
from fbn_runtime.head.base import BaseStatistics
from fbn_runtime.head.prototypes import Prototype
from fbn_training.checkpoint import Checkpoint
from fbn_training.classification.tail import BATCH, Tail
from fbn_training.compressing.session import IMPORTANCE_TURNS, Outcome, Session, Task
from fbn_training.compressing.shots import read_shots
from fbn_training.data import augment
from fbn_training.models.activations import Activations
from fbn_training.recipe import Recipe

SCALE = 16
MOST_SHOTS, LEAST_A_CLASS = 500, 5  # every step sees them all
TURNS = 8  # each has two views of every shot, and the steps take them in rotation
BASE_PHOTOS = 128  # on which the base session's importance is found
PROBES = 512
FAR_VIEW = augment.Augmentation(crop=0.5, rotation=180, mirror=True, colour=0.4)


class PhotoTask(Task):
    """To tell photos from one another, and from the known classes."""

    def __call__(self, embeddings: Tensor) -> Outcome:
        """For two views (N, 2, D) of each photo. The prototype of its own class leaves a photo out.

        Or it would be its own best evidence, and the error would say nothing. A class of one photo has no other,
        so there each view stands for the class when the other is the query.
        """
        queries = self.whitened(embeddings)
        photos = queries.mean(1)
        sums = self._sums.index_add(0, self.labels, photos)
        own = torch.where(self._has_others[:, None, None], (sums[self.labels] - photos)[:, None], queries.flip(1))
        labels = self.labels[:, None].expand(-1, 2)
        cosines = (queries @ functional.normalize(sums, dim=1).T).scatter(
            2, labels[..., None], functional.cosine_similarity(queries, own, dim=2)[..., None]
        )
        losses = functional.cross_entropy(SCALE * cosines.flatten(0, 1), labels.flatten(), reduction="none")
        return Outcome(losses, (cosines.argmax(2) != labels).float().mean().item())


class PhotoSession(Session[PhotoTask]):
    """Fixed views, as `recipe` makes them, of the shots `pixels`, uint8 (N, size, size, 3), of the classes `names`."""

    task_type = PhotoTask

    def __init__(
        self, tail: Tail, pixels: np.ndarray, names: Sequence[str], recipe: Recipe, turns: int = TURNS
    ) -> None:
        self.tail, self.names, self._pixels = tail, names, torch.tensor(pixels)
        self.weights = list(tail.weights)
        self._view = augment.Augmentation(recipe.crop, recipe.rotation, recipe.mirror, recipe.colour)
        self._generator = torch.Generator().manual_seed(recipe.seed)
        rows = torch.arange(len(pixels)).repeat_interleave(2)
        self._turns = [tail.activations(self._rendered(rows, self._view)) for _ in range(turns)]

    @cached_property
    def _probes(self) -> Activations:
        """Views that are not tuned on. Half stray far, as other classes' photos do."""
        rows = torch.linspace(0, len(self._pixels), PROBES // 2 + 1)[:-1].long()
        far = (augment.recolour(batch, self._generator) for batch in self._rendered(rows, FAR_VIEW))
        return self.tail.activations([*self._rendered(rows, self._view), *far])

    def probes(self) -> np.ndarray:
        return self.tail.embed(self._probes)

    def outcome(self, task: PhotoTask, turn: int) -> Outcome:
        return task(self.tail(self._turns[turn % len(self._turns)]).unflatten(0, (-1, 2)))

    def _rendered(self, rows: Tensor, view: augment.Augmentation) -> Iterator[Tensor]:
        for batch in rows.split(BATCH):
            yield augment.apply(self._pixels[batch], view.draw(len(batch), self._generator))


def open_session(checkpoint: Checkpoint, path: Path, recipe: Recipe) -> tuple[PhotoSession, dict[str, Prototype]]:
    """On class folders or a gallery. With it come the base classes, as the device names them."""
    if has_boxes(path):
        raise FbnError(f"{path} holds boxes, and this network names whole photos. Enrol them, and give the gallery.")
    shots, known = read_shots(path, checkpoint.base, MOST_SHOTS, MOST_SHOTS // LEAST_A_CLASS)
    names = [name for name, _ in shots]
    if len({*names, *known}) < 2:
        raise FbnError(f"{path} has one class and no base class, so there is nothing to tell it from. Enrol another.")
    photos = (photo if isinstance(photo, Path) else object_in(photo) for _, photo in shots)
    pixels = np.stack([checkpoint.embedder.preprocessing.pixels(photo) for photo in photos])
    return PhotoSession(Tail(checkpoint.embedder), pixels, names, recipe), known


def base_session(
    tail: Tail, base: BaseStatistics, pixels: np.ndarray, labels: np.ndarray, recipe: Recipe
) -> PhotoSession:
    """Of a few of the base photos `pixels`, whose `labels` index `base.names`."""
    rows = np.linspace(0, len(pixels) - 1, min(len(pixels), BASE_PHOTOS)).astype(int)
    return PhotoSession(tail, pixels[rows], [base.names[label] for label in labels[rows]], recipe, IMPORTANCE_TURNS)


def base_importance(checkpoint: Checkpoint, recipe: Recipe) -> list[Tensor]:
    """On the checkpoint's sample."""
    base = checkpoint.base
    session = base_session(Tail(checkpoint.embedder), base, checkpoint.sample, checkpoint.sample_labels, recipe)
    return session.importance(session.task(base.calibration, base.prototypes()))
