"""The kernels' own source, run by the shim and on a GPU, against the float64 reference and against Pillow."""

import numpy as np
import pytest
import torch

from fbn_plugins.convolution import Convolution, suits_fourier
from fbn_plugins.launch import CudaError
from fbn_plugins.resizing import resize
from fbn_runtime.preprocessing import Preprocessing
from fbn_training import transforms
from fbn_training.layers import FilterBankConv2d, kernels
from tests import shim
from tests.banks import by_reference, layer_and_input, relative_error

GUARD = 4096  # elements on each side of a buffer
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def submit(launch, device):
    shim.submit(launch) if device == "cpu" else kernels.submit(launch, torch.device(device, 0))


def fenced(values, dtype, device):
    """A copy between NaNs, so that a stray read spoils the answer and a stray write shows."""
    whole = torch.full((values.numel() + 2 * GUARD,), torch.nan, dtype=dtype, device=device)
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


FOURIER_CASES = {
    "blended-filters": ("rot8", {"channels": (8, 16), "shape": (1, 5, 6)}),
    "ragged-tiles-both-ways": ("rot4", {"channels": (8, 36), "shape": (2, 7, 5)}),
    "pairs-5x5-strided-unpadded": ("rot8", {"channels": (2, 3), "size": 5, "stride": 2, "padding": 0}),
    "padded-lanes-1x1": ("rot4", {"channels": (4, 3), "size": 1}),
}


@on_each_device
@pytest.mark.parametrize(("name", "form", "dtype", "layout", "options"), CASES.values(), ids=CASES)
def test_convolution_with_bias_residual_and_relu(name, form, dtype, layout, options, device):
    check_convolution(*layer_and_input(name, form, **options), dtype, layout, device, fourier=False)


@on_each_device
@pytest.mark.parametrize(("name", "options"), FOURIER_CASES.values(), ids=FOURIER_CASES)
def test_fourier_convolution_with_bias_residual_and_relu(name, options, device):
    check_convolution(*layer_and_input(name, "filters", **options), "float16", "hwc8", device, fourier=True)


def check_convolution(layer, input, dtype, layout, device, fourier):
    plain = by_reference(layer, input)
    residual = torch.randn_like(plain) / 2
    expected = laid_out((plain + residual).relu(), layout, fill=0)
    operands = [laid_out(input, layout), layer.weight.permute(0, 2, 3, 1), layer.bias, laid_out(residual, layout)]
    buffers = [fenced(values, getattr(torch, dtype), device) for values in (*operands, expected * torch.nan)]
    convolution = Convolution(layer.bank, layer.in_channels, layer.out_channels, dtype, layout, True, fourier)

    submit(convolution.launch([buffer.data_ptr() for buffer in buffers], len(input), *input.shape[2:]), device)

    assert relative_error(buffers[-1], expected) < (1e-3 if dtype == "float16" else 1e-6)
    assert buffers[-1]._base.isnan().sum() == 2 * GUARD


def test_the_fourier_kernel_takes_only_what_it_can_run():
    def suits(matrices, channels=2, dtype="float16", **options):
        return suits_fourier(FilterBankConv2d(channels, 1, 3, matrices, **options).bank, channels, dtype)

    rot4, rot8 = transforms.named("rot4"), transforms.named("rot8")
    assert suits(rot4) and suits(rot8.astype(np.float32))  # as ONNX holds them
    assert not any(suits(rot4, **change) for change in ({"channels": 3}, {"dtype": "float32"}, {"lifting": True}))
    assert not suits(rot8, form="features")
    assert not any(map(suits, (rot8[[0, 2, 4, 6, 1, 3, 5, 7]], rot4[::-1], rot4[::2], transforms.named("flips"))))


def test_a_misaligned_buffer_is_refused_before_it_can_fault():
    convolution = Convolution(layer_and_input("rot4")[0].bank, 8, 8, "float16", "hwc8")
    with pytest.raises(CudaError, match="multiples of 16"):
        convolution.launch([256, 520, 0, 0, 1024], 1, 4, 4)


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


@on_each_device
@pytest.mark.parametrize(
    ("shape", "interpolation", "bgr"),
    [
        pytest.param((271, 481), "bicubic", False, id="odd-sides"),
        pytest.param((270, 480), "bilinear", False, id="linear"),
        pytest.param((270, 480), "lanczos", True, id="bgr"),
        pytest.param((40, 500), "bicubic", False, id="columns-halved-alone"),
        pytest.param((460, 9), "bicubic", False, id="columns-enlarged"),
    ],
)
def test_resize_equals_preprocessing(shape, interpolation, bgr, device):
    blocks = np.random.default_rng(0).choice(np.uint8([0, 3, 128, 255]), (*shape, 3))  # harsh, so that bicubic clips
    frame = blocks.repeat(11, axis=0).repeat(11, axis=1)[: shape[0], : shape[1]]
    preprocessing = Preprocessing(16, interpolation)
    memory = [torch.tensor((frame[..., ::-1] if bgr else frame).copy(), device=device)]

    def allocate(size):
        memory.append(torch.zeros(size, dtype=torch.uint8, device=device))
        return memory[-1].data_ptr()

    ends, halvings = (memory[0].data_ptr(), allocate(16 * 16 * 3)), preprocessing.halvings(*shape)
    for launch in resize(ends, shape, halvings, 16, allocate, cubic=preprocessing.is_cubic, bgr=bgr):
        submit(launch, device)

    # OpenCV interpolates in fixed point.
    np.testing.assert_allclose(memory[1].view(16, 16, 3).cpu().int(), preprocessing.pixels(frame), rtol=0, atol=1)
