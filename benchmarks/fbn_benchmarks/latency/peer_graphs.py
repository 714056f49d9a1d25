"""Our network as a peer would have exported it: normalised NCHW floats in, and plain convolutions."""

from typing import NamedTuple

import numpy as np
import onnx

from fbn_export.int8.graph import Graph
from fbn_runtime.backends.onnxruntime import OnnxRuntimeBackend
from fbn_runtime.bundle import Bundle
from fbn_runtime.graphs.bank import fold


class PlainNetwork(NamedTuple):
    """`model` takes (pixels − `mean`) · `gain`. Both are (3,)."""

    model: onnx.ModelProto
    mean: np.ndarray
    gain: np.ndarray

    def normalise(self, pixels: np.ndarray) -> np.ndarray:
        """`uint8` (N, size, size, 3) to the model's input."""
        return np.ascontiguousarray(((pixels - self.mean) * self.gain).transpose(0, 3, 1, 2))


def plain_network(bundle: Bundle) -> PlainNetwork:
    """Cut an FP32 bundle's graph after its normalisation, and read that off two flat images."""
    graph = Graph(fold(onnx.load_from_string(bundle.graph)))
    size, front = bundle.preprocessing.size, graph.normalisation()
    tensor = front[-1].output[0]

    flat = np.broadcast_to(np.array([0, 255], np.uint8)[:, None, None, None], (2, size, size, 3))
    black, white = OnnxRuntimeBackend(graph.exposing([tensor]).SerializeToString()).embed(flat)[:, :, 0, 0]
    gain = (white - black) / 255

    graph.nodes = [node for node in graph.nodes if node not in front]
    for node in graph.readers(tensor):
        node.input[:] = ["images" if name == tensor else name for name in node.input]
    shape = ("batch", 3, size, size)
    graph.model.graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, shape))
    return PlainNetwork(graph.finish(), -black / gain, gain)
