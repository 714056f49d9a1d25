"""Rescale channels so that they share one integer grid well. The float network's output does not change.

An activation has one step for all its channels, so one loud channel leaves the others a few levels each.
Dividing a channel by `s` where it is made, and multiplying by `s` where it is read, is free in a layer's
weights. Beside any other op it costs one multiplication.
"""

from collections.abc import Mapping

import numpy as np
from onnx import NodeProto

from fbn_export.int8.graph import Graph
from fbn_export.int8.qdq import POOLS

# Quiet channels are raised only part of the way, which leaves them room for classes that calibration never saw.
STRENGTH = 0.75
FLOOR = 0.05  # of the loudest channel


def equalise(graph: Graph, tensors: Mapping[str, int], peaks: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Even out `tensors`, given with their channel axes, in place. Returns their channels' new `peaks`."""
    evened: dict[str, np.ndarray] = {}
    for seed, axis in tensors.items():
        if seed in evened:
            continue
        members, links = _stream(graph, seed, tensors, peaks)
        seen = {name: peaks[name] for name in members if name in tensors}
        loudness = np.max([peak / (peak.max() or 1) for peak in seen.values()], axis=0)
        factors = np.maximum(loudness, FLOOR) ** STRENGTH
        for name in members:
            _rescale(graph, name, axis, factors, links)
        evened |= {name: peak / factors for name, peak in seen.items()}
    return evened


def _stream(
    graph: Graph, seed: str, tensors: Mapping[str, int], peaks: Mapping[str, np.ndarray]
) -> tuple[list[str], list[NodeProto]]:
    """The tensors that must be rescaled together with `seed`, and the nodes that tie them."""

    def is_link(node: NodeProto) -> bool:
        if node.op_type == "Add":
            return all(tensors.get(name) == 1 and len(peaks[name]) == len(peaks[seed]) for name in node.input)
        return node.op_type in ("Relu", *POOLS) and tensors.get(node.output[0], 1) == 1

    members, links = [seed], []
    for tensor in members if tensors[seed] == 1 else []:
        for node in (graph.writer(tensor), *graph.readers(tensor)):
            if node is not None and node not in links and is_link(node):
                links.append(node)
                members += [name for name in dict.fromkeys((*node.input, *node.output)) if name not in members]
    return members, links


def _rescale(graph: Graph, tensor: str, axis: int, factors: np.ndarray, links: list[NodeProto]) -> None:
    """Divide `tensor`'s channels by `factors`, unnoticed by every node but the `links`."""
    broadcast = factors.reshape(-1, 1, 1) if axis == 1 else factors
    strangers = [
        reader
        for reader in graph.readers(tensor)
        if reader not in links and not _scale_input(graph, reader, tensor, axis, factors)
    ]
    writer = graph.writer(tensor)
    assert writer is not None
    if writer in links or _scale_output(graph, writer, axis, 1 / broadcast):
        if strangers:
            graph.detour(tensor, strangers, graph.product(tensor, broadcast, f"{tensor}/restored"))
        return
    original = f"{tensor}/original"
    for names in (writer.output, *(node.input for node in strangers)):
        names[:] = [original if name == tensor else name for name in names]
    graph.nodes.insert(graph.nodes.index(writer) + 1, graph.product(original, 1 / broadcast, tensor))


def _scale_input(graph: Graph, node: NodeProto, tensor: str, axis: int, factors: np.ndarray) -> bool:
    """Multiply `node`'s input channels through its weights. False if it has no such weights."""
    weights = graph.constant(node, 1)
    if weights is None or (node.op_type, axis, weights.ndim) not in (("Conv", 1, 4), ("MatMul", -1, 2)):
        return False
    if node.op_type == "Conv":
        groups = factors.reshape(-1, weights.shape[1])
        factors = groups.repeat(len(weights) // len(groups), axis=0)[..., None]
    graph.set_constant(node, 1, weights * factors[..., None])
    return True


def _scale_output(graph: Graph, node: NodeProto, axis: int, broadcast: np.ndarray) -> bool:
    """Multiply `node`'s output channels through its weights and bias. False if it has no such weights."""
    weights, bias = graph.constant(node, 1), graph.constant(node, 2)
    if weights is None or (node.op_type, axis) not in (
        ("Conv", 1),
        ("LayerNormalization", -1),
        ("Mul", axis),
    ):
        return False
    graph.set_constant(node, 1, weights * (broadcast[..., None] if node.op_type == "Conv" else broadcast))
    if bias is not None:
        graph.set_constant(node, 2, bias * broadcast.ravel())
    return True
