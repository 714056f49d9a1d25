"""Kernels are compiled by NVRTC at first use, for the GPU at hand, and kept in the cache."""

import hashlib
from contextlib import suppress
from typing import Any

from fbn_plugins.files import atomic_write, cache_dir
from fbn_plugins.launch import SOURCES, CudaError, Kernel

_DIGEST_BYTES = hashlib.sha256().digest_size


def nvrtc_version() -> tuple[int, int]:
    """`cuda-bindings` looks for NVRTC in NVIDIA's wheels, which torch brings, and then in the CUDA toolkit."""
    try:
        from cuda.bindings import nvrtc
    except ImportError as error:
        raise CudaError(
            "cuda-bindings is not installed (pip install cuda-bindings, of your CUDA's version)."
        ) from error
    try:
        return tuple(nvrtc.nvrtcVersion()[1:])
    except (RuntimeError, OSError) as error:
        raise CudaError(
            "NVRTC was not found. Install the CUDA toolkit, or nvidia-cuda-nvrtc (nvidia-cuda-nvrtc-cu12 for CUDA 12)."
        ) from error


def cubin(kernel: Kernel, architecture: int) -> bytes:
    """Machine code for an architecture such as 87, from the cache if it is there and whole."""
    source = (SOURCES / kernel.file).read_bytes()
    headers = {path.name.encode(): path.read_bytes() for path in sorted(SOURCES.glob("*.cuh"))}
    headers[b"config.cuh"] = kernel.config.encode()
    options = [b"--gpu-architecture=sm_%d" % architecture, b"--std=c++17"]
    key = hashlib.sha256(repr((source, headers, options, nvrtc_version())).encode()).hexdigest()[:32]
    path = cache_dir() / "kernels" / f"{key}.cubin"
    with suppress(OSError):
        stored = path.read_bytes()
        digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if hashlib.sha256(code).digest() == digest:  # the driver takes no length, and would read past a cut file
            return code
    code = _compile(kernel.file, source, headers, options)
    with suppress(OSError), atomic_write(path) as file:  # a read-only cache only costs time
        file.write(hashlib.sha256(code).digest() + code)
    return code


def _compile(name: str, source: bytes, headers: dict[bytes, bytes], options: list[bytes]) -> bytes:
    from cuda.bindings import nvrtc

    def read(get_size: Any, get: Any) -> bytes:
        get(program, buffer := bytearray(get_size(program)[1]))
        return bytes(buffer)

    _, program = nvrtc.nvrtcCreateProgram(source, name.encode(), len(headers), list(headers.values()), list(headers))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0\n").decode()
            raise CudaError(f"NVRTC cannot compile {name} with {options[0].decode()} ({status.name}): {log}")
        return read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
