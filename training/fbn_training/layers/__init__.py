"""Filter-bank layers. Sizes count canonical filters; in the data, channel = orientation · C + c."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional

from fbn_plugins.bank import DOMAIN, FORMS, OP_TYPE, Bank
from fbn_runtime.errors import FbnError
from fbn_training.layers.op import filter_bank_conv
from fbn_training.transforms import checked, keep_filter_size

MAX_REACH = 64  # pixels; tables and folded filters grow with its square


class FilterBankConv2d(nn.Module):
    """A convolution that learns each filter once and applies it under every transform Tₙ of a set.

        form "filters":   Yₙ(x) = Σₖ Σₚ Fₖ(Tₙ⁻¹p) · X[Tₙ·Tₖ](x + p)
        form "features":  Yₙ(x) = Σₖ Σₚ Fₖ(p) · X[Tₙ·Tₖ](x + Tₙp)

    X[T] is the input's group of channels for T, or zero where T is not in the set. A `lifting` layer reads
    an ordinary image, which is its only group. The default form is "filters" where all the transforms are
    turns or flips, and "features" otherwise. The default padding keeps the size. An oblong filter lies in
    the middle of a square window, in which it has room to turn; the cost and the padding are the window's.

    Maps (N, groups · in_channels, H, W) to channels-last (N, copies · out_channels, H', W'). Only quarter
    turns and flips are exactly equivariant, and a stride of 2 on an even size breaks even those.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        transforms: ArrayLike,
        stride: int = 1,
        padding: int | None = None,
        lifting: bool = False,
        form: str | None = None,
        bias: bool = False,
    ) -> None:
        super().__init__()
        matrices = checked(transforms)
        form = form or ("filters" if keep_filter_size(matrices) else "features")
        sides = (kernel_size, kernel_size) if isinstance(kernel_size, int) else kernel_size
        window = max(sides)
        padding = window // 2 if padding is None else padding
        if form not in FORMS:
            raise FbnError(f"A filter bank's form is {' or '.join(map(repr, FORMS))}, not {form!r}.")
        if any(side % 2 == 0 for side in sides):
            raise FbnError(f"A filter turns about its centre tap, so its size must be odd, not {kernel_size}.")
        if min(in_channels, out_channels, *sides, stride) < 1 or padding < 0:
            raise FbnError("Channels, kernel size and stride must be at least 1, and padding at least 0.")
        self.in_channels, self.out_channels = in_channels, out_channels
        self.bank = Bank(tuple(matrices.ravel().tolist()), window, form, lifting, stride, padding)
        if (self.bank.slices < 0).all(axis=1).any():
            raise FbnError("One of these transforms would read no input. Add the identity to the set.")
        reach = (np.abs(matrices[:, :2]) @ [window // 2, window // 2, 1]).max()
        if form == "features" and reach > MAX_REACH:
            raise FbnError(f"These transforms reach {reach:g} pixels from a filter's centre; the limit is {MAX_REACH}.")
        self._bank_json = self.bank.to_json()
        self.weight = nn.Parameter(torch.empty(out_channels, self.bank.groups * in_channels, *sides))
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Start as `nn.Conv2d` does."""
        bound = 1 / math.sqrt(self.weight[0].numel())
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: Tensor) -> Tensor:
        above, beside = ((self.bank.size - side) // 2 for side in self.weight.shape[2:])
        weight = functional.pad(self.weight, (beside, beside, above, above)) if above or beside else self.weight
        if torch.onnx.is_in_onnx_export():
            return self._onnx_node(input, weight)
        return filter_bank_conv(input, weight, self.bias, self._bank_json)

    def _onnx_node(self, input: Tensor, weight: Tensor) -> Tensor:
        bank = self.bank
        bias = self.weight.new_zeros(self.out_channels) if self.bias is None else self.bias
        height, width = (bank.output_length(length) for length in input.shape[2:])
        return torch.onnx.ops.symbolic(
            f"{DOMAIN}::{OP_TYPE}",
            (input, weight, bias),
            bank.attributes(),
            dtype=input.dtype,
            shape=(input.shape[0], bank.copies * self.out_channels, height, width),
            version=1,
        )

    def extra_repr(self) -> str:
        bank = self.bank
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={tuple(self.weight.shape[2:])}, "
            f"copies={bank.copies}, stride={bank.stride}, padding={bank.padding}, lifting={bank.lifting}, "
            f"form={bank.form!r}"
        )


class BankBatchNorm2d(nn.BatchNorm2d):
    """Batch norm on (N, copies · channels, H, W), with statistics and affine terms shared by the copies.

    In training the output may be a view, on which an in-place ReLU costs autograd extra copies.
    """

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(self, channels: int, copies: int, eps: float = 1e-5, momentum: float | None = 0.1) -> None:
        super().__init__(channels, eps, momentum)
        self.copies = copies

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            # An ordinary batch norm on the wide tensor, which exporters fuse into the convolution.
            terms = (self.running_mean, self.running_var, self.weight, self.bias)
            mean, variance, weight, bias = (term.repeat(self.copies) for term in terms)
            return functional.batch_norm(input, mean, variance, weight, bias, eps=self.eps)
        # The CPU's kernels work on 16 channels at once, and are up to eight times slower on fewer.
        if input.is_cpu and self.num_features < 16 and not torch.compiler.is_compiling():
            return _WideBatchNorm.apply(input, self.weight, self.bias, *self._track(input), self.eps)
        # On channels-last data, laying the copies side by side along the width moves nothing.
        batch, channels, height, width = input.shape
        stacked = input.permute(0, 2, 3, 1).reshape(batch, height, width * self.copies, self.num_features)
        output = super().forward(stacked.permute(0, 3, 1, 2))
        return output.permute(0, 2, 3, 1).reshape(batch, height, width, channels).permute(0, 3, 1, 2)

    @torch.no_grad()
    def _track(self, input: Tensor) -> tuple[Tensor, Tensor]:
        """The batch's mean and variance, (channels,) each, which are also added to the running ones."""
        # Running terms that are thrown away: with them, bfloat16 data gets float32 statistics.
        spare_mean, spare_variance = self.weight.new_zeros(2, input.shape[1])
        moments = torch.batch_norm_update_stats(input, spare_mean, spare_variance, 0.0)
        means, variances = torch.stack(moments).view(2, self.copies, -1)
        between, mean = torch.var_mean(means, dim=0, correction=0)
        variance = between + variances.mean(0)
        count = input.numel() // self.num_features
        self.num_batches_tracked += 1
        momentum = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean, momentum)
        self.running_var.lerp_(variance * (count / max(count - 1, 1)), momentum)
        return mean, variance


class _WideBatchNorm(torch.autograd.Function):
    """Training-mode batch norm by the kernels for copies · C channels, given the batch's (C,) statistics."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float
    ) -> Tensor:
        ctx.copies, ctx.eps = input.shape[1] // len(weight), eps
        mean, variance, weight, bias = torch.stack([mean, variance, weight, bias]).repeat(1, ctx.copies)
        ctx.save_for_backward(input, mean, variance, weight)
        return functional.batch_norm(input, mean, variance, weight, bias, eps=eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, mean, variance, weight = ctx.saved_tensors
        _, *sums = torch.ops.aten.native_batch_norm_backward(
            grad, input, weight, mean, variance, None, None, False, ctx.eps, [False, True, True]
        )
        shared = torch.stack(sums).view(2, ctx.copies, -1).sum(1)
        # gain · (grad − mean(grad) − x̂ · mean(grad · x̂)), whose last two terms are a batch norm again.
        gain = (weight * (variance + ctx.eps).rsqrt()).to(input.dtype)
        slope, offset = shared.repeat(1, ctx.copies) * gain * (-shared.shape[1] / input.numel())
        input_grad = functional.batch_norm(input, mean, variance, slope, offset, eps=ctx.eps)
        # A whole row of gains gives the inner loop something to vectorise.
        gains = gain.repeat(input.shape[3], 1).T.unsqueeze(1)
        return input_grad.addcmul_(grad, gains), *shared, None, None, None


def concatenate_banks(parts: Sequence[Tensor], copies: int) -> Tensor:
    """Several (N, copies · Cᵢ, ...) to (N, copies · ΣCᵢ, ...). `torch.cat` would scatter each copy's channels."""
    by_copy = zip(*(part.chunk(copies, 1) for part in parts), strict=True)
    return torch.cat([piece for pieces in by_copy for piece in pieces], 1)


class OrientationPool(nn.Module):
    """(N, copies · C, ...) to (N, C, ...): the "max" or the "mean" over each filter's copies."""

    def __init__(self, copies: int, mode: str = "max") -> None:
        super().__init__()
        if mode not in ("max", "mean"):
            raise FbnError(f"Orientations are pooled by 'max' or 'mean', not {mode!r}.")
        self.copies, self.mode = copies, mode

    def forward(self, input: Tensor) -> Tensor:
        orientations = input.unflatten(1, (self.copies, -1))
        return orientations.amax(1) if self.mode == "max" else orientations.mean(1)

    def extra_repr(self) -> str:
        return f"{self.copies}, mode={self.mode!r}"
