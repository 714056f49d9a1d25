"""The losses, and the weights that serve only them and are dropped after training."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from fbn_training.models.resnet import Architecture
from fbn_training.recipe import Recipe

PROJECTION = (256, 128)  # the hidden and the output width
DISTILLATION_WEIGHT = 10
MAX_NEGATIVES = 2048  # of more prototypes, each batch meets another evenly spaced choice
MAX_INSTANCES = 2**15  # of more photos, evenly spaced ones get a prototype


class PrototypeLoss(nn.Module):
    """Cross-entropy over the logits E · cos(feature, Pₖ), with a learned prototype Pₖ for each label.

    The target spreads `smoothing` of its weight evenly over all labels.
    """

    def __init__(self, count: int, width: int, scale: float, smoothing: float = 0) -> None:
        super().__init__()
        self.prototypes = nn.Parameter(torch.randn(count, width) * 0.02)
        self.scale, self.smoothing = scale, smoothing

    def forward(self, features: Tensor, labels: Tensor, pasted: Tensor | None = None) -> Tensor:
        """The mean over the features whose label is not −1, or zero if there are none.

        The `pasted` share (N,) of each one's image takes the label before its own.
        """
        if pasted is None:
            return self._mean(features, labels, 1)
        # Two passes over the same negatives. One would round the gradient otherwise, and so change a seed's network.
        return self._mean(features, labels, 1 - pasted) + self._mean(features, labels.roll(1), pasted)

    def _mean(self, features: Tensor, labels: Tensor, weights: Tensor | float) -> Tensor:
        count, counted = len(self.prototypes), labels >= 0
        negatives = (
            torch.arange(0, count, math.ceil(count / MAX_NEGATIVES), device=labels.device) + labels.sum()
        ) % count
        chosen = functional.embedding(torch.cat([labels * counted, negatives]), self.prototypes)
        own, others = (self.scale * functional.normalize(chosen, dim=1)).split([len(labels), len(negatives)])
        features = functional.normalize(features, dim=1)
        right = (features * own).sum(1, keepdim=True)
        again = functional.pad(negatives == labels[:, None], (1, 0))
        logits = torch.cat([right, features @ others.T], dim=1)
        if self.smoothing:
            right = right.lerp((logits * ~again).sum(1, keepdim=True) / (~again).sum(1, keepdim=True), self.smoothing)
        losses = logits.masked_fill(again, -math.inf).logsumexp(1) - right[:, 0]
        return (losses * counted * weights).sum() / counted.sum().clamp_min(1)


class Objective(nn.Module):
    """L_class + γ · L_instance, where the instance loss takes each photo as a class of its own.

    Both see the features through a small projection. That is where each class collapses to a point, so the
    embedding before it keeps the detail that new classes need. Without the recipe's `projection`, the class loss
    sees the last stage's features, standardised, and the earlier stages keep that detail.
    """

    def __init__(self, architecture: Architecture, recipe: Recipe, classes: int, photos: int) -> None:
        super().__init__()
        hidden, output = PROJECTION
        width, last = architecture.embedding_width, architecture.stage_widths[-1]
        self.projection = nn.Sequential()
        if recipe.projection or recipe.gamma:  # a weight that no loss uses would stall DistributedDataParallel
            self.projection.extend(
                [nn.Linear(width, hidden, bias=False), nn.BatchNorm1d(hidden), nn.ReLU(), nn.Linear(hidden, output)]
            )
        self.standardise = None if recipe.projection else nn.BatchNorm1d(last, affine=False)
        self.classes = PrototypeLoss(classes, output if recipe.projection else last, recipe.scale, recipe.smoothing)
        self.spacing = math.ceil(photos / MAX_INSTANCES)
        self.instances = PrototypeLoss(math.ceil(photos / self.spacing), output, recipe.scale) if recipe.gamma else None
        self.gamma = recipe.gamma

    def forward(self, features: Tensor, labels: Tensor, rows: Tensor, pasted: Tensor | None = None) -> Tensor:
        """`features` (N, width), and the class and the row in the training set of each, both (N,)."""
        projected = self.projection(features)
        seen = self.standardise(features[:, -self.standardise.num_features :]) if self.standardise else projected
        loss = self.classes(seen, labels, pasted)
        if self.instances:
            instances = torch.where(rows % self.spacing == 0, rows // self.spacing, -1)
            loss = loss + self.gamma * self.instances(projected, instances, pasted)
        return loss


class DistillationLoss(nn.Module):
    """How far a linear map of the features is from a teacher's unit-length targets."""

    def __init__(self, width: int, target_width: int) -> None:
        super().__init__()
        self.map = nn.Sequential(nn.BatchNorm1d(width), nn.Linear(width, target_width))

    def forward(self, features: Tensor, targets: Tensor) -> Tensor:
        cosines = functional.cosine_similarity(self.map(features), targets.to(features.dtype))
        return DISTILLATION_WEIGHT * (1 - cosines.mean())
