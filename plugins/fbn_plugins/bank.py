"""The geometry of a filter bank: which canonical weight meets which input value, in every copy.

The PyTorch op, the ONNX function, the folded lowering and the CUDA kernels all take their tables from here.
A point is (x, y, 1), with x to the right, y down and the origin at the filter's centre.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

DOMAIN, OP_TYPE, PLUGIN_VERSION = "fbn", "FilterBankConv", "1"  # in ONNX, and in TensorRT's registry
FORMS = ("filters", "features")

# ONNX holds matrices as float32, so two that are this close are the same one.
TOLERANCE = 1e-5


@dataclass(frozen=True, eq=False)
class Piece:
    """Consecutive copies of a bank as one ordinary convolution."""

    copies: slice
    stencil: np.ndarray  # (copies, taps, size, size): the share of each canonical tap in each dense one
    slices: np.ndarray  # (copies, groups), as `Bank.slices`
    dilation: int
    padding: int

    @property
    def size(self) -> int:
        return self.stencil.shape[-1]

    def expand(self, filters: np.ndarray) -> np.ndarray:
        """Canonical (K, groups·C, k, k) to dense (copies·K, groups·C, size, size)."""
        count, channels = filters.shape[:2]
        taps = filters.reshape(count, self.slices.shape[1], -1, self.stencil.shape[1])
        taps = np.concatenate([taps, np.zeros_like(taps[:, :1])], axis=1)  # what slice −1 finds
        dense = np.einsum("kngct,ntyx->nkgcyx", taps[:, self.slices], self.stencil, optimize=True)
        return dense.reshape(-1, channels, self.size, self.size).astype(filters.dtype)


@dataclass(frozen=True)
class Bank:
    """A filter-bank convolution, less its weights.

    `transforms` holds the 3×3 matrices end to end, row by row. In the form "filters", copy T convolves with
    F(T⁻¹p); in the form "features", it multiplies F(p) by X(x + Tp). Both interpolate bilinearly.
    A `lifting` bank reads an ordinary image; any other reads one group of channels for each transform.
    """

    transforms: tuple[float, ...]
    size: int
    form: str
    lifting: bool
    stride: int
    padding: int

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    @cache
    def from_json(text: str) -> "Bank":
        fields = json.loads(text)
        return Bank(**fields | {"transforms": tuple(fields["transforms"])})

    def attributes(self) -> dict[str, Any]:
        """The bank in numbers alone, as ONNX attributes and TensorRT plugin fields hold it."""
        numbers = {"form": FORMS.index(self.form), "lifting": int(self.lifting)}
        return asdict(self) | numbers | {"transforms": list(self.transforms)}

    @staticmethod
    def from_attributes(values: Mapping[str, Any]) -> "Bank":
        size, form, lifting, stride, padding = (
            int(np.asarray(values[name]).item()) for name in ("size", "form", "lifting", "stride", "padding")
        )
        return Bank(tuple(map(float, values["transforms"])), size, FORMS[form], bool(lifting), stride, padding)

    @property
    def matrices(self) -> np.ndarray:
        return np.reshape(self.transforms, (-1, 3, 3))

    @property
    def copies(self) -> int:
        """Groups of channels in the output."""
        return len(self.transforms) // 9

    @property
    def groups(self) -> int:
        """Groups of channels in the input."""
        return 1 if self.lifting else self.copies

    def output_length(self, length: int) -> int:
        """The height or width of the output, which is that of an ordinary convolution."""
        return (length + 2 * self.padding - self.size) // self.stride + 1

    @cached_property
    def slices(self) -> np.ndarray:
        """(copies, groups): the canonical slice k that copy n lays on input group g, or −1 for none.

        That is the k with Tₙ·Tₖ = T_g.
        """
        if self.lifting:
            return np.zeros((self.copies, 1), np.int64)
        matrices = self.matrices
        products = matrices[:, None, None] @ matrices[None, None, :]
        same = np.abs(products - matrices[None, :, None]).max(axis=(3, 4)) < TOLERANCE
        return np.where(same.any(axis=2), same.argmax(axis=2), -1)

    @cached_property
    def stencil(self) -> np.ndarray:
        """(copies, taps, window, window): the weight with which each canonical tap reads each input pixel.

        The window is centred on the output pixel, and is never smaller than the filter.
        """
        radius = self.size // 2
        if self.form == "filters":
            shares = _bilinear(_moved_taps(np.linalg.inv(self.matrices), radius), radius)
            return shares.reshape(self.copies, -1, self.size**2).swapaxes(1, 2).reshape(shares.shape)
        points = _moved_taps(self.matrices, radius)
        return _bilinear(points, max(radius, int(np.ceil(np.abs(points).max()))))

    @cached_property
    def pieces(self) -> list[Piece]:
        """The cheaper way to run the bank on ordinary convolutions.

        Several narrow convolutions run worse than one wide one, so they must halve the multiplications.
        """
        (whole,), apart = self.whole(), self.apart()
        return apart if 2 * sum(piece.size**2 for piece in apart) < self.copies * whole.size**2 else [whole]

    def whole(self) -> list[Piece]:
        """The bank as one convolution."""
        return [self.piece(slice(0, self.copies))]

    def apart(self) -> list[Piece]:
        """The bank as a convolution for each copy, dilated where its taps allow."""
        return [self.piece(slice(copy, copy + 1)) for copy in range(self.copies)]

    def piece(self, copies: slice) -> Piece:
        """Consecutive copies as the smallest convolution that holds all their taps."""
        stencil = self.stencil[copies]
        centre, radius = stencil.shape[-1] // 2, self.size // 2
        offsets = np.argwhere(stencil.any(axis=(0, 1))) - centre
        farthest = int(np.abs(offsets).max(initial=0))
        # A window smaller than the filter could call for negative padding.
        reach = max(farthest, radius)
        dilation = int(np.gcd.reduce(offsets, axis=None, initial=reach)) or 1
        window = slice(centre - reach, centre + reach + 1, dilation)
        padding = self.padding + reach - radius
        return Piece(copies, stencil[..., window, window], self.slices[copies], dilation, padding)


def _moved_taps(matrices: np.ndarray, radius: int) -> np.ndarray:
    """(copies, 2, taps): x and y of where each matrix takes each tap, in reading order."""
    y, x = np.mgrid[-radius : radius + 1, -radius : radius + 1].reshape(2, -1)
    points = (matrices @ np.stack([x, y, np.ones_like(x)]))[:, :2]
    return np.where(np.abs(points - points.round()) < TOLERANCE, points.round(), points)


def _bilinear(points: np.ndarray, radius: int) -> np.ndarray:
    """(copies, points, window, window): the weights that interpolate a centred window at `points`."""
    near = np.maximum(0, 1 - np.abs(points[..., None] - np.arange(-radius, radius + 1)))
    return near[:, 1, :, :, None] * near[:, 0, :, None, :]
