"""Filter-bank layers. Sizes count canonical filters; in the data, channel = orientation · C + c."""

import math

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional

from fbn_plugins.bank import FORMS, Bank
from fbn_runtime.errors import FbnError
from fbn_training.op import filter_bank_conv
from fbn_training.transforms import checked, keep_filter_size


class FilterBankConv2d(nn.Module):
    """A convolution that learns each filter once and applies it under every transform Tₙ of a set.

        form "filters":   Yₙ(x) = Σₖ Σₚ Fₖ(Tₙ⁻¹p) · X[Tₙ·Tₖ](x + p)
        form "features":  Yₙ(x) = Σₖ Σₚ Fₖ(p) · X[Tₙ·Tₖ](x + Tₙp)

    X[T] is the input's group of channels for T, or zero where T is not in the set. A `lifting` layer reads
    an ordinary image, which is its only group. The default form is "filters" where all the transforms are
    turns or flips, and "features" otherwise. The default padding keeps the size.

    Maps (N, groups · in_channels, H, W) to channels-last (N, copies · out_channels, H', W'). Only quarter
    turns and flips are exactly equivariant, and a stride of 2 on an even size breaks even those.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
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
        padding = kernel_size // 2 if padding is None else padding
        if form not in FORMS:
            raise FbnError(f"A filter bank's form is {' or '.join(map(repr, FORMS))}, not {form!r}.")
        if kernel_size % 2 == 0:
            raise FbnError(
                f"A filter turns about its centre tap, so its size must be odd, not {kernel_size}."
            )
        if min(in_channels, out_channels, kernel_size, stride) < 1 or padding < 0:
            raise FbnError("Channels, kernel size and stride must be at least 1, and padding at least 0.")
        self.in_channels, self.out_channels = in_channels, out_channels
        self.bank = Bank(tuple(matrices.ravel().tolist()), kernel_size, form, lifting, stride, padding)
        if (self.bank.slices < 0).all(axis=1).any():
            raise FbnError("One of these transforms would read no input. Add the identity to the set.")
        self._bank_json = self.bank.to_json()
        shape = (out_channels, self.bank.groups * in_channels, kernel_size, kernel_size)
        self.weight = nn.Parameter(torch.empty(shape))
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Start as `nn.Conv2d` does."""
        bound = 1 / math.sqrt(self.weight[0].numel())
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: Tensor) -> Tensor:
        if torch.onnx.is_in_onnx_export():
            return self._onnx_node(input)
        return filter_bank_conv(input, self.weight, self.bias, self._bank_json)

    def _onnx_node(self, input: Tensor) -> Tensor:
        bank = self.bank
        bias = self.weight.new_zeros(self.out_channels) if self.bias is None else self.bias
        height, width = (bank.output_length(length) for length in input.shape[2:])
        return torch.onnx.ops.symbolic(
            "fbn::FilterBankConv",
            (input, self.weight, bias),
            bank.attributes(),
            dtype=input.dtype,
            shape=(input.shape[0], bank.copies * self.out_channels, height, width),
            version=1,
        )

    def extra_repr(self) -> str:
        bank = self.bank
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={bank.size}, copies={bank.copies}, "
            f"stride={bank.stride}, padding={bank.padding}, lifting={bank.lifting}, form={bank.form!r}"
        )


class BankBatchNorm2d(nn.BatchNorm2d):
    """Batch norm on (N, copies · channels, H, W) whose statistics and affine terms are shared by the copies."""

    def __init__(self, channels: int, copies: int) -> None:
        super().__init__(channels)
        self.copies = copies

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            # An ordinary batch norm on the wide tensor, which exporters fuse into the convolution.
            terms = (self.running_mean, self.running_var, self.weight, self.bias)
            return functional.batch_norm(input, *(term.repeat(self.copies) for term in terms), eps=self.eps)
        # On channels-last data, laying the copies side by side along the width moves nothing.
        batch, channels, height, width = input.shape
        stacked = input.permute(0, 2, 3, 1).reshape(batch, height, width * self.copies, self.num_features)
        output = super().forward(stacked.permute(0, 3, 1, 2))
        return output.permute(0, 2, 3, 1).reshape(batch, height, width, channels).permute(0, 3, 1, 2)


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
