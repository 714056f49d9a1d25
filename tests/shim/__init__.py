"""Runs a `Launch` on the CPU: the kernel's own source, its grid and its packed arguments, on host addresses."""

import ctypes
import os
import platform
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from fbn_plugins.launch import SOURCES

ENTRY = """
#include "device.cuh"
#include "kernel.cu"
extern "C" bool run(void** parameters, int pointers, int count, unsigned x, unsigned y, unsigned z, int threads) {
  return shim::launch(%s, parameters, pointers, count, {x, y, z}, threads);
}
"""
# A GPU faults on a misaligned load and an x86 does not, so the sanitiser must see it. Its reports fail `submit`.
FLAGS = (
    "-std=c++20 -O1 -shared -fPIC -fno-strict-aliasing -fno-gnu-unique -U_FORTIFY_SOURCE -fsanitize=alignment,bounds"
)


@cache
def _compile(kernel):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "kernel.cu").write_bytes((SOURCES / kernel.file).read_bytes())
        (folder / "tiles.cuh").write_bytes((SOURCES / "tiles.cuh").read_bytes())
        (folder / "config.cuh").write_text(kernel.config)
        (folder / "entry.cpp").write_text(ENTRY % kernel.name)
        flags = FLAGS.split() + ["-mf16c"] * (platform.machine() == "x86_64")
        command = [os.environ.get("CXX", "g++"), *flags, f"-I{Path(__file__).parent}", "entry.cpp", "-o", "kernel.so"]
        subprocess.run(command, cwd=folder, check=True)
        run = ctypes.CDLL(str(folder / "kernel.so")).run
    run.restype = ctypes.c_bool
    return run


def submit(launch, stream=None):
    run, parameters = _compile(launch.kernel), launch.parameters()
    assert min(launch.blocks) >= 1 and max(launch.blocks[1:]) < 2**16 and launch.threads <= 1024, "CUDA's limits"
    with tempfile.TemporaryFile() as reports:
        stderr = os.dup(2)
        os.dup2(reports.fileno(), 2)
        try:
            finished = run(parameters, len(launch.addresses), len(parameters), *launch.blocks, launch.threads)
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
        reports.seek(0)
        assert reports.read().decode() == ""
    assert finished, "the arguments do not fit the kernel, or its threads part ways at a barrier"
