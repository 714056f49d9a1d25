"""The real NVRTC, which needs no GPU."""

import pytest

from fbn_plugins import compiler
from fbn_plugins.convolution import Convolution
from fbn_plugins.launch import CudaError, Kernel
from fbn_plugins.mixing import mix
from tests.banks import layer_and_input, needs

RESIZE = Kernel("resize.cu", "interpolate")


@pytest.fixture(autouse=True)
def nvrtc(monkeypatch, tmp_path):
    needs(compiler.nvrtc_version)
    monkeypatch.setenv("FBN_CACHE", str(tmp_path))


@pytest.mark.parametrize("architecture", [75, 87, 90, 110], ids=["turing", "orin", "hopper", "thor"])
def test_every_kernel_compiles(architecture):
    bank = layer_and_input("rot8", "features")[0].bank
    convolutions = [Convolution(bank, 8, 8, "float16", "hwc8", relu=True), Convolution(bank, 2, 3, "float32", "planar")]
    convolutions.append(Convolution(layer_and_input("rot8")[0].bank, 8, 8, "float16", "hwc8", fourier=True))
    for kernel in (RESIZE, mix("float32", "float16", [], 1, 1).kernel, *(layer.kernel for layer in convolutions)):
        code = compiler.cubin(kernel, architecture)
        assert code.startswith(b"\x7fELF") and f".text.{kernel.name}\0".encode() in code


def test_the_cache_is_reused_and_mends_itself(tmp_path):
    code = compiler.cubin(RESIZE, 87)
    (path,) = tmp_path.rglob("*.cubin")
    whole, inode = path.read_bytes(), path.stat().st_ino
    assert compiler.cubin(RESIZE, 87) == code and path.stat().st_ino == inode
    path.write_bytes(whole[:-100])
    assert compiler.cubin(RESIZE, 87) == code and path.read_bytes() == whole


def test_an_unknown_gpu_is_named():
    with pytest.raises(CudaError, match="sm_11 "):
        compiler.cubin(RESIZE, 11)
