"""kernels/convolve.cu, specialised for one layer. That file explains points, families and steps."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from fbn_plugins.bank import Bank
from fbn_plugins.launch import C_TYPES, Kernel, Launch

THREADS, ROWS = 128, 64  # of a block, and of its tile
_WIDEST_LOAD = 16  # bytes

Point = tuple[tuple[int, int, float], ...]  # y and x from the output pixel times the stride, and a weight


@dataclass(frozen=True)
class Convolution:
    """A bank with `channels` in each input group, and `filters` canonical filters.

    Filters are (filters, k, k, groups · channels). Data is "planar" (N, C, H, W), "channels_last" (N, H, W, C),
    or "hwc8", which pads C to a multiple of 8. All of it has `dtype`, and starts on a multiple of 16 bytes.
    """

    bank: Bank
    channels: int
    filters: int
    dtype: str
    layout: str
    relu: bool = False

    @property
    def kernel(self) -> Kernel:
        return _specialise(self)[0]

    def launch(self, addresses: Sequence[int], batch: int, height: int, width: int) -> Launch:
        """`addresses` are those of the input, the filters, the bias or 0, the residual or 0, and the output."""
        kernel, column_tiles, families = _specialise(self)
        output = [self.bank.output_length(length) for length in (height, width)]
        blocks = (math.ceil(batch * math.prod(output) / ROWS), column_tiles, families)
        return Launch(kernel, blocks, THREADS, addresses, (batch, height, width, *output))


@cache
def _specialise(layer: Convolution) -> tuple[Kernel, int, int]:
    """The kernel, and the last two sizes of its grid."""
    bank, tables = layer.bank, _tables(layer.bank)
    families, members = tables["FAMILY_COPY"].shape
    columns = next((width for width in (32, 64) if width >= members * layer.filters), 128)
    planar, lanes = layer.layout == "planar", 8 if layer.layout == "hwc8" else 1
    constants = {
        "THREADS": THREADS,
        "ROWS": ROWS,
        "COLUMNS": columns,
        # Channels that one instruction loads.
        "RUN": 1 if planar else math.gcd(layer.channels, _WIDEST_LOAD // np.dtype(layer.dtype).itemsize),
        "PLANAR": planar,
        "RELU": layer.relu,
        "BLENDS": not np.isin(tables["SAMPLE_WEIGHT"], (0, 1)).all() or tables["SAMPLES"].max() > 1,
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
    lines += [f"constexpr int {name} = {int(value)};" for name, value in constants.items()]
    lines += [_declare(name, table) for name, table in tables.items()]
    return Kernel("convolve.cu", "convolve", "\n".join(lines)), math.ceil(members * layer.filters / columns), families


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


def _padded(rows: list[list[Any]], fill: float) -> np.ndarray:
    width = max(1, *map(len, rows))
    return np.array([[*row, *[fill] * (width - len(row))] for row in rows])


def _declare(name: str, table: np.ndarray) -> str:
    kind = "float" if table.dtype.kind == "f" else "int"
    shape = "".join(f"[{length}]" for length in table.shape)
    return f"__device__ const {kind} {name}{shape} = {{{', '.join(map(str, table.ravel()))}}};"
