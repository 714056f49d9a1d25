"""Residual networks, plain or with a filter bank in every convolution."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fbn_runtime.data.views import VIEWS
from fbn_runtime.preprocessing import Preprocessing
from fbn_training import transforms
from fbn_training.embedder import Embedder
from fbn_training.layers import BankBatchNorm2d, FilterBankConv2d, OrientationPool
from fbn_training.recipe import LAYOUTS, Layout, Recipe

POOLED_STAGES = 3
MEAN, DEVIATION = (0.45, 0.45, 0.45), (0.25, 0.25, 0.25)


@dataclass(frozen=True)
class Architecture:
    """All that is needed to build a network again.

    `width` counts the first stage's channels over all copies, rounded up to whole banks, so a plain network
    and a banked one of the same width do the same arithmetic. A plain one has no `transforms` and no `form`.
    An `invariant` one pools over each bank's copies, and so cannot tell a photo from its transforms.
    The stem halves an image until it is no larger than `grid`. `views` is as in `Preprocessing`.
    """

    arch: str
    size: int
    width: int
    transforms: list[list[list[float]]]
    form: str | None
    invariant: bool
    grid: int
    views: int

    @classmethod
    def of(cls, recipe: Recipe) -> "Architecture":
        """Names and defaults are spelt out, so that a checkpoint outlives any change to them."""
        matrices, form = recipe.matrices(), None
        if matrices:
            form = FilterBankConv2d(1, 1, 3, matrices, form=recipe.form).bank.form
        views = _views(recipe)
        return cls(recipe.arch, recipe.size, recipe.width, matrices, form, recipe.invariant, recipe.grid, views)

    def build(self) -> Embedder:
        embedder = Embedder(ResNet(self), self.preprocessing, MEAN, DEVIATION)
        return embedder.to(memory_format=torch.channels_last)

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(self.size, views=self.views)

    @property
    def layout(self) -> Layout:
        return LAYOUTS[self.arch]

    @property
    def copies(self) -> int:
        return len(self.transforms) or 1

    @property
    def filters(self) -> list[int]:
        """Canonical filters in each stage."""
        return [math.ceil(math.ceil(self.width / self.copies) * growth) for growth in self.layout.growth]

    @property
    def pools(self) -> tuple[str, ...]:
        return ("mean", "max") if self.invariant and self.copies > 1 else ()

    @property
    def stage_widths(self) -> list[int]:
        """Of the embedding's parts, in order."""
        return [filters * (len(self.pools) or self.copies) for filters in self.filters[-POOLED_STAGES:]]

    @property
    def embedding_width(self) -> int:
        return sum(self.stage_widths)

    def convolution(self, inputs: int, outputs: int, kernel: int, lifting: bool = False) -> nn.Module:
        """Sizes count canonical filters."""
        if not self.transforms:
            return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
        return FilterBankConv2d(inputs, outputs, kernel, self.transforms, lifting=lifting, form=self.form)

    def norm(self, filters: int) -> nn.Module:
        return BankBatchNorm2d(filters, self.copies) if self.transforms else nn.BatchNorm2d(filters)


class ResNet(nn.Module):
    """(N, 3, size, size) to (N, D): the spatial means of the last stages, each of unit length, side by side.

    The last stage knows little but the base classes; the earlier ones help to tell new classes apart.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.stem, side = _stem(architecture)
        self.stages = nn.ModuleList()
        inputs = architecture.filters[0] if self.stem else None
        for count, filters in zip(architecture.layout.blocks, architecture.filters, strict=True):
            stage = nn.Sequential()
            if self.stages:
                pool, side = _halving(nn.AvgPool2d, side)
                stage.append(pool)
            for _ in range(count):
                stage.append(Block(architecture, inputs, filters))
                inputs = filters
            self.stages.append(stage)
        self.pools = nn.ModuleList(OrientationPool(architecture.copies, mode) for mode in architecture.pools)

    def forward(self, images: Tensor) -> Tensor:
        maps = [self.stem(images)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return torch.cat([self.vector(stage) for stage in maps[-POOLED_STAGES:]], dim=1)

    def vector(self, maps: Tensor) -> Tensor:
        # The gradient of `mean` is not channels-last, which slows every layer that it flows back through.
        means = functional.avg_pool2d(maps, maps.shape[2:]).flatten(1)
        if self.pools:
            means = torch.cat([pool(means) for pool in self.pools], dim=1)
        return functional.normalize(means, dim=1)


class Block(nn.Module):
    """Two or three 3×3 convolutions and a shortcut. With no `inputs`, it reads the image itself."""

    def __init__(self, architecture: Architecture, inputs: int | None, outputs: int) -> None:
        super().__init__()
        convolution, norm = architecture.convolution, architecture.norm
        self.branch = nn.Sequential(convolution(inputs or 3, outputs, 3, lifting=not inputs), norm(outputs))
        for _ in range(architecture.layout.depth - 1):
            # In place on a bank norm's view, a ReLU would copy and reorder the whole gradient.
            self.branch.extend([nn.ReLU(), convolution(outputs, outputs, 3), norm(outputs)])
        self.shortcut = nn.Sequential()
        if inputs != outputs:
            self.shortcut.extend([convolution(inputs or 3, outputs, 1, lifting=not inputs), norm(outputs)])

    def forward(self, maps: Tensor) -> Tensor:
        return (self.branch(maps) + self.shortcut(maps)).relu_()


def _views(recipe: Recipe) -> int:
    """Only the poses that objects can take, less those that the network cannot tell from the upright one."""

    def ignores(matrix: np.ndarray) -> bool:
        return recipe.invariant and any(np.allclose(matrix, each) for each in recipe.matrices())

    if not recipe.upright and not ignores(transforms.rotation(90)):
        return VIEWS
    return 2 if recipe.mirror and not ignores(transforms.scaling(-1, 1)) else 1


def _stem(architecture: Architecture) -> tuple[nn.Sequential, int]:
    """One convolution for each halving, narrower while the map is large, and the side of what comes out."""
    halvings = ((architecture.size - 1) // architecture.grid).bit_length()
    stem, inputs, side = nn.Sequential(), 3, architecture.size
    least = architecture.layout.depth == 2  # ResNet-12 has no stem of its own
    for remaining in reversed(range(max(halvings, least))):
        outputs = max(architecture.filters[0] >> remaining, 1)
        stem.append(architecture.convolution(inputs, outputs, 3, lifting=not stem))
        if halvings:
            pool, side = _halving(nn.MaxPool2d, side)
            stem.append(pool)
        stem.extend([architecture.norm(outputs), nn.ReLU()])
        inputs = outputs
    return stem, side


def _halving(pool: type[nn.AvgPool2d] | type[nn.MaxPool2d], side: int) -> tuple[nn.Module, int]:
    """A pooling whose windows lie symmetrically, as a strided convolution's do not, and the new side."""
    return pool(3, 2, 1) if side % 2 else pool(2), (side + 1) // 2
