"""Explicit quantisation: QuantizeLinear and DequantizeLinear nodes around the chosen layers.

Everything is symmetric with zero point 0, weights have a step for each filter, and biases stay in float,
as TensorRT requires. The nodes stand where ONNX Runtime needs them to choose its integer kernels.
"""

from collections.abc import Collection, Mapping

import numpy as np
import onnx
from onnx import NodeProto, helper

from fbn_export.int8.graph import Graph
from fbn_export.int8.rounding import Rounded, round_filters
from fbn_runtime.backends.onnxruntime import NARROW_WEIGHTS, SIGNED_ZERO, UNSIGNED_ZERO

POOLS = ("MaxPool", "AveragePool")


def integer_tensors(graph: Graph, layers: Collection[str]) -> dict[str, int]:
    """The activations that are held as integers when `layers` are, each with its channel axis."""
    found: dict[str, int] = {}
    for node in graph.nodes:
        if node.output[0] in layers:
            found.setdefault(node.input[0], 1 if node.op_type == "Conv" else -1)
        is_convolution = node.op_type == "Conv" and node.output[0] in layers
        readers = graph.readers(node.output[0])
        # An average that ends the network is small beside its input's peak, and stays in float.
        is_link = node.op_type in ("Add", "MaxPool") or (
            node.op_type == "AveragePool" and any(reader.output[0] in layers for reader in readers)
        )
        if is_convolution or (is_link and all(found.get(name) == 1 for name in node.input)):
            is_rectified = [reader.op_type for reader in readers] == ["Relu"]
            found[(readers[0] if is_rectified else node).output[0]] = 1
    return found


def round_layer(graph: Graph, layer: NodeProto, patches: np.ndarray, input_step: float) -> Rounded:
    """The layer's weights as integers, in their own shape."""
    weights, bias = graph.constants[layer.input[1]], graph.constant(layer, 2)
    # An integer kernel holds the bias in 32 bits, in units of both steps. A dead filter would overflow it.
    least_step = 1e-12 + (0 if bias is None else np.abs(bias) / (input_step * 2**30))
    if layer.op_type == "MatMul":
        integers, steps = round_filters(weights.T, patches, least_step)
        return Rounded(integers.T, steps)
    integers, steps = round_filters(weights.reshape(len(weights), -1), patches, least_step)
    return Rounded(integers.reshape(weights.shape), steps)


def insert_qdq(graph: Graph, steps: Mapping[str, float], weights: Mapping[str, Rounded]) -> onnx.ModelProto:
    """`graph` with the layers that `weights` names in INT8, and the others in float.

    `steps` holds the distance between two of a tensor's integers.
    """
    graph = graph.copy()
    graph.constants[SIGNED_ZERO] = graph.constants[UNSIGNED_ZERO] = np.array(0, np.int8)
    tensors = integer_tensors(graph, weights)
    grids = {tensor: _grid(graph, tensor, tensors, steps) for tensor in tensors}
    for layer in graph.layers():
        if layer.output[0] in weights:
            _use_integer_weights(graph, layer, weights[layer.output[0]])
        elif layer.input[0] in tensors:
            _shield(graph, layer)
    for tensor, (step, zero) in grids.items():
        graph.constants[f"{tensor}/step"] = np.array(step, np.float32)
        grid = [f"{tensor}/step", zero]
        graph.detour(
            tensor,
            graph.readers(tensor),
            helper.make_node("QuantizeLinear", [tensor, *grid], [f"{tensor}/int8"]),
            helper.make_node("DequantizeLinear", [f"{tensor}/int8", *grid], [f"{tensor}/rounded"]),
        )
    return graph.finish()


def _grid(graph: Graph, tensor: str, tensors: Collection[str], steps: Mapping[str, float]) -> tuple[float, str]:
    """The step of a tensor's integers, and the name of their zero point."""
    writer = graph.writer(tensor)
    assert writer is not None
    if writer.op_type in POOLS and writer.input[0] in tensors:  # a pool stays in integers only on one grid
        return _grid(graph, writer.input[0], tensors, steps)
    return steps[tensor], UNSIGNED_ZERO if writer.op_type == "Relu" else SIGNED_ZERO


def _use_integer_weights(graph: Graph, layer: NodeProto, weights: Rounded) -> None:
    name = f"{layer.output[0]}/weights"
    parts = {
        f"{name}/{NARROW_WEIGHTS}": weights.integers,
        f"{name}/step": weights.steps,
        f"{name}/zero_point": np.zeros_like(weights.steps, np.int8),
    }
    graph.constants.update(parts)
    axis = 0 if layer.op_type == "Conv" else 1
    graph.detour(layer.input[1], [layer], helper.make_node("DequantizeLinear", list(parts), [name], axis=axis))


def _shield(graph: Graph, layer: NodeProto) -> None:
    """Keep a float layer in float. Straight after a DequantizeLinear, ONNX Runtime would round its weights."""
    graph.set_constant(layer, 1, graph.constants[layer.input[1]] / 2)
    graph.detour(layer.input[0], [layer], graph.product(layer.input[0], np.array(2), f"{layer.output[0]}/doubled"))
