"""The training loop: a network, its objective and its optimisers."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from fbn_runtime.console import Progress, quietly
from fbn_runtime.errors import FbnError
from fbn_training.data import augment
from fbn_training.data.loader import Feeder
from fbn_training.data.pixels import Pixels
from fbn_training.distributed import ALONE, Team
from fbn_training.embedder import Embedder
from fbn_training.loop.implanting import Episodes, first_episodic_epoch, implanting_loss
from fbn_training.loop.losses import Imitation, Objective
from fbn_training.loop.muon import Muon
from fbn_training.loop.optimisers import Optimisers
from fbn_training.loop.precision import fast_dtype, mixed_precision
from fbn_training.loop.resume import Resumable
from fbn_training.models.resnet import Architecture
from fbn_training.recipe import Recipe

ADAM_RATIO = 0.15  # of the learning rate, for all that is not a filter
NORM_BATCHES = 50
LESSONS_A_PHOTO = 2


class Lessons(NamedTuple):
    """Images with no label, and the unit-length `targets` (M, width) that a teacher set for them."""

    pixels: Pixels
    targets: np.ndarray


class Batch(NamedTuple):
    """Views (N, size, size, 3) of photos, with the class and the row in the training set of each.

    An episode also has the `ratios` of its synthetic classes. `lessons` are more images, and their targets.
    `pasted` is the share of each image that shows the one before it.
    """

    images: Tensor
    labels: Tensor
    rows: Tensor
    ratios: Tensor | None = None
    lessons: tuple[Tensor, Tensor] | None = None
    pasted: Tensor | None = None


class Learner(nn.Module):
    """All that has weights, as one module from a batch to its loss."""

    def __init__(self, embedder: Embedder, objective: Objective, imitation: Imitation | None) -> None:
        super().__init__()
        self.network, self.objective, self.imitation = embedder, objective, imitation

    def forward(self, batch: Batch) -> Tensor:
        with mixed_precision(batch.images.device):
            embeddings = self.network(torch.cat([batch.images, batch.lessons[0]]) if batch.lessons else batch.images)
        embeddings, of_lessons = embeddings.tensor_split([len(batch.images)])
        loss = self.objective(embeddings, batch.labels, batch.rows, batch.pasted)
        if batch.lessons and self.imitation:
            loss = loss + self.imitation(of_lessons, batch.lessons[1])
        return loss if batch.ratios is None else loss + implanting_loss(embeddings, batch.ratios)


class Trainer(Resumable):
    """Trains on `pixels`, uint8 (N, size, size, 3), whose `labels` (N,) count from zero.

    An epoch's order and views depend only on the seed and the epoch's number, so `state` is all that a
    run needs to go on exactly as if it had never stopped. A `team` splits each batch among its processes.
    """

    def __init__(
        self,
        recipe: Recipe,
        pixels: Pixels | np.ndarray,
        labels: np.ndarray,
        device: torch.device,
        team: Team = ALONE,
        lessons: Lessons | None = None,
    ) -> None:
        self.recipe, self.device, self.team = recipe, device, team
        self.pixels, self.labels = Feeder(pixels, device), torch.from_numpy(labels).to(device)
        self.lessons = [Feeder(part, device) for part in lessons or ()]
        self.batch_size = min(recipe.batch_size, len(labels)) // team.size * team.size
        if self.batch_size < 2 * team.size:
            raise FbnError(f"{team.size} processes need a batch_size, and photos, of at least {2 * team.size}.")
        self.epoch, self.epochs = 0, recipe.epochs_for(len(labels))
        self.episodes = Episodes(labels, self.batch_size // team.size) if recipe.implanting else None
        self.augmentation = augment.Augmentation(
            recipe.crop, recipe.rotation, recipe.mirror, recipe.colour, recipe.erase
        )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(recipe.seed)
            self.architecture = Architecture.of(recipe)
            self.embedder = self.architecture.build().to(device)
            self.objective = Objective(self.architecture, recipe, labels.max() + 1, len(labels))
            imitation = Imitation(self.architecture.embedding_width, lessons.targets.shape[1]) if lessons else None

        self.learner = Learner(self.embedder, self.objective, imitation).to(device)
        self._in_step = team.in_step(self.learner)

        parameters = list(self.learner.parameters())
        filters = [parameter for parameter in parameters if parameter.ndim == 4]
        others = [parameter for parameter in parameters if parameter.ndim != 4]
        self.optimisers = Optimisers(
            muon=Muon(filters, recipe.learning_rate, recipe.weight_decay, fast_dtype(device)),
            adam=torch.optim.Adam(others, ADAM_RATIO * recipe.learning_rate, fused=True),
        )

    def run_epoch(self, progress: Progress = quietly) -> float:
        """Show the network one view of each photo, and return the mean loss."""
        steps = len(self.labels) // self.batch_size
        self.embedder.train()
        total = torch.zeros((), device=self.device)
        for step, batch in enumerate(progress(self._batches(), f"Epoch {self.epoch + 1}/{self.epochs}", steps)):
            self.optimisers.set_rate((self.epoch + (step + 0.5) / steps) / self.epochs)
            total += self.step(batch)
        self.epoch += 1
        if not math.isfinite(loss := sum(self.team.gather(total.item())) / self.team.size / steps):
            raise FbnError(f"Training diverged in epoch {self.epoch}. Lower learning_rate in a recipe.")
        return loss

    def step(self, batch: Batch) -> Tensor:
        """One update. Never waits for the device."""
        loss = self._in_step(batch)
        loss.backward()
        self.optimisers.step()
        return loss.detach()

    def finish(self) -> Embedder:
        """The network in eval mode, with batch-norm statistics taken afresh.

        The running ones lag behind the weights, which ruins a run of few steps.
        """
        update_bn(itertools.islice(self._batches(), NORM_BATCHES), self.embedder)
        return self.embedder.eval()

    def _batches(self) -> Iterator[Batch]:
        """This process's share of each of this epoch's batches."""
        seed = np.random.SeedSequence((self.recipe.seed, self.epoch)).generate_state(1)
        generator = torch.Generator().manual_seed(int(seed[0]))
        count, size = len(self.labels), self.batch_size
        steps = count // size  # whole batches only: a different few photos sit out each epoch
        order = torch.randperm(count, generator=generator)[: steps * size]
        views = self.augmentation.draw(steps * size, generator)
        if self.recipe.shift:
            views = augment.shifted(views, self.recipe.shift, self.recipe.size, generator)
        order, views = self._share(order, steps), self._share(views, steps)
        ratios: Iterable[Tensor | None] = [None] * steps
        patches: Iterable[Tensor | None] = [None] * steps
        if self.episodes and first_episodic_epoch(self.epochs) <= self.epoch < self.epochs:
            order, drawn = self.episodes.draw(steps, np.random.default_rng([seed[0], self.team.rank]))
            views, ratios = views[:, : order.shape[1]], drawn.to(self.device)
        elif self.recipe.cutmix:
            drawn = augment.draw_patches(steps * size, self.recipe.cutmix, self.recipe.size, generator)
            patches = self._share(drawn, steps).to(self.device)
        lessons = self._lessons(steps, generator) if self.lessons else [None] * steps
        plan = views.to(self.device), order.to(self.device), ratios, lessons, patches
        for pixels, view, rows, blends, lesson, squares in zip(self.pixels.batches(order), *plan, strict=True):
            images = augment.apply(pixels, view)
            images, pasted = (images, None) if squares is None else augment.paste(images, squares)
            yield Batch(images, self.labels[rows], rows, blends, lesson, pasted)

    def _share(self, epoch: Tensor, steps: int) -> Tensor:
        """(steps × N, ...) to this process's (steps, N / processes, ...)."""
        return epoch.unflatten(0, (steps, -1))[:, self.team.rank :: self.team.size]

    def _lessons(self, steps: int, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
        """This process's share of the lessons for each step, varied too little for the teacher to disagree."""
        pixels, targets = self.lessons
        size = LESSONS_A_PHOTO * self.batch_size
        order = torch.randperm(max(len(targets), steps * size), generator=generator)[: steps * size] % len(targets)
        views = augment.Augmentation(0.85, 10, self.recipe.mirror, 0.1).draw(steps * size, generator)
        order, views = self._share(order, steps), self._share(views, steps)
        images = map(augment.apply, pixels.batches(order), views.to(self.device))
        return zip(images, targets.batches(order), strict=True)
