"""kernels/resize.cu, planned for frames of one shape."""

from collections.abc import Callable

import numpy as np
from PIL import Image

from fbn_plugins.launch import Kernel, Launch

_SHRINK, _RESAMPLE = Kernel("resize.cu", "shrink"), Kernel("resize.cu", "resample")
_ONE = 1 << 22  # in the kernel's fixed point


def resize(
    source: int,
    target: int,
    shape: tuple[int, int],
    size: int,
    resample: Image.Resampling,
    reducing_gap: float,
    upload: Callable[[np.ndarray], int],
) -> list[Launch]:
    """Launches that do `Image.resize((size, size), resample, reducing_gap=...)` between two device addresses.

    `source` holds `uint8` (*shape, 3). `upload` copies an array to the device for good, and returns its address.
    """
    launches = []
    steps = [1 if resample == Image.Resampling.NEAREST else int(length / size / reducing_gap) or 1 for length in shape]
    height, width = (-(-length // step) for length, step in zip(shape, steps, strict=True))
    if steps != [1, 1]:
        cells = upload(np.empty((height, width, 3), np.uint8))
        launches.append(Launch.for_each(height * width * 3, _SHRINK, (source, cells), (*shape, *steps)))
        source = cells
    lengths, extents = [height, width], (shape[0] / steps[0], shape[1] / steps[1])
    order = _order(height, width, extents, size, resample)
    for axis in order:
        length, lengths[axis] = lengths[axis], size
        outer, inner = (lengths[0], 3) if axis else (1, 3 * lengths[1])
        result = target if axis == order[-1] else upload(np.empty((*lengths, 3), np.uint8))
        first, weights = _weights(length, extents[axis], size, resample)
        addresses = (source, result, upload(first), upload(weights))
        integers = (weights.shape[1], outer, length, size, inner)
        launches.append(Launch.for_each(outer * size * inner, _RESAMPLE, addresses, integers))
        source = result
    return launches


def _order(
    height: int, width: int, extents: tuple[float, float], size: int, resample: Image.Resampling
) -> tuple[int, int]:
    """The axes in the order that Pillow takes them. It rounds in between, and its rule varies by version, so try."""
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width), dtype=np.uint8))
    narrow = noise.resize((size, height), resample, (0, 0, extents[1], height))
    width_first = narrow.resize((size, size), resample, (0, 0, size, extents[0]))
    return (1, 0) if width_first == noise.resize((size, size), resample, (0, 0, extents[1], extents[0])) else (0, 1)


def _weights(length: int, extent: float, size: int, resample: Image.Resampling) -> tuple[np.ndarray, np.ndarray]:
    """For each of `size` outputs, its first input and its weights from there on: `int32` (size,) and (size, taps).

    Pillow reveals its own weights when it resizes an identity matrix, so no filter is defined twice.
    """
    identity = Image.fromarray(np.diag(np.full(length, _ONE, np.int32)))
    matrix = np.asarray(identity.resize((size, length), resample, box=(0, 0, extent, length))).T
    used = matrix != 0
    first, last = used.argmax(axis=1), length - used[:, ::-1].argmax(axis=1)
    taps = (last - first).max()
    first = np.minimum(first, length - taps)
    return first.astype(np.int32), np.take_along_axis(matrix, first[:, None] + np.arange(taps), axis=1).copy()
