"""Round weights to 7 bits so that a layer's output changes least.

Neighbouring pixels and channels move together, so the errors of plain rounding add up. Here each weight
also makes up for the errors of those rounded before it, as far as its input predicts theirs (the method
of GPTQ, in its LDL form).
"""

from typing import NamedTuple

import numpy as np

LEVELS = 64  # with more, x86 without VNNI saturates, or needs kernels that are no faster than FP32
BLOCK = 576  # weights that share their errors; the work grows with its square
DAMPING = 1e-3


class Rounded(NamedTuple):
    """Weights ≈ `integers` × `steps`, with a step for each filter."""

    integers: np.ndarray
    steps: np.ndarray


def round_filters(filters: np.ndarray, patches: np.ndarray, least_step: np.ndarray | float) -> Rounded:
    """`filters` is (out, K). `patches`, (rows, groups × K), is a sample of what the layer reads."""
    width = filters.shape[1]
    steps = np.maximum(np.abs(filters).max(axis=1) / LEVELS, least_step).astype(np.float32)
    inputs = patches.reshape(len(patches), -1, width).transpose(1, 0, 2)  # (groups, rows, K)
    exact = (filters / steps[:, None]).reshape(len(inputs), -1, width)  # (groups, out / groups, K)
    blocks = [slice(start, start + BLOCK) for start in range(0, width, BLOCK)]
    integers = np.concatenate([_round_block(exact[..., part], inputs[..., part]) for part in blocks], axis=2)
    return Rounded(integers.reshape(filters.shape).astype(np.int8), steps)


def _round_block(exact: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    moments = (inputs.transpose(0, 2, 1) @ inputs).astype(np.float64)
    power = moments.diagonal(axis1=1, axis2=2).mean(axis=1)[:, None, None]
    lower = np.linalg.cholesky(moments + (DAMPING * power + 1e-12) * np.eye(exact.shape[2]))
    feedback = (lower / lower.diagonal(axis1=1, axis2=2)[:, None]).astype(np.float32)
    integers, errors = np.zeros_like(exact), np.zeros_like(exact)
    for k in reversed(range(exact.shape[2])):
        owed = (errors[..., k + 1 :] @ feedback[:, k + 1 :, k, None])[..., 0]
        integers[..., k] = np.rint(exact[..., k] + owed).clip(-LEVELS, LEVELS)
        errors[..., k] = exact[..., k] - integers[..., k]
    return integers
