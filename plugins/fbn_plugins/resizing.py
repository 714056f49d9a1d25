"""kernels/resize.cu, planned for frames of one shape."""

from collections.abc import Callable, Iterable

from fbn_plugins.launch import Kernel, Launch

_HALVE, _INTERPOLATE = Kernel("resize.cu", "halve"), Kernel("resize.cu", "interpolate")


def resize(
    ends: tuple[int, int],
    shape: tuple[int, int],
    halvings: Iterable[tuple[bool, bool]],
    size: int,
    allocate: Callable[[int], int],
    *,
    cubic: bool,
    bgr: bool,
) -> list[Launch]:
    """Launches from `uint8` (*shape, 3) to RGB (size, size, 3), which lie at the device addresses `ends`.

    Each of `halvings` says whether rows and columns are halved. The result is interpolated to twice the size and
    halved again. `allocate` gives the address of so many bytes.
    """
    (source, target), (height, width), launches = ends, shape, []
    for rows, columns in halvings:
        halved = allocate(count := 3 * (height >> rows) * (width >> columns))
        launches.append(Launch.for_each(count, _HALVE, (source, halved), (height, width, rows, columns)))
        source, height, width = halved, height >> rows, width >> columns
    doubled = allocate(count := 3 * (2 * size) ** 2)
    return [
        *launches,
        Launch.for_each(count, _INTERPOLATE, (source, doubled), (height, width, 2 * size, cubic, bgr)),
        Launch.for_each(count // 4, _HALVE, (doubled, target), (2 * size, 2 * size, 1, 1)),
    ]
