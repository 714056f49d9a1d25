"""The check that an exported graph computes what its source does."""

from dataclasses import dataclass

import numpy as np

from fbn_runtime.bundle import TOLERANCE, largest_distance
from fbn_runtime.data.views import Embed
from fbn_runtime.errors import FbnError

PARITY_IMAGES = 16


@dataclass(frozen=True)
class Parity:
    """The largest distance between two unit-length embeddings of the same image, over `images`."""

    error: float
    limit: float
    reference: str  # such as "torch"
    images: str  # such as "16 real images"


def largest_error(embed: Embed, pixels: np.ndarray, expected: np.ndarray, precision: str) -> float:
    """The largest distance of `embed(pixels)` from `expected`, (N, D), if `precision` allows it."""
    if not np.allclose(np.linalg.norm(expected, axis=1), 1, atol=TOLERANCE["fp16"]):
        raise FbnError("The network gives zeros or NaN where it should give embeddings. Nothing was written.")
    # The first image goes alone, which shows up a graph that holds for only one batch size.
    found = np.concatenate([embed(batch) for batch in np.split(pixels, [1]) if len(batch)])
    error = largest_distance(found, expected)
    if not error <= TOLERANCE[precision]:
        raise FbnError(
            f"The exported graph differs from its source by {error:.2g}, and {precision.upper()} allows "
            f"{TOLERANCE[precision]:g}. Nothing was written."
        )
    return error
