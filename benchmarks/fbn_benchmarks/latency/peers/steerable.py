"""Our ResNets with e2cnn's convolution and batch norm, on regular fields of the same rotation group."""

import warnings

from e2cnn import gspaces
from e2cnn import nn as e2
from torch import Tensor, nn

from fbn_training.embedder import Embedder
from fbn_training.models.resnet import DEVIATION, MEAN, Architecture, ResNet


class Steerable(Architecture):
    def build(self) -> Embedder:
        # Not channels-last: e2cnn keeps a field's channels together, and its parameters are flat.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "indexing with dtype torch.uint8")
            return Embedder(ResNet(self), self.preprocessing, MEAN, DEVIATION)

    def convolution(self, inputs: int, outputs: int, kernel: int, lifting: bool = False) -> nn.Module:
        fields = self._fields(inputs, regular=not lifting), self._fields(outputs)
        return _OnTensors(e2.R2Conv(*fields, kernel, padding=kernel // 2, bias=False))

    def norm(self, filters: int) -> nn.Module:
        return _OnTensors(e2.InnerBatchNorm(self._fields(filters)))

    def _fields(self, count: int, regular: bool = True) -> e2.FieldType:
        space = gspaces.Rot2dOnR2(self.copies)
        return e2.FieldType(space, count * [space.regular_repr if regular else space.trivial_repr])


class _OnTensors(nn.Module):
    def __init__(self, module: e2.EquivariantModule) -> None:
        super().__init__()
        self.module = module

    def forward(self, maps: Tensor) -> Tensor:
        return self.module(e2.GeometricTensor(maps, self.module.in_type)).tensor
