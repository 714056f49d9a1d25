"""A network cut before its last block. All before the cut is frozen, so it runs once for each image."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fbn_training.embedder import Embedder
from fbn_training.layers import FilterBankConv2d
from fbn_training.models.resnet import POOLED_STAGES, Block, ResNet

TUNED_LAYERS = 2
BATCH = 128


@dataclass(frozen=True)
class Activations:
    """What N images are at the cut: the last block's input `maps`, and the `earlier` stages' vectors (N, E)."""

    maps: Tensor
    earlier: Tensor

    def __len__(self) -> int:
        return len(self.maps)

    def __getitem__(self, rows: slice) -> "Activations":
        return Activations(self.maps[rows], self.earlier[rows])


class Tail:
    """The last block of `embedder`, which is put in eval mode so that batch-norm statistics stay as they are.

    `weights` are the filters of its last two convolutions, the embedder's own. A 1×1 shortcut does not count.
    """

    def __init__(self, embedder: Embedder) -> None:
        self.embedder = embedder.eval()
        self._backbone = cast(ResNet, embedder.backbone)
        self._block = cast(Block, cast(nn.Sequential, self._backbone.stages[-1])[-1])
        convolutions = [layer for layer in self._block.branch if isinstance(layer, nn.Conv2d | FilterBankConv2d)]
        self.weights: list[Tensor] = [layer.weight for layer in convolutions[-TUNED_LAYERS:]]
        self.device = self.weights[0].device

    @torch.no_grad()
    def activations(self, batches: Iterable[Tensor]) -> Activations:
        """For batches of images (N, size, size, 3), from 0 to 255."""
        stages = list(self._backbone.stages)[-POOLED_STAGES:-1]
        maps, earlier, vectors = [], [], {}

        def keep(stage: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
            vectors[stage] = self._backbone.vector(output)

        with ExitStack() as hooks:
            hooks.enter_context(self._block.register_forward_pre_hook(lambda _, inputs: maps.append(inputs[0])))
            for stage in stages:
                hooks.enter_context(stage.register_forward_hook(keep))
            for batch in batches:
                self.embedder(batch.to(self.device))
                earlier.append(torch.cat(list(vectors.values()), dim=1))
        return Activations(torch.cat(maps), torch.cat(earlier))

    def __call__(self, activations: Activations) -> Tensor:
        """The embeddings (N, D) that the whole network now gives those images."""
        last = self._backbone.vector(self._block(activations.maps))
        return functional.normalize(torch.cat([activations.earlier, last], dim=1), dim=1)

    @torch.no_grad()
    def embed(self, activations: Activations) -> np.ndarray:
        """The same as an array, for any number of images."""
        starts = range(0, len(activations), BATCH)
        return torch.cat([self(activations[start : start + BATCH]) for start in starts]).cpu().numpy()
