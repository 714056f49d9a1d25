"""The detector's losses and its training loop."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import box_iou

from fbn_runtime.console import Progress, quietly
from fbn_runtime.data.scenes import Scene
from fbn_runtime.errors import FbnError
from fbn_training.data import augment
from fbn_training.detection.network import Design, Detector
from fbn_training.detection.windows import Window, Windows
from fbn_training.distributed import ALONE, Team
from fbn_training.loop import implanting
from fbn_training.loop.losses import PrototypeLoss
from fbn_training.loop.muon import Muon
from fbn_training.loop.optimisers import Optimisers
from fbn_training.loop.precision import fast_dtype, mixed_precision
from fbn_training.loop.resume import Resumable
from fbn_training.recipe import DetectorRecipe

PROJECTION, SCALE = 128, 16
ADAM_RATIO, BACKBONE_RATIO = 0.15, 0.04  # of the learning rate
NEAR = 0.2  # a region that overlaps no object by this much teaches nothing about overlap: it may be an unlabelled one


class Learner(nn.Module):
    """The detector and the cosine classifier that trains it, as one module from a batch to its loss."""

    def __init__(self, detector: Detector, classes: int) -> None:
        super().__init__()
        self.detector = detector
        self.projection = nn.Linear(detector.design.hidden, PROJECTION)
        self.classes = PrototypeLoss(1 + classes, PROJECTION, SCALE)  # the first is the background

    def forward(self, images: Tensor, targets: list[dict[str, Tensor]], implant: bool) -> Tensor:
        rcnn = self.detector.rcnn
        with mixed_precision(images.device):
            pyramid = rcnn.backbone(images).pyramid
        sizes = ImageList(images.permute(0, 3, 1, 2), [(images.shape[1], images.shape[2])] * len(images))
        proposals, losses = rcnn.rpn(sizes, dict(enumerate(pyramid)), targets)
        regions, _, labels, moves = rcnn.roi_heads.select_training_samples(proposals, targets)
        overlaps = torch.cat([best_overlap(*each) for each in zip(regions, targets, strict=True)])
        labels, moves = torch.cat(labels), torch.cat(moves)

        with mixed_precision(images.device):
            pooled = self.detector.pool(pyramid[0], regions)
            embeddings, (overlap, move) = self.detector.embedder(pooled).float(), self.detector.locate(pooled)
        found, near = labels > 0, overlaps > NEAR
        loss = sum(losses.values()) + self.classes(self.projection(embeddings), labels)
        loss += functional.smooth_l1_loss(move[found], moves[found], beta=1 / 9, reduction="sum") / len(labels)
        loss += functional.binary_cross_entropy_with_logits(overlap[near], overlaps[near], reduction="sum") / len(
            labels
        )
        return loss + _implanting_loss(embeddings[found], labels[found]) if implant else loss


def best_overlap(regions: Tensor, target: dict[str, Tensor]) -> Tensor:
    """(K,): each region's largest IoU with the `boxes` of an image, which may have none."""
    return functional.pad(box_iou(regions, target["boxes"]), (0, 1)).amax(1)


def _implanting_loss(embeddings: Tensor, labels: Tensor) -> Tensor | float:
    """An episode from the foreground regions of a batch, of each class that has enough."""
    order = torch.randperm(len(labels), device=labels.device)
    groups = [order[labels[order] == label][: implanting.SHOTS] for label in dict.fromkeys(labels[order].tolist())]
    if len(groups := [rows for rows in groups if len(rows) == implanting.SHOTS]) < 2:
        return 0.0
    ratios = torch.distributions.Beta(implanting.BETA, implanting.BETA).sample((len(groups),))
    return implanting.implanting_loss(embeddings[torch.cat(groups)], ratios.to(embeddings))


class DetectorTrainer(Resumable):
    """As `Trainer`, for `scenes` with boxes of the classes `names`."""

    def __init__(
        self, recipe: DetectorRecipe, scenes: Sequence[Scene], names: Sequence[str], team: Team = ALONE
    ) -> None:
        self.recipe, self.team, self.device = recipe, team, team.device
        self.windows = Windows(scenes, names, recipe.size, recipe.mirror)
        self.epoch, self.epochs = 0, recipe.epochs_for(len(scenes))
        self._colours = augment.Augmentation(crop=1, rotation=0, mirror=False, colour=recipe.colour)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(recipe.seed)
            self.detector = Detector(Design(recipe.arch, recipe.size, recipe.width, recipe.hidden), pretrained=True)
            self.learner = Learner(self.detector, len(names)).to(self.device)
        self._in_step = team.in_step(self.learner)

        pretrained = {weight for weight in self.detector.rcnn.backbone.body.parameters() if weight.requires_grad}
        groups: dict[str, list[nn.Parameter]] = {"backbone": [], "muon": [], "adam": []}
        for weight in self.learner.detector.parameters():
            if weight.requires_grad:
                is_hidden = weight.ndim > 1 and len(weight) in (recipe.width, recipe.hidden)
                groups["backbone" if weight in pretrained else "muon" if is_hidden else "adam"].append(weight)
        groups["adam"] += [*self.learner.projection.parameters(), *self.learner.classes.parameters()]
        rate = recipe.learning_rate
        self.optimisers = Optimisers(
            backbone=torch.optim.AdamW(groups["backbone"], BACKBONE_RATIO * rate, fused=True),
            muon=Muon(groups["muon"], rate, recipe.weight_decay, fast_dtype(self.device)),
            adam=torch.optim.Adam(groups["adam"], ADAM_RATIO * rate, fused=True),
        )

    def run_epoch(self, progress: Progress = quietly) -> float:
        """Returns the mean loss."""
        steps = max(len(self.windows) // self.recipe.batch_size, 1)
        size, seed = max(self.recipe.batch_size // self.team.size, 1), (self.recipe.seed, self.epoch, self.team.rank)
        windows = self.windows.draw(steps * size, seed)
        implant = self.recipe.implanting and self.epoch >= implanting.first_episodic_epoch(self.epochs)
        self.learner.train()
        total = 0.0
        with torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else []):
            torch.manual_seed(np.random.SeedSequence(seed).generate_state(1)[0])  # torchvision samples with it
            for step in progress(range(steps), f"Epoch {self.epoch + 1}/{self.epochs}", steps):
                self.optimisers.set_rate((self.epoch + (step + 0.5) / steps) / self.epochs)
                loss = self._in_step(*self._batch(list(itertools.islice(windows, size))), implant)
                loss.backward()
                self.optimisers.step()
                total += loss.item()
        self.epoch += 1
        if not math.isfinite(total := sum(self.team.gather(total))):
            raise FbnError(f"Training diverged in epoch {self.epoch}. Lower learning_rate in a recipe.")
        return total / self.team.size / steps

    def _batch(self, windows: list[Window]) -> tuple[Tensor, list[dict[str, Tensor]]]:
        pixels = torch.stack([window.pixels for window in windows]).to(self.device)
        images = augment.apply(pixels, self._colours.draw(len(windows), torch.default_generator).to(self.device))
        return images, [
            {"boxes": each.boxes.to(self.device), "labels": each.labels.to(self.device)} for each in windows
        ]
