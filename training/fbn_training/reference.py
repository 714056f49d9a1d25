"""The slow, obvious filter-bank convolution that every fast one is checked against.

It follows the equations with `grid_sample`, and uses none of the tables that the fast ones share.
"""

from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

from fbn_plugins.bank import TOLERANCE, Bank


def filter_bank_conv(input: Tensor, weight: Tensor, bias: Tensor | None, bank: Bank) -> Tensor:
    """(N, groups·C, H, W), canonical filters (K, groups·C, k, k) and bias (K,) to (N, copies·K, H', W')."""
    matrices = torch.tensor(bank.matrices).to(input)
    convolve = _with_resampled_filters if bank.form == "filters" else _with_sampled_features
    inputs, slices = input.chunk(bank.groups, dim=1), weight.chunk(bank.groups, dim=1)
    copies = []
    for matrix in matrices:
        copy = sum(
            convolve(inputs[group], slices[index], matrix, bank)
            for group, index in product(range(bank.groups), repeat=2)
            if bank.lifting or torch.allclose(matrix @ matrices[index], matrices[group], atol=TOLERANCE)
        )
        copies.append(copy + (0 if bias is None else bias.view(-1, 1, 1)))
    return torch.cat(copies, dim=1)  # type: ignore[arg-type]


def _with_resampled_filters(input: Tensor, filters: Tensor, matrix: Tensor, bank: Bank) -> Tensor:
    """Σₚ F(T⁻¹p) · X(x + p)"""
    moved = _sample(filters, _move(_taps(bank).to(input), matrix.inverse()) + bank.size // 2)
    return functional.conv2d(input, moved, stride=bank.stride, padding=bank.padding)


def _with_sampled_features(input: Tensor, filters: Tensor, matrix: Tensor, bank: Bank) -> Tensor:
    """Σₚ F(p) · X(x + Tp)"""
    pixels = _grid(bank.output_length(input.shape[2]), bank.output_length(input.shape[3]))
    centres = (pixels * bank.stride - bank.padding + bank.size // 2).to(input)
    offsets = _move(_taps(bank).to(input), matrix).flatten(0, 1)
    samples = torch.stack([_sample(input, centres + offset) for offset in offsets])
    return torch.einsum("tnchw,kct->nkhw", samples, filters.flatten(2))


def _grid(height: int, width: int) -> Tensor:
    """(height, width, 2): x and y of every pixel."""
    return torch.stack(torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy"), dim=-1)


def _taps(bank: Bank) -> Tensor:
    return _grid(bank.size, bank.size) - bank.size // 2


def _move(points: Tensor, matrix: Tensor) -> Tensor:
    return points @ matrix[:2, :2].T + matrix[:2, 2]


def _sample(maps: Tensor, points: Tensor) -> Tensor:
    """Interpolate (N, C, H, W) at (H', W', 2) pixel positions, with zeros outside."""
    grid = (2 * points + 1) / points.new_tensor([maps.shape[3], maps.shape[2]]) - 1
    return functional.grid_sample(maps, grid.expand(len(maps), -1, -1, -1), align_corners=False)
