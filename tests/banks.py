"""Filter banks and small networks of them, shared by the tests of the op, the graphs and the kernels."""

import os
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn

from fbn_plugins.launch import CudaError
from fbn_runtime.bundle import Bundle
from fbn_runtime.errors import FbnError
from fbn_runtime.graphs.bank import attach_function
from fbn_runtime.preprocessing import Preprocessing
from fbn_training import reference, transforms
from fbn_training.layers import BankBatchNorm2d, FilterBankConv2d, OrientationPool

SETS = {name: transforms.named(name) for name in transforms.NAMES} | {
    "translation": [np.eye(3), transforms.translation(1, 0), transforms.translation(2, 0)],
    "composition": [np.eye(3), transforms.rotation(30) @ transforms.scaling(1.5, 0.7) @ transforms.translation(0.3, 0)],
}
SIZE = 12


def needs(part):
    """What `part` returns. If it is not installed, skip the test; but CI must have everything."""
    try:
        return part()
    except (FbnError, CudaError) as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(str(error))


def relative_error(actual, expected):
    actual, expected = (torch.as_tensor(value).detach().cpu().double() for value in (actual, expected))
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm())


def layer_and_input(name, form=None, channels=(2, 3), size=3, shape=(2, 7, 6), **options):
    """A seeded float64 layer with a bias, and an input of (batch, height, width) for it."""
    torch.manual_seed(0)
    layer = FilterBankConv2d(*channels, size, SETS[name], form=form, bias=True, **options).double()
    return layer, torch.randn(shape[0], layer.weight.shape[1], *shape[1:], dtype=torch.float64)


def by_reference(layer, input):
    return reference.filter_bank_conv(input, layer.weight, layer.bias, layer.bank)


class Network(nn.Module):
    """Pixels to unit vectors, through a lifting layer and a strided block with a 1×1 shortcut."""

    def __init__(self, name, form):
        super().__init__()
        copies = len(SETS[name])

        def unit(*sizes, **options):
            layer = FilterBankConv2d(*sizes, SETS[name], form=form, **options)
            norm = BankBatchNorm2d(layer.out_channels, copies)
            for term in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                nn.init.uniform_(term, 0.2, 1.0)
            return nn.Sequential(layer, norm)

        self.stem, self.body, self.shortcut = (
            unit(3, 4, 3, lifting=True),
            unit(4, 8, 3, stride=2),
            unit(4, 8, 1, stride=2),
        )
        self.pool = OrientationPool(copies)

    def forward(self, images):
        maps = self.stem(images.to(self.stem[0].weight.dtype).permute(0, 3, 1, 2) / 32 - 4).relu()
        maps = (self.body(maps) + self.shortcut(maps)).relu()
        return nn.functional.normalize(self.pool(maps).flatten(1), dim=1)


@cache
def exported(name, form):
    """A `Network` as ONNX with its function, 19 images, and their embeddings by the float64 reference."""
    torch.manual_seed(0)
    network = Network(name, form).eval()
    pixels = torch.randint(256, (19, SIZE, SIZE, 3), dtype=torch.uint8)
    program = torch.onnx.export(
        network,
        (pixels[:2],),
        input_names=["images"],
        output_names=["embeddings"],
        dynamic_shapes=({0: "batch"},),
        opset_version=18,
        verbose=False,
    )
    model = attach_function(program.model_proto)
    for layer in network.double().modules():
        if isinstance(layer, FilterBankConv2d):
            layer.register_forward_hook(lambda layer, inputs, _: by_reference(layer, *inputs))
    return model, pixels.numpy(), network(pixels).detach().numpy()


def bundle_of(name="rot8", form=None):
    model, pixels, embeddings = exported(name, form)
    probes = pixels[:4], embeddings[:4].astype(np.float32)
    return Bundle(model.SerializeToString(), Preprocessing(SIZE), "fp32", name, *probes)
