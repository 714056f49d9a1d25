"""`torch.ops.fbn.filter_bank_conv`: the filter-bank convolution as a PyTorch operator.

Expanding canonical filters is a sparse linear map on rows of C channels, and gathering the gradient back
onto them is its transpose. The dense convolutions between the two are the library's. On a GPU both maps are our
kernel, and so is the whole forward pass of the form "features", which the TensorRT plugin shares.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fbn_plugins.bank import Bank, Piece
from fbn_plugins.mixing import expansion
from fbn_training.layers import kernels

CHANNELS_LAST = torch.channels_last


@torch.library.custom_op("fbn::filter_bank_conv", mutates_args=())
def filter_bank_conv(input: Tensor, weight: Tensor, bias: Tensor | None, bank: str) -> Tensor:
    """(N, groups·C, H, W), canonical filters (K, groups·C, k, k) and bias (K,) to (N, copies·K, H', W').

    `bank` is `Bank.to_json()`. The output has the input's type, and is channels-last.
    """
    geometry = Bank.from_json(bank)
    _check_shapes(input, weight, bias, geometry)
    input = input.contiguous(memory_format=CHANNELS_LAST)
    if geometry.form == "features" and kernels.serve(input) and input.dtype in kernels.TYPES:
        return kernels.convolve(input, weight, bias, geometry, _new_output(input, weight, geometry))
    outputs = [
        functional.conv2d(
            input,
            _expand(weight, piece, input.dtype),
            None if bias is None else bias.to(input.dtype).repeat(len(piece.slices)),
            geometry.stride,
            piece.padding,
            piece.dilation,
        )
        for piece in geometry.pieces
    ]
    output = outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)
    return output.contiguous(memory_format=CHANNELS_LAST)


@torch.library.custom_op("fbn::filter_bank_conv_backward", mutates_args=())
def filter_bank_conv_backward(
    grad: Tensor, input: Tensor, weight: Tensor, bank: str, for_input: bool
) -> tuple[Tensor, Tensor]:
    """The gradients of the input (empty unless `for_input`) and of the canonical filters."""
    input = input.contiguous(memory_format=CHANNELS_LAST)
    geometry, count = Bank.from_json(bank), len(weight)
    of_input, of_weight = [], []
    for piece in geometry.pieces:
        part = grad[:, piece.copies.start * count : piece.copies.stop * count]
        input_grad, dense_grad, _ = torch.ops.aten.convolution_backward(
            part.contiguous(memory_format=CHANNELS_LAST),
            input,
            _expand(weight, piece, input.dtype),
            None,
            [geometry.stride] * 2,
            [piece.padding] * 2,
            [piece.dilation] * 2,
            False,
            [0, 0],
            1,
            [for_input, True, False],
        )
        of_input.append(input_grad)
        of_weight.append(_gather(dense_grad, piece, weight))
    weight_grad = sum(of_weight[1:], of_weight[0])
    if not for_input:
        return input.new_empty(0), weight_grad
    return sum(of_input[1:], of_input[0]).contiguous(memory_format=CHANNELS_LAST), weight_grad


def _expand(weight: Tensor, piece: Piece, dtype: torch.dtype) -> Tensor:
    return _mix(weight, _expansion(piece, len(weight), False, weight.device), piece, piece.size, dtype)


def _gather(dense_grad: Tensor, piece: Piece, weight: Tensor) -> Tensor:
    matrix = _expansion(piece, len(weight), True, weight.device)
    return _mix(dense_grad, matrix, piece, weight.shape[-1], weight.dtype)


@cache
def _expansion(piece: Piece, filters: int, transposed: bool, device: torch.device) -> kernels.Sparse:
    starts, columns, values = (torch.tensor(array, device=device) for array in expansion(piece, filters, transposed))
    return kernels.Sparse(starts, columns, values.float(), values)


def _mix(filters: Tensor, matrix: kernels.Sparse, piece: Piece, size: int, dtype: torch.dtype) -> Tensor:
    """Apply `matrix` to the rows of `filters`, giving channels-last filters of `size` and `dtype`."""
    channels = filters.shape[1]
    rows = filters.detach().permute(0, 2, 3, 1).contiguous().view(-1, channels // piece.slices.shape[1])
    if kernels.serve(rows) and rows.dtype != torch.float64:
        mixed = kernels.mix(matrix, rows, dtype)
    else:
        values = matrix.exact_values if rows.dtype == torch.float64 else matrix.values
        mixed = functional.embedding_bag(
            matrix.columns,
            rows.to(values.dtype),
            matrix.starts,
            mode="sum",
            per_sample_weights=values,
            include_last_offset=True,
        )
    return mixed.to(dtype).view(-1, size, size, channels).permute(0, 3, 1, 2)


def _check_shapes(input: Tensor, weight: Tensor, bias: Tensor | None, bank: Bank) -> None:
    """A kernel would trust them."""
    torch._check(
        input.dim() == 4 and input.shape[1] % bank.groups == 0,
        lambda: f"Expected an input of (N, {bank.groups}·C, H, W), and got {tuple(input.shape)}.",
    )
    torch._check(
        weight.shape[1:] == (input.shape[1], bank.size, bank.size) and (bias is None or bias.shape == weight.shape[:1]),
        lambda: f"An input of {tuple(input.shape)} does not fit filters of {tuple(weight.shape)}, or their bias.",
    )
    torch._check(
        all(tensor is None or tensor.device == input.device for tensor in (weight, bias)),
        lambda: f"The input is on {input.device}, and the filters are on {weight.device}.",
    )
    for length in input.shape[2:]:
        torch._check(bank.output_length(length) > 0, lambda: f"An input of {tuple(input.shape)} is too small.")


def _new_output(input: Tensor, weight: Tensor, bank: Bank) -> Tensor:
    height, width = (bank.output_length(length) for length in input.shape[2:])
    shape = (input.shape[0], bank.copies * weight.shape[0], height, width)
    return torch.empty(shape, dtype=input.dtype, device=input.device, memory_format=CHANNELS_LAST)


@filter_bank_conv.register_fake
def _(input: Tensor, weight: Tensor, bias: Tensor | None, bank: str) -> Tensor:
    return _new_output(input, weight, Bank.from_json(bank))


@filter_bank_conv_backward.register_fake
def _(grad: Tensor, input: Tensor, weight: Tensor, bank: str, for_input: bool) -> tuple[Tensor, Tensor]:
    input_grad = torch.empty_like(input, memory_format=CHANNELS_LAST) if for_input else input.new_empty(0)
    return input_grad, torch.empty_like(weight, memory_format=CHANNELS_LAST)


def _remember(ctx: Any, inputs: tuple, output: Tensor) -> None:
    input, weight, _, ctx.bank = inputs
    ctx.save_for_backward(input, weight)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    input, weight = ctx.saved_tensors
    for_input, _, for_bias = ctx.needs_input_grad[:3]
    input_grad, weight_grad = filter_bank_conv_backward(grad, input, weight, ctx.bank, for_input)
    bias_grad = grad.sum((0, 2, 3), dtype=weight.dtype).view(-1, len(weight)).sum(0) if for_bias else None
    return input_grad if for_input else None, weight_grad, bias_grad, None


def _autocast(input: Tensor, weight: Tensor, bias: Tensor | None, bank: str) -> Tensor:
    """Only the input is cast: filters are expanded, and their gradient gathered, at full precision."""
    device = input.device.type
    dtype = input.dtype if input.dtype == torch.float64 else torch.get_autocast_dtype(device)
    with torch.autocast(device, enabled=False):
        return filter_bank_conv(input.to(dtype), weight, bias, bank)


filter_bank_conv.register_autograd(_differentiate, setup_context=_remember)
_library = torch.library.Library("fbn", "FRAGMENT")
_library.impl("filter_bank_conv", _autocast, "AutocastCPU")
_library.impl("filter_bank_conv", _autocast, "AutocastCUDA")
