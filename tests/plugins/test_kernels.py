"""The kernels' own source, run on the CPU by the shim, against the float64 reference and against Pillow."""

import numpy as np
import pytest
import torch

from fbn_plugins.convolution import Convolution
from fbn_runtime.gpu.frames import Resize
from fbn_runtime.preprocessing import INTERPOLATIONS, Preprocessing
from fbn_training import kernels
from tests import shim
from tests.banks import by_reference, layer_and_input, relative_error

GUARD = 4096  # elements on each side of a buffer


def fenced(values, dtype):
    """A copy between NaNs, so that a stray read spoils the answer and a stray write shows."""
    whole = torch.full((values.numel() + 2 * GUARD,), torch.nan, dtype=dtype)
    return whole[GUARD:-GUARD].view(values.shape).copy_(values.detach())


def laid_out(maps, layout, fill=torch.nan):
    spare = -maps.shape[1] % 8 if layout == "hwc8" else 0
    return maps if layout == "planar" else torch.nn.functional.pad(maps.permute(0, 2, 3, 1), (0, spare), value=fill)


CASES = {
    "tensor-cores-two-families": ("rot8", "features", "float16", "hwc8", {"channels": (8, 16), "shape": (1, 5, 6)}),
    "tensor-cores-ragged-tiles": ("rot4", "filters", "float16", "hwc8", {"channels": (8, 36), "shape": (2, 7, 5)}),
    "padded-lanes-strided-stem": (
        *("rot2", "filters", "float16", "hwc8"),
        {"channels": (3, 3), "size": 7, "stride": 2, "lifting": True},
    ),
    "scales-skip-groups": ("scales", "features", "float16", "channels_last", {"channels": (4, 2), "shape": (1, 10, 9)}),
    "resampled-45-planar": ("rot8", "filters", "float32", "planar", {"channels": (2, 3), "stride": 2, "padding": 0}),
    "composition-tiny-map": (
        "composition",
        "features",
        "float32",
        "channels_last",
        {"channels": (4, 6), "shape": (3, 2, 2)},
    ),
    "translation-loses-taps": ("translation", "filters", "float32", "planar", {"channels": (1, 1)}),
}


@pytest.mark.parametrize(("name", "form", "dtype", "layout", "options"), CASES.values(), ids=CASES)
def test_convolution_with_bias_residual_and_relu(name, form, dtype, layout, options):
    layer, input = layer_and_input(name, form, **options)
    plain = by_reference(layer, input)
    residual = torch.randn_like(plain) / 2
    expected = laid_out((plain + residual).relu(), layout, fill=0)
    operands = [laid_out(input, layout), layer.weight.permute(0, 2, 3, 1), layer.bias, laid_out(residual, layout)]
    buffers = [fenced(values, getattr(torch, dtype)) for values in (*operands, expected * torch.nan)]
    convolution = Convolution(layer.bank, layer.in_channels, layer.out_channels, dtype, layout, relu=True)

    shim.submit(convolution.launch([buffer.data_ptr() for buffer in buffers], len(input), *input.shape[2:]))

    assert relative_error(buffers[-1], expected) < (1e-3 if dtype == "float16" else 1e-6)
    assert buffers[-1]._base.isnan().sum() == 2 * GUARD


@pytest.mark.parametrize("half", [False, True], ids=["fp32", "autocast"])
@pytest.mark.parametrize("form", ["filters", "features"])
def test_the_ops_gpu_path_forward_and_backward(monkeypatch, form, half):
    launched = []
    monkeypatch.setattr(kernels, "serve", lambda tensor: True)
    monkeypatch.setattr(kernels, "submit", lambda launch, _: (launched.append(launch.kernel.name), shim.submit(launch)))
    layer, input = layer_and_input("rot8", form, channels=(2, 2), shape=(1, 5, 4))
    expected = by_reference(layer, input.requires_grad_())
    grad = torch.randn_like(expected)
    wanted = torch.autograd.grad(expected, (input, *layer.parameters()), grad)

    with torch.autocast("cpu", torch.float16, enabled=half):
        output = layer.float()(input.float())
    found = torch.autograd.grad(output, (input, *layer.parameters()), grad.to(output.dtype))

    assert launched == ["mix" if form == "filters" else "convolve", "mix", "mix"]
    assert max(map(relative_error, (output, *found), (expected, *wanted))) < (2e-3 if half else 1e-6)


@pytest.mark.parametrize(
    ("shape", "interpolation"),
    [((135, 241), name) for name in INTERPOLATIONS]
    + [(shape, "bicubic") for shape in [(96, 160), (40, 50), (7, 9), (16, 200), (61, 9), (1, 1)]],
    ids=str,  # ragged cells, whole cells, no cells, enlarging, one axis left alone, height first, one pixel
)
def test_resize_equals_preprocessing_to_the_bit(shape, interpolation):
    frame = np.random.default_rng(0).choice(np.uint8([0, 3, 128, 255]), (*shape, 3))  # harsh, so that bicubic clips
    preprocessing, pixels, memory = Preprocessing(16, interpolation), np.zeros((16, 16, 3), np.uint8), []

    def upload(array):
        assert array.flags.c_contiguous
        memory.append(array.copy())
        return memory[-1].ctypes.data

    for launch in Resize(preprocessing, shape)(frame.ctypes.data, pixels.ctypes.data, upload):
        shim.submit(launch)

    np.testing.assert_array_equal(pixels, preprocessing.pixels(frame))
