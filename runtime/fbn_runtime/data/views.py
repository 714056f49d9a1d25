"""Flipped and turned copies of a photo. Embedding them at enrolment lets a query arrive in any pose."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

Embed: TypeAlias = Callable[[np.ndarray], np.ndarray]

VIEWS = 6


def embed_views(embed: Embed, pixels: np.ndarray, count: int) -> np.ndarray:
    """`uint8` (N, size, size, 3) to (N, count, D): the first of upright, mirrored, transposed, and three turns."""
    # As three-byte items, which NumPy moves several times faster than an axis of length three.
    squares = np.ascontiguousarray(pixels).view("V3")
    vectors = []
    for start in range(0, len(squares), 16):
        upright = squares[start : start + 16]
        turned = (np.rot90(upright, turns, (1, 2)) for turns in (1, 2, 3))
        views = np.stack([upright, upright[:, :, ::-1], upright.swapaxes(1, 2), *turned][:count], 1)
        vectors.append(embed(np.ascontiguousarray(views).view(np.uint8).reshape(-1, *pixels.shape[1:])))
    return np.concatenate(vectors).reshape(len(pixels), count, -1)
