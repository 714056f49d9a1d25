"""kernels/convolve.cu or kernels/fourier.cu, specialised for one layer. Those files explain the tables."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from fbn_plugins.bank import TOLERANCE, Bank
from fbn_plugins.launch import C_TYPES, CudaError, Kernel, Launch

THREADS, ROWS = 128, 64  # of a block, and of its tile
_WIDEST_LOAD = 16  # bytes
_QUARTER_TURN = np.array([[0, -1, 0], [1, 0, 0], [0, 0, 1]])

Point = tuple[tuple[int, int, float], ...]  # y and x from the output pixel times the stride, and a weight


@dataclass(frozen=True)
class Convolution:
    """A bank with `channels` in each input group, and `filters` canonical filters.

    Filters are (filters, k, k, groups · channels). Data is "planar" (N, C, H, W), "channels_last" (N, H, W, C),
    or "hwc8", which pads C to a multiple of 8. All of it has `dtype`, and starts on a multiple of 16 bytes.
    `fourier` chooses that kernel, for a layer that `suits_fourier` and is not planar.
    """

    bank: Bank
    channels: int
    filters: int
    dtype: str
    layout: str
    relu: bool = False
    fourier: bool = False

    @property
    def kernel(self) -> Kernel:
        return _specialise(self)[0]

    def launch(self, addresses: Sequence[int], batch: int, height: int, width: int) -> Launch:
        """`addresses` are those of the input, the filters, the bias or 0, the residual or 0, and the output."""
        if any(address % _WIDEST_LOAD for address in (*addresses[:2], *addresses[3:])):
            # The kernel's fault would end all use of the GPU in this process.
            raise CudaError(f"A filter bank's data and filters must start on multiples of {_WIDEST_LOAD} bytes.")
        kernel, column_tiles, families = _specialise(self)
        output = [self.bank.output_length(length) for length in (height, width)]
        blocks = (math.ceil(batch * math.prod(output) / ROWS), column_tiles, families)
        return Launch(kernel, blocks, THREADS, addresses, (batch, height, width, *output))


def suits_fourier(bank: Bank, channels: int, dtype: str) -> bool:
    """Whether a layer turns its filters through whole quarters, in order, and its channels are pairs of halves."""
    if bank.form != "filters" or bank.lifting or bank.copies % 4 or channels % 2 or dtype != "float16":
        return False
    later = np.roll(bank.matrices, -bank.copies // 4, axis=0)
    turned = np.stack([_QUARTER_TURN @ bank.matrices, bank.matrices @ _QUARTER_TURN])
    return bool(np.abs(turned - later).max() < TOLERANCE and (bank.slices >= 0).all())


@cache
def _specialise(layer: Convolution) -> tuple[Kernel, int, int]:
    """The kernel, and the last two sizes of its grid."""
    bank, planar, lanes = layer.bank, layer.layout == "planar", 8 if layer.layout == "hwc8" else 1
    run = 1 if planar else math.gcd(layer.channels, _WIDEST_LOAD // np.dtype(layer.dtype).itemsize)
    if layer.fourier:  # it holds four of each tile, and wider ones would spill registers
        name, tables, widest, depth = "fourier", _fourier_tables(bank), 32, 4 * run
        blends = tables["TERMS"].max() > 1 or (tables["TERM_WEIGHT"] != 1).any()
    else:
        name, tables, widest, depth = "convolve", _tables(bank), 128, 8 * run
        blends = tables["SAMPLES"].max() > 1 or not np.isin(tables["SAMPLE_WEIGHT"], (0, 1)).all()
    families, members = tables["FAMILY_COPY"].shape
    columns = next(width for width in (32, 64, 128) if width >= min(members * layer.filters, widest))
    constants = {
        "THREADS": THREADS,
        "ROWS": ROWS,
        "COLUMNS": columns,
        "DEPTH": max(depth, 16),
        "RUN": run,  # channels that one instruction loads
        "PLANAR": planar,
        "RELU": layer.relu,
        "BLENDS": blends,
        "SIZE": bank.size,
        "PADDING": bank.padding,
        "STRIDE": bank.stride,
        "COPIES": bank.copies,
        "MEMBERS": members,
        "CHANNELS": layer.channels,
        "FILTERS": layer.filters,
        "FILTER_ROWS": bank.size**2 * bank.groups,
        "INPUT_LANES": math.ceil(bank.groups * layer.channels / lanes) * lanes,
        "OUTPUT_LANES": math.ceil(bank.copies * layer.filters / lanes) * lanes,
    }
    lines = [f"using Element = {C_TYPES[layer.dtype]};"]
    lines += [f"constexpr int {key} = {int(value)};" for key, value in constants.items()]
    lines += [_declare(key, table) for key, table in tables.items()]
    return Kernel(f"{name}.cu", name, "\n".join(lines)), math.ceil(members * layer.filters / columns), families


def _tables(bank: Bank) -> dict[str, np.ndarray]:
    """The copies and steps of each family, the canonical row of each copy at each step, and each point's samples."""
    taps = [_taps(bank, copy) for copy in range(bank.copies)]
    families = defaultdict(list)
    for copy, read in enumerate(taps):
        families[tuple(point for point, _ in read)].append(copy)
    points = sorted({point for family in families for point in family}) or [((0, 0, 0.0),)]
    step_points, step_groups, step_rows = [], [], {}
    for family, copies in families.items():
        groups = np.flatnonzero((bank.slices[copies] >= 0).any(axis=0))  # groups that no member reads cost nothing
        step_points.append([points.index(point) for point in family for _ in groups])
        step_groups.append([group for _ in family for group in groups])
        for copy in copies:
            slices = bank.slices[copy, groups]
            step_rows[copy] = [tap * bank.groups + k if k >= 0 else -1 for _, tap in taps[copy] for k in slices]
    samples = {name: [[sample[axis] for sample in point] for point in points] for axis, name in enumerate("yxw")}
    return {
        "FAMILY_COPY": _padded(list(families.values()), -1),
        "STEPS": np.array([len(steps) for steps in step_points]),
        "STEP_POINT": _padded(step_points, 0),
        "STEP_GROUP": _padded(step_groups, 0),
        "STEP_ROW": _padded([step_rows[copy] for copy in range(bank.copies)], -1),
        "SAMPLES": np.array([len(point) for point in points]),
        "SAMPLE_Y": _padded(samples["y"], 0),
        "SAMPLE_X": _padded(samples["x"], 0),
        "SAMPLE_WEIGHT": _padded(samples["w"], 0.0),
    }


def _taps(bank: Bank, copy: int) -> list[tuple[Point, int]]:
    """Each tap that reads anything, after the point that it reads, in the order of the points."""
    corner = bank.size // 2 - bank.padding - bank.stencil.shape[-1] // 2
    taps = []
    for tap, window in enumerate(bank.stencil[copy].round(7)):  # rounded, so that a point equals its mirror image
        if point := tuple((int(y + corner), int(x + corner), float(window[y, x])) for y, x in np.argwhere(window)):
            taps.append((point, tap))
    return sorted(taps)


def _fourier_tables(bank: Bank) -> dict[str, np.ndarray]:
    """For each member and step, the terms that blend canonical rows into K: a weight, and a row for each turn."""
    members, taps = bank.copies // 4, bank.size**2
    # (member, step, turn, canonical tap), heaviest first: the turns then have their equal weights in one order.
    turned = np.stack([np.rot90(bank.stencil[:members], turn, axes=(2, 3)) for turn in range(4)], axis=-1)
    shares = turned.reshape(members, taps, taps, 4).transpose(0, 2, 3, 1).repeat(members, axis=1)
    terms = np.count_nonzero(shares, axis=-1).max(axis=-1)
    order = np.argsort(-shares, axis=-1)[..., : max(terms.max(), 1)]
    slices = np.tile(bank.slices[:members].reshape(members, 4, members).swapaxes(1, 2), (1, taps, 1))
    return {
        "FAMILY_COPY": np.arange(members)[None],
        "TERMS": terms,
        "TERM_WEIGHT": np.take_along_axis(shares, order, axis=-1)[:, :, 0],
        "TERM_ROW": (order * bank.groups + slices[..., None]).swapaxes(2, 3),
    }


def _padded(rows: list[list[Any]], fill: float) -> np.ndarray:
    width = max(1, *map(len, rows))
    return np.array([[*row, *[fill] * (width - len(row))] for row in rows])


def _declare(name: str, table: np.ndarray) -> str:
    kind = "float" if table.dtype.kind == "f" else "int"
    shape = "".join(f"[{length}]" for length in table.shape)
    return f"__device__ const {kind} {name}{shape} = {{{', '.join(map(str, table.ravel()))}}};"
