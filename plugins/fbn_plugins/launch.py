"""A kernel and one call of it, as plain data. Describing them needs no CUDA."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

SOURCES = Path(__file__).with_name("kernels")
C_TYPES = {"float32": "float", "float16": "Half"}
_THREADS = 256


class CudaError(RuntimeError):
    """The driver or NVRTC is missing, or has refused a call."""


@dataclass(frozen=True)
class Kernel:
    """The function `name` in kernels/`file`, which includes `config` as "config.cuh"."""

    file: str
    name: str
    config: str = ""


@dataclass(frozen=True)
class Launch:
    """Every kernel takes device addresses first (0 for null), then 32-bit integers."""

    kernel: Kernel
    blocks: tuple[int, int, int]
    threads: int
    addresses: Sequence[int]
    integers: Sequence[int]

    @classmethod
    def for_each(cls, count: int, kernel: Kernel, addresses: Sequence[int], integers: Sequence[int]) -> "Launch":
        """At least `count` threads, in one dimension."""
        return cls(kernel, (-(-count // _THREADS), 1, 1), _THREADS, addresses, integers)

    def parameters(self) -> ctypes.Array:
        """The `void**` that the driver takes. It keeps what it points to alive."""
        values = [*map(ctypes.c_void_p, self.addresses), *map(ctypes.c_int, self.integers)]
        pointers = [ctypes.cast(ctypes.pointer(value), ctypes.c_void_p) for value in values]
        return (ctypes.c_void_p * len(pointers))(*pointers)
