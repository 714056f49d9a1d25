"""The first visible GPU, and its primary context, which TensorRT and PyTorch use too."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from fbn_runtime.errors import FbnError


@dataclass(frozen=True)
class Gpu:
    name: str
    context: Any

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make the context current, in whichever thread this is."""
        self.context.push()
        try:
            yield
        finally:
            self.context.pop()


def driver_version() -> str:
    """The CUDA version of a driver that has a GPU. This imports nothing, so failing is cheap."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise FbnError("There is no NVIDIA driver (it needs an NVIDIA GPU).") from error
    if status := driver.cuInit(0):
        raise FbnError(f"The NVIDIA driver finds no usable GPU (CUDA error {status}; try nvidia-smi).")
    driver.cuDriverGetVersion(ctypes.byref(version := ctypes.c_int()))
    return f"{version.value // 1000}.{version.value % 1000 // 10}"


def pycuda() -> Any:
    """The module `pycuda.driver`."""
    try:
        import pycuda.driver
    except ImportError as error:
        raise FbnError(
            f"pycuda cannot be imported: {error} (pip install pycuda; it needs the CUDA toolkit)."
        ) from error
    return pycuda.driver


@cache
def open_gpu() -> Gpu:
    driver_version()
    cuda = pycuda()
    try:
        cuda.init()
        device = cuda.Device(0)
        major, minor = device.compute_capability()
        return Gpu(f"{device.name()} (sm_{major}{minor})", device.retain_primary_context())
    except cuda.Error as error:
        raise FbnError(f"The GPU cannot be opened: {error}") from error
