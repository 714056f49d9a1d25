"""What is asked of the CUDA driver: loading kernels, launching them on another library's stream, and graphs.

A stream is its handle, as an integer. All of this acts on the calling thread's current context.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

from cuda.bindings import driver as cuda

from fbn_plugins.compiler import cubin
from fbn_plugins.launch import CudaError, Kernel, Launch


def use_device(index: int) -> None:
    """Make a GPU's primary context current. A thread that only PyTorch has used may have none yet."""
    _call(cuda.cuCtxSetCurrent, _primary_context(index))


def load(kernel: Kernel) -> Any:
    """Compile and load a kernel, once for each context. The first time must not fall inside a graph capture."""
    return _function(kernel, int(_call(cuda.cuCtxGetCurrent)))


def submit(launch: Launch, stream: int) -> None:
    """Queue a launch, without allocating or waiting."""
    parameters = launch.parameters()
    shape = (*launch.blocks, launch.threads, 1, 1)
    _call(cuda.cuLaunchKernel, load(launch.kernel), *shape, 0, cuda.CUstream(stream), ctypes.addressof(parameters), 0)


class Graph:
    """All that `enqueue` puts on `stream`, recorded once so that one call can replay it."""

    def __init__(self, enqueue: Callable[[], None], stream: int) -> None:
        self._stream = cuda.CUstream(stream)
        # Thread-local, so that other threads may go on using CUDA meanwhile.
        _call(cuda.cuStreamBeginCapture, self._stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            enqueue()
        finally:
            graph = _call(cuda.cuStreamEndCapture, self._stream)
        try:
            self._executable = _call(cuda.cuGraphInstantiate, graph, 0)
        finally:
            cuda.cuGraphDestroy(graph)

    def replay(self) -> None:
        _call(cuda.cuGraphLaunch, self._executable, self._stream)

    def close(self) -> None:
        cuda.cuGraphExecDestroy(self._executable)


@cache
def _primary_context(index: int) -> Any:
    return _call(cuda.cuDevicePrimaryCtxRetain, _call(cuda.cuDeviceGet, index))


@cache
def _function(kernel: Kernel, context: int) -> Any:
    device, attribute = _call(cuda.cuCtxGetDevice), cuda.CUdevice_attribute
    major = _call(cuda.cuDeviceGetAttribute, attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
    minor = _call(cuda.cuDeviceGetAttribute, attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
    module = _call(cuda.cuModuleLoadData, cubin(kernel, 10 * major + minor))
    return _call(cuda.cuModuleGetFunction, module, kernel.name.encode())


def _call(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status != cuda.CUresult.CUDA_SUCCESS:
        raise CudaError(f"{function.__name__} failed with {status.name}.")
    return results[0] if results else None
