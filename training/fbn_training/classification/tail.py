"""A network cut before its last block. All before the cut is frozen, so it runs once for each image."""

from collections.abc import Iterable
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fbn_training.embedder import Embedder
from fbn_training.layers import FilterBankConv2d
from fbn_training.models.activations import Activations
from fbn_training.models.resnet import POOLED_STAGES, Block, ResNet

TUNED_LAYERS = 2
BATCH = 128


class Tail:
    """The last block of `embedder`, which is put in eval mode so that batch-norm statistics stay as they are.

    `weights` are the filters of its last two convolutions, the embedder's own. A 1×1 shortcut does not count.
    """

    def __init__(self, embedder: Embedder) -> None:
        self.embedder = embedder.eval()
        self._backbone = cast(ResNet, embedder.backbone)
        *self._stages, last = cast(Iterable[nn.Sequential], self._backbone.stages)
        self._before_block, self._block = last[:-1], cast(Block, last[-1])
        convolutions = [layer for layer in self._block.branch if isinstance(layer, nn.Conv2d | FilterBankConv2d)]
        self.weights: list[Tensor] = [layer.weight for layer in convolutions[-TUNED_LAYERS:]]
        self.device = self.weights[0].device

    @torch.no_grad()
    def activations(self, batches: Iterable[Tensor]) -> Activations:
        """For batches of images (N, size, size, 3), from 0 to 255."""
        return Activations.cat(map(self._frozen, batches))

    def _frozen(self, images: Tensor) -> Activations:
        maps, vectors = self._backbone.stem(self.embedder.standardise(images.to(self.device))), []
        for stage in self._stages:
            maps = stage(maps)
            vectors.append(self._backbone.vector(maps))
        return Activations(self._before_block(maps), torch.cat(vectors[1 - POOLED_STAGES :], dim=1))

    def __call__(self, activations: Activations) -> Tensor:
        """The embeddings (N, D) that the whole network now gives those images."""
        last = self._backbone.vector(self._block(activations.maps))
        return functional.normalize(torch.cat([activations.vectors, last], dim=1), dim=1)

    @torch.no_grad()
    def embed(self, activations: Activations) -> np.ndarray:
        """The same as an array, for any number of images."""
        starts = range(0, len(activations.maps), BATCH)
        return torch.cat([self(activations.take(slice(start, start + BATCH))) for start in starts]).cpu().numpy()
