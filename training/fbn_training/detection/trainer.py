"""A detector's batches, and its loss on each."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import box_iou

from fbn_runtime.data.scenes import Scene
from fbn_training.data import augment
from fbn_training.detection.crops import RandomCrops
from fbn_training.distributed import ONE_PROCESS, World
from fbn_training.loop import implanting
from fbn_training.loop.losses import PrototypeLoss
from fbn_training.loop.optimisers import Optimisers, mixed_precision
from fbn_training.loop.trainer import Trainer, seeded
from fbn_training.models.detector import Detector, DetectorArchitecture
from fbn_training.recipe import DetectorRecipe

PROJECTION, SCALE = 128, 16
NEAR = 0.2  # a region that overlaps no object by this much teaches nothing about overlap: it may be an unlabelled one


class Batch(NamedTuple):
    """`images` (N, side, side, 3), and the `boxes` and `labels` of each. With `implant` they also make an episode."""

    images: Tensor
    targets: list[dict[str, Tensor]]
    implant: bool


class ModelWithLoss(nn.Module):
    """The detector and the cosine classifier that trains it, as one module from a batch to its loss."""

    def __init__(self, detector: Detector, classes: int) -> None:
        super().__init__()
        self.detector = detector
        self.projection = nn.Linear(detector.architecture.hidden, PROJECTION)
        self.classes = PrototypeLoss(1 + classes, PROJECTION, SCALE)  # the first is the background

    def forward(self, batch: Batch) -> Tensor:
        images, targets, implant = batch
        rcnn = self.detector.rcnn
        with mixed_precision(images.device):
            pyramid = rcnn.backbone(images).pyramid
        sizes = ImageList(images.permute(0, 3, 1, 2), [(images.shape[1], images.shape[2])] * len(images))
        proposals, losses = rcnn.rpn(sizes, dict(enumerate(pyramid)), targets)
        regions, _, labels, deltas = rcnn.roi_heads.select_training_samples(proposals, targets)
        overlaps = torch.cat([max_iou(*each) for each in zip(regions, targets, strict=True)])
        labels, deltas = torch.cat(labels), torch.cat(deltas)

        with mixed_precision(images.device):
            pooled = self.detector.pool(pyramid[0], regions)
            embeddings, (overlap, delta) = self.detector.embedder(pooled).float(), self.detector.locate(pooled)
        foreground, near = labels > 0, overlaps > NEAR
        box_loss = functional.smooth_l1_loss(delta[foreground], deltas[foreground], beta=1 / 9, reduction="sum")
        iou_loss = functional.binary_cross_entropy_with_logits(overlap[near], overlaps[near], reduction="sum")
        loss = sum(losses.values()) + self.classes(self.projection(embeddings), labels)
        loss = loss + box_loss / len(labels) + iou_loss / len(labels)
        return loss + _implanting_loss(embeddings[foreground], labels[foreground]) if implant else loss


def max_iou(regions: Tensor, target: dict[str, Tensor]) -> Tensor:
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


class DetectorTrainer(Trainer):
    """For `scenes` with boxes of the classes `names`."""

    def __init__(
        self, recipe: DetectorRecipe, scenes: Sequence[Scene], names: Sequence[str], world: World = ONE_PROCESS
    ) -> None:
        self.recipe, self.crops = recipe, RandomCrops(scenes, names, recipe.size, recipe.mirror)
        architecture = DetectorArchitecture(recipe.arch, recipe.size, recipe.width, recipe.hidden)
        with seeded(recipe.seed, world.device):
            self.detector = architecture.build(pretrained=True)
            model = ModelWithLoss(self.detector, len(names)).to(world.device)

        body = set(self.detector.rcnn.backbone.body.parameters())
        groups: dict[str, list[nn.Parameter]] = {"pretrained": [], "hidden": [], "others": []}
        for weight in self.detector.parameters():
            if weight.requires_grad:
                is_hidden = weight.ndim > 1 and len(weight) in (recipe.width, recipe.hidden)
                groups["pretrained" if weight in body else "hidden" if is_hidden else "others"].append(weight)
        groups["others"] += [*model.projection.parameters(), *model.classes.parameters()]
        epochs, steps = recipe.epochs_for(len(scenes)), max(len(self.crops) // recipe.batch_size, 1)
        super().__init__(model, Optimisers(recipe, **groups), epochs, steps, recipe.seed, world)

    def batches(self) -> Iterator[Batch]:
        size, device = max(self.recipe.batch_size // self.world.size, 1), self.device
        drawn = self.crops.draw(self.steps * size, (self.seed, self.epoch, self.world.rank))
        colours = augment.Augmentation(crop=1, rotation=0, mirror=False, colour=self.recipe.colour)
        implant = self.recipe.implanting and self.epoch >= implanting.first_episodic_epoch(self.epochs)
        while crops := list(itertools.islice(drawn, size)):
            pixels = torch.stack([crop.pixels for crop in crops]).to(device)
            images = augment.apply(pixels, colours.draw(size, torch.default_generator).to(device))
            targets = [{"boxes": crop.boxes.to(device), "labels": crop.labels.to(device)} for crop in crops]
            yield Batch(images, targets, implant)
