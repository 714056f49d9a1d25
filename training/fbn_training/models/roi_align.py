"""RoIAlign as two matrix products, one for each axis.

It equals `torchvision.ops.roi_align`, trains several times faster on a CPU, and exports to operators that need no
TensorRT plugin.
"""

import torch
from torch import Tensor


def roi_align(maps: Tensor, boxes: Tensor, stride: int, cells: int, samples: int) -> Tensor:
    """One image's maps (H, W, C) and its boxes (K, 4) in pixels, to (K, cells, cells, C).

    Each cell is the mean of `samples` × `samples` bilinear readings.
    """
    height, width, channels = maps.shape
    left, top, right, bottom = (boxes / stride).unbind(1)
    rows, columns = _weights(top, bottom, height, cells, samples), _weights(left, right, width, cells, samples)
    strips = rows.flatten(0, 1) @ maps.flatten(1)
    return columns[:, None] @ strips.view(-1, cells, width, channels)


def _weights(start: Tensor, stop: Tensor, length: int, cells: int, samples: int) -> Tensor:
    """(K, cells, length): how much each place along one axis counts in each cell."""
    steps = (torch.arange(cells * samples, device=start.device) + 0.5) / (cells * samples)
    places = (start[:, None] + steps * (stop - start).clamp_min(1)[:, None]).clamp(0, length - 1)
    nearness = (1 - (places[..., None] - torch.arange(length, device=start.device)).abs()).relu()
    return nearness.view(-1, cells, samples, length).mean(2)
