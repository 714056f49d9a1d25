"""A classifier's batches, and its loss on each."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from fbn_runtime.errors import FbnError
from fbn_training.data import augment
from fbn_training.data.loader import Loader
from fbn_training.data.pixels import Pixels
from fbn_training.distributed import ONE_PROCESS, World
from fbn_training.embedder import Embedder
from fbn_training.loop.implanting import Episodes, first_episodic_epoch, implanting_loss
from fbn_training.loop.losses import DistillationLoss, Objective
from fbn_training.loop.optimisers import Optimisers, mixed_precision
from fbn_training.loop.trainer import Trainer, mixed_seed, seeded
from fbn_training.models.resnet import Architecture
from fbn_training.recipe import Recipe

NORM_BATCHES = 50
TRANSFER_RATIO = 2  # images of the transfer set in a step, for each labelled photo


class TransferSet(NamedTuple):
    """Images with no label, and a teacher's unit-length `targets` (M, width) for them."""

    pixels: Pixels
    targets: np.ndarray


class Batch(NamedTuple):
    """Views (N, size, size, 3) of photos, with the class and the row in the training set of each.

    An episode also has the `ratios` of its synthetic classes. `transfer` is images of the transfer set, and their
    targets. `pasted` is the share of each image that shows the one before it.
    """

    images: Tensor
    labels: Tensor
    rows: Tensor
    ratios: Tensor | None = None
    transfer: tuple[Tensor, Tensor] | None = None
    pasted: Tensor | None = None


class ModelWithLoss(nn.Module):
    """All that has weights, as one module from a batch to its loss."""

    def __init__(self, embedder: Embedder, objective: Objective, distillation: DistillationLoss | None) -> None:
        super().__init__()
        self.network, self.objective, self.imitation = embedder, objective, distillation  # keys of a snapshot

    def forward(self, batch: Batch) -> Tensor:
        with mixed_precision(batch.images.device):
            embeddings = self.network(torch.cat([batch.images, batch.transfer[0]]) if batch.transfer else batch.images)
        embeddings, student = embeddings.tensor_split([len(batch.images)])
        loss = self.objective(embeddings, batch.labels, batch.rows, batch.pasted)
        if batch.transfer and self.imitation:
            loss = loss + self.imitation(student, batch.transfer[1])
        return loss if batch.ratios is None else loss + implanting_loss(embeddings, batch.ratios)


class ClassifierTrainer(Trainer):
    """For `pixels`, uint8 (N, size, size, 3), whose `labels` (N,) count from zero. An epoch has one view of each."""

    def __init__(
        self,
        recipe: Recipe,
        pixels: Pixels | np.ndarray,
        labels: np.ndarray,
        device: torch.device,
        world: World = ONE_PROCESS,
        transfer_set: TransferSet | None = None,
    ) -> None:
        self.recipe = recipe
        self.pixels, self.labels = Loader(pixels, device), torch.from_numpy(labels).to(device)
        self.transfer_set = [Loader(part, device) for part in transfer_set or ()]
        self.batch_size = min(recipe.batch_size, len(labels)) // world.size * world.size
        if self.batch_size < 2 * world.size:
            raise FbnError(f"{world.size} processes need a batch_size, and photos, of at least {2 * world.size}.")
        self.episodes = Episodes(labels, self.batch_size // world.size) if recipe.implanting else None
        self.augmentation = augment.Augmentation(
            recipe.crop, recipe.rotation, recipe.mirror, recipe.colour, recipe.erase
        )
        with seeded(recipe.seed, device):
            self.architecture = Architecture.of(recipe)
            self.embedder, width = self.architecture.build(), self.architecture.embedding_width
            self.objective = Objective(self.architecture, recipe, labels.max() + 1, len(labels))
            distillation = DistillationLoss(width, transfer_set.targets.shape[1]) if transfer_set else None
        model = ModelWithLoss(self.embedder, self.objective, distillation).to(device)
        filters = [weight for weight in model.parameters() if weight.ndim == 4]
        others = [weight for weight in model.parameters() if weight.ndim != 4]
        steps = len(labels) // self.batch_size  # whole batches only: a different few photos sit out each epoch
        epochs = recipe.epochs_for(len(labels))
        super().__init__(model, Optimisers(recipe, filters, others), epochs, steps, recipe.seed, world)

    def finish(self) -> Embedder:
        """The network in eval mode, with batch-norm statistics taken afresh.

        The running ones lag behind the weights, which ruins a run of few steps.
        """
        update_bn(itertools.islice(self.batches(), NORM_BATCHES), self.embedder)
        return self.embedder.eval()

    def batches(self) -> Iterator[Batch]:
        seed, steps, size = mixed_seed(self.seed, self.epoch), self.steps, self.batch_size
        generator = torch.Generator().manual_seed(seed)
        order = torch.randperm(len(self.labels), generator=generator)[: steps * size]
        views = self.augmentation.draw(steps * size, generator)
        if self.recipe.shift:
            views = augment.shifted(views, self.recipe.shift, self.recipe.size, generator)
        order, views = self._share(order), self._share(views)
        ratios: Iterable[Tensor | None] = [None] * steps
        patches: Iterable[Tensor | None] = [None] * steps
        if self.episodes and first_episodic_epoch(self.epochs) <= self.epoch < self.epochs:
            order, drawn = self.episodes.draw(steps, np.random.default_rng([seed, self.world.rank]))
            views, ratios = views[:, : order.shape[1]], drawn.to(self.device)
        elif self.recipe.cutmix:
            drawn = augment.draw_patches(steps * size, self.recipe.cutmix, self.recipe.size, generator)
            patches = self._share(drawn).to(self.device)
        transfers = self._transfers(generator) if self.transfer_set else [None] * steps
        plan = views.to(self.device), order.to(self.device), ratios, transfers, patches
        for pixels, view, rows, blends, transfer, squares in zip(self.pixels.batches(order), *plan, strict=True):
            images = augment.apply(pixels, view)
            images, pasted = (images, None) if squares is None else augment.cutmix(images, squares)
            yield Batch(images, self.labels[rows], rows, blends, transfer, pasted)

    def _share(self, epoch: Tensor) -> Tensor:
        """(steps × N, ...) to this process's (steps, N / processes, ...)."""
        return epoch.unflatten(0, (self.steps, -1))[:, self.world.rank :: self.world.size]

    def _transfers(self, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
        """This process's share of the transfer set for each step, varied too little for the teacher to disagree."""
        pixels, targets = self.transfer_set
        count = self.steps * TRANSFER_RATIO * self.batch_size
        order = torch.randperm(max(len(targets), count), generator=generator)[:count] % len(targets)
        views = augment.Augmentation(0.85, 10, self.recipe.mirror, 0.1).draw(count, generator)
        order, views = self._share(order), self._share(views)
        images = map(augment.apply, pixels.batches(order), views.to(self.device))
        return zip(images, targets.batches(order), strict=True)
