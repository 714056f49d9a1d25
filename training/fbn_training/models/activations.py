"""What the frozen part of a network hands to the layers that are tuned, kept so that it runs only once."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor


class Activations(NamedTuple):
    """Of N images or regions: the tuned layers' input `maps`, and the `vectors` (N, E) that join their output."""

    maps: Tensor
    vectors: Tensor

    @classmethod
    def cat(cls, parts: Iterable["Activations"]) -> "Activations":
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def take(self, rows: Tensor | slice) -> "Activations":
        return Activations(self.maps[rows], self.vectors[rows])
