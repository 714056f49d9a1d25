"""Residual networks, plain or with a filter bank in every convolution."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from fbn_runtime.preprocessing import Preprocessing
from fbn_training.embedder import Embedder
from fbn_training.layers import BankBatchNorm2d, FilterBankConv2d, OrientationPool
from fbn_training.recipe import BLOCKS, Recipe

LARGEST_MAP = 32  # the stem halves an image until the first stage gets no more than this
POOLED_STAGES = 3
MEAN, DEVIATION = (0.45, 0.45, 0.45), (0.25, 0.25, 0.25)


@dataclass(frozen=True)
class Architecture:
    """All that is needed to build a network again.

    `width` counts the first stage's channels over all copies, rounded up to whole banks, so a plain network
    and a banked one of the same width do the same arithmetic. A plain one has no `transforms` and no `form`.
    An `invariant` one pools over each bank's copies, and so cannot tell a photo from its transforms.
    """

    arch: str
    size: int
    width: int
    transforms: list[list[list[float]]]
    form: str | None
    invariant: bool

    @classmethod
    def of(cls, recipe: Recipe) -> "Architecture":
        """Names and defaults are spelt out, so that a checkpoint outlives any change to them."""
        matrices, form = recipe.matrices(), None
        if matrices:
            form = FilterBankConv2d(1, 1, 3, matrices, form=recipe.form).bank.form
        return cls(recipe.arch, recipe.size, recipe.width, matrices, form, recipe.invariant)

    def build(self) -> Embedder:
        embedder = Embedder(ResNet(self), Preprocessing(self.size), MEAN, DEVIATION)
        return embedder.to(memory_format=torch.channels_last)

    @property
    def copies(self) -> int:
        return len(self.transforms) or 1

    @property
    def filters(self) -> int:
        """Canonical filters in the first stage."""
        return -(-self.width // self.copies)

    @property
    def pools(self) -> tuple[str, ...]:
        return ("mean", "max") if self.invariant and self.copies > 1 else ()

    @property
    def embedding_width(self) -> int:
        stages = range(len(BLOCKS[self.arch]))[-POOLED_STAGES:]
        return sum(self.filters << stage for stage in stages) * (len(self.pools) or self.copies)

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
        filters = architecture.filters
        self.stem, side = _stem(architecture, filters)
        self.stages = nn.ModuleList()
        for index, count in enumerate(BLOCKS[architecture.arch]):
            stage = nn.Sequential()
            if index:
                pool, side = _halving(nn.AvgPool2d, side)
                stage.extend([pool, Block(architecture, filters, 2 * filters)])
                filters *= 2
            else:
                stage.append(Block(architecture, filters, filters))
            self.stages.append(stage.extend([Block(architecture, filters, filters) for _ in range(count - 1)]))
        self.pools = nn.ModuleList(OrientationPool(architecture.copies, mode) for mode in architecture.pools)

    def forward(self, images: Tensor) -> Tensor:
        maps = [self.stem(images)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return torch.cat([self._vector(stage) for stage in maps[-POOLED_STAGES:]], dim=1)

    def _vector(self, maps: Tensor) -> Tensor:
        # The gradient of `mean` is not channels-last, which slows every layer that it flows back through.
        means = functional.avg_pool2d(maps, maps.shape[2:]).flatten(1)
        if self.pools:
            means = torch.cat([pool(means) for pool in self.pools], dim=1)
        return functional.normalize(means, dim=1)


class Block(nn.Module):
    """Two 3×3 convolutions and a shortcut."""

    def __init__(self, architecture: Architecture, inputs: int, outputs: int) -> None:
        super().__init__()
        convolution, norm = architecture.convolution, architecture.norm
        self.branch = nn.Sequential(
            convolution(inputs, outputs, 3),
            norm(outputs),
            nn.ReLU(),  # in place on a bank norm's view, it would copy and reorder the whole gradient
            convolution(outputs, outputs, 3),
            norm(outputs),
        )
        self.shortcut = nn.Sequential()
        if inputs != outputs:
            self.shortcut.extend([convolution(inputs, outputs, 1), norm(outputs)])

    def forward(self, maps: Tensor) -> Tensor:
        return (self.branch(maps) + self.shortcut(maps)).relu_()


def _stem(architecture: Architecture, filters: int) -> tuple[nn.Sequential, int]:
    """One convolution for each halving, narrower while the map is large, and the side of what comes out."""
    halvings = ((architecture.size - 1) // LARGEST_MAP).bit_length()
    stem, inputs, side = nn.Sequential(), 3, architecture.size
    for remaining in reversed(range(max(halvings, 1))):
        outputs = max(filters >> remaining, 1)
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
