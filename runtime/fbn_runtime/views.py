"""Flipped and turned copies of a photo. Embedding them at enrolment lets a query arrive in any pose."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

Embed: TypeAlias = Callable[[np.ndarray], np.ndarray]

VIEWS = 5


def embed_views(embed: Embed, pixels: np.ndarray) -> np.ndarray:
    """`uint8` (N, size, size, 3) to (N, VIEWS, D): upright, mirrored, and the three quarter turns."""
    views = [pixels, pixels[:, :, ::-1], *(np.rot90(pixels, turns, (1, 2)) for turns in (1, 2, 3))]
    return embed(np.stack(views, 1).reshape(-1, *pixels.shape[1:])).reshape(len(pixels), VIEWS, -1)
