"""The layers and their op on the CPU."""

import numpy as np
import pytest
import torch
from torch import nn

from fbn_runtime.errors import FbnError
from fbn_training import transforms
from fbn_training.layers import BankBatchNorm2d, FilterBankConv2d, OrientationPool
from fbn_training.layers.op import filter_bank_conv
from tests.banks import SETS, by_reference, layer_and_input, relative_error

FORMS = ["filters", "features"]
SHAPES = {
    "usual": {},
    "lifting-strided-unpadded": {"lifting": True, "size": 5, "stride": 2, "padding": 0},
    "pointwise": {"size": 1, "stride": 2},
    "smaller-than-filter": {"shape": (1, 2, 1)},
}


@pytest.mark.parametrize("options", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["rot8", "flips", "scales", "translation", "composition"])
def test_values_and_gradients_match_the_reference(name, form, options):
    layer, input = layer_and_input(name, form, **options)
    outputs = layer(input.requires_grad_()), by_reference(layer, input)
    grad = torch.randn_like(outputs[0])
    found, expected = ((output, *torch.autograd.grad(output, (input, *layer.parameters()), grad)) for output in outputs)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)


def test_a_case_worked_by_hand():
    """The filter picks the pixel to the right. On a ramp, that is +1 to the right and +3 downwards."""
    ramp = torch.arange(9.0).view(1, 1, 3, 3)

    def centres(matrices, form):
        layer = FilterBankConv2d(1, 1, 3, matrices, padding=0, lifting=True, form=form).requires_grad_(False)
        layer.weight.zero_()[0, 0, 1, 2] = 1
        return layer(ramp).flatten().tolist()

    for form in FORMS:
        assert centres(transforms.named("rot4"), form) == [5, 7, 3, 1]  # right, down, left, up
    half = 0.5**0.5
    assert centres([transforms.rotation(45)], "features") == pytest.approx([4 + half + 3 * half])
    # Turned back, the taps right and down land `half` from the centre on both axes, and the corner at (√2, 0).
    assert centres([transforms.rotation(45)], "filters") == pytest.approx(
        [half * (1 - half) * (5 + 7) + (2 - 2 * half) * 8]
    )


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("name", "move", "order"),
    [
        ("rot2", lambda maps: maps.flip(2, 3), [1, 0]),
        ("rot4", lambda maps: maps.rot90(-1, (2, 3)), [3, 0, 1, 2]),
        ("rot8", lambda maps: maps.rot90(-1, (2, 3)), [6, 7, 0, 1, 2, 3, 4, 5]),
        ("flips", lambda maps: maps.flip(3), [1, 0, 3, 2]),
        ("flips", lambda maps: maps.flip(2), [2, 3, 0, 1]),
    ],
)
def test_moving_the_input_moves_the_output_and_permutes_its_copies(name, move, order, form):
    torch.manual_seed(0)
    network = nn.Sequential(
        FilterBankConv2d(3, 2, 3, SETS[name], lifting=True, form=form, bias=True),
        BankBatchNorm2d(2, len(order)),
        nn.ReLU(),
        FilterBankConv2d(2, 3, 3, SETS[name], stride=2, form=form),
    ).double()
    images = torch.randn(2, 3, 7, 9, dtype=torch.float64)
    plain, moved = network(images), network(move(images))
    assert relative_error(moved, move(plain).unflatten(1, (len(order), -1))[:, order].flatten(1, 2)) < 1e-14
    assert relative_error(moved, move(plain)) > 0.1
    for mode in ("max", "mean"):
        pool = OrientationPool(len(order), mode)
        assert relative_error(pool(moved), move(pool(plain))) < 1e-14


@pytest.mark.parametrize("name", ["rot8", "scales"], ids=["one-convolution", "dilated-pieces"])
def test_gradcheck_and_opcheck(name):
    layer, input = layer_and_input(name, channels=(1, 1), shape=(1, 3, 4))
    arguments = (input.requires_grad_(), layer.weight, layer.bias, layer.bank.to_json())
    assert torch.autograd.gradcheck(filter_bank_conv, arguments, fast_mode=True)
    assert set(torch.library.opcheck(filter_bank_conv, arguments).values()) == {"SUCCESS"}


def test_autocast_keeps_gradients_in_float32_and_compiles_whole():
    layer, input = layer_and_input("rot8")
    expected = by_reference(layer, input)
    (wanted,) = torch.autograd.grad(expected.square().sum(), layer.weight)
    network = torch.compile(layer.float(), backend="aot_eager", fullgraph=True)
    with torch.autocast("cpu", torch.bfloat16):
        output = network(input.float())
    output.float().square().sum().backward()
    assert output.dtype == torch.bfloat16 and output.is_contiguous(memory_format=torch.channels_last)
    assert max(relative_error(output, expected), relative_error(layer.weight.grad, wanted)) < 1e-2


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("channels", [3, 16], ids=["narrow", "wide"])
def test_batch_norm_treats_copies_as_more_images(channels, momentum):
    torch.manual_seed(0)
    shared, plain = BankBatchNorm2d(channels, 4).double(), nn.BatchNorm2d(channels).double()
    nn.init.normal_(shared.weight), nn.init.normal_(shared.bias)
    plain.load_state_dict(shared.state_dict())
    shared.momentum = plain.momentum = momentum
    input = (torch.randn(2, 4 * channels, 3, 5) + torch.randn(4 * channels, 1, 1)).double().requires_grad_()
    grad = torch.randn_like(input)
    for training in (True, True, False):
        results = []
        for norm, shape in ((shared, input.shape), (plain, (8, channels, 3, 5))):
            output = norm.train(training)(input.view(shape)).reshape(input.shape)
            results.append((output, torch.autograd.grad(output, (input, *norm.parameters()), grad), norm.state_dict()))
        torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("matrices", "options", "complaint"),
    [
        ([np.eye(3), transforms.scaling(1, 0)], {}, "Transform 1.* is singular"),
        ([np.eye(3), 2 * np.eye(3)], {}, "twice"),
        ([np.eye(3) * np.nan], {}, "not finite"),
        ([transforms.translation(1, 0).T], {}, "perspective"),
        ([np.eye(2)], {}, "3×3"),
        ([], {}, "one or more"),
        ("rot4", {}, "matrices"),
        ([transforms.rotation(10)], {}, "Add the identity"),
        ([np.eye(3), transforms.scaling(5000, 5000)], {}, "reach"),
        ([np.eye(3)], {"form": "both"}, "form is"),
        ([np.eye(3)], {"kernel_size": 2}, "odd"),
    ],
)
def test_bad_banks_are_refused(matrices, options, complaint):
    with pytest.raises(FbnError, match=complaint):
        FilterBankConv2d(1, 1, transforms=matrices, **{"kernel_size": 3} | options)


@pytest.mark.parametrize(("shape", "complaint"), [((1, 4, 5, 5), "does not fit"), ((1, 8, 2, 5), "too small")])
def test_inputs_that_do_not_fit_are_refused(shape, complaint):
    with pytest.raises(RuntimeError, match=complaint):
        FilterBankConv2d(2, 2, 3, SETS["rot4"], padding=0)(torch.zeros(shape))
