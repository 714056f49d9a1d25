"""Expanding canonical filters, and gathering their gradient: one sparse matrix, and kernels/mix.cu to apply it."""

from collections.abc import Sequence

import numpy as np

from fbn_plugins.bank import Piece
from fbn_plugins.launch import C_TYPES, Kernel, Launch


def expansion(piece: Piece, filters: int, transposed: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The map from canonical rows (filter, tap, slice) to dense rows (copy, filter, position, group).

    A row is C channels of channels-last filters. The matrix is in compressed rows: starts, columns, values.
    """
    copies, groups = piece.slices.shape
    stencil = piece.stencil.reshape(copies, -1, piece.size**2)
    copy, tap, position, group = np.nonzero(stencil[..., None] * (piece.slices >= 0)[:, None, None])
    each = np.arange(filters)[:, None]
    dense_shape, canonical_shape = (copies, filters, piece.size**2, groups), (filters, stencil.shape[1], groups)
    dense = np.ravel_multi_index((copy, each, position, group), dense_shape).ravel()
    canonical = np.ravel_multi_index((each, tap, piece.slices[copy, group]), canonical_shape).ravel()
    rows, columns, shape = (canonical, dense, canonical_shape) if transposed else (dense, canonical, dense_shape)
    order = rows.argsort(kind="stable")
    starts = np.searchsorted(rows[order], np.arange(np.prod(shape) + 1))
    values = np.tile(stencil[copy, tap, position], filters)[order]
    return starts.astype(np.int32), columns[order].astype(np.int32), values


def mix(source_type: str, target_type: str, addresses: Sequence[int], rows: int, width: int) -> Launch:
    """`addresses` are those of the source, the target of (rows, width), the starts, columns and float32 values."""
    config = f"using Source = {C_TYPES[source_type]};\nusing Target = {C_TYPES[target_type]};\n"
    return Launch.for_each(rows * width, Kernel("mix.cu", "mix", config), addresses, (rows, width))
