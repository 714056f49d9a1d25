"""A vision transformer in ONNX Runtime's own fused operators, with its linear layers in INT8.

The quantisation is dynamic: each layer takes the range of its input as it runs, so no images are needed to
calibrate. That range spans the batch, so the graph must be given one image at a time.
"""

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from fbn_runtime.graphs.draft import Draft

DOMAIN = "com.microsoft"
_MOVES = ("Reshape", "Slice", "Split", "Squeeze", "Transpose")


def to_dynamic_int8(model: ModelProto) -> ModelProto | None:
    """None unless the graph has plain self-attention, as timm's `VisionTransformer` has. `model` is used up."""
    if not any(node.op_type == "Softmax" for node in model.graph.node):
        return None
    rewrite = _Rewrite(model)
    if not sum(map(rewrite.fuse_attention, rewrite.all("Softmax"))):
        return None
    for node in rewrite.all("Erf"):
        rewrite.fuse_gelu(node)
    linears = [node for node in rewrite.all("MatMul") if rewrite.constants.get(node.input[1], np.empty(0)).ndim == 2]
    del linears[2:4]  # the first block's MLP has extreme channels, and every later block would amplify its error
    for node in linears:
        rewrite.quantise_linear(node)
    model = rewrite.finish()
    model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    return model


def round_weights(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(inputs, outputs) to `int8` of that shape, and a step for each output.

    Without VNNI, x86 adds the products of two neighbouring weights with `uint8` inputs in 16 bits, and saturates.
    So the step also keeps each such pair's sum within ±128, which costs less than the usual 7-bit weights.
    """
    peaks = np.maximum(np.abs(weights).max(axis=0), np.abs(weights[1:] + weights[:-1]).max(axis=0, initial=0))
    steps = np.maximum(peaks / 127, 1e-30)
    return np.rint(weights / steps).astype(np.int8), steps


class _Rewrite(Draft):
    """Each step overwrites the last node of its pattern, which leaves the others unread. No match, no change."""

    def __init__(self, model: ModelProto) -> None:
        # The weights go round `Draft`, whose shape inference would copy them three times.
        weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        model.graph.ClearField("initializer")
        super().__init__(model)
        self.constants |= weights
        self._writers = {name: node for node in self.nodes for name in node.output}

    def all(self, op_type: str) -> list[NodeProto]:
        return [node for node in self.nodes if node.op_type == op_type]

    def fuse_attention(self, softmax: NodeProto) -> bool:
        """softmax(scale · q kᵀ) v, where q, k and v are the thirds of one tensor."""
        scores = self._writers[softmax.input[0]]
        chain = self._chain(softmax, "MatMul", "Transpose", "Reshape")
        if scores.op_type != "MatMul" or not chain:
            return False
        sources, scales = zip(*map(self._origin, (*scores.input, chain[0].input[1])), strict=True)
        if sources[0] is None or any(source is not sources[0] for source in sources):
            return False
        packed, shape = sources[0].input
        parts = [f"{packed}/{part}" for part in ("query", "key", "value")]
        self.nodes.insert(self.nodes.index(softmax), helper.make_node("Split", [packed], parts, axis=2, num_outputs=3))
        heads = int(self.constants[shape][3])
        _overwrite(chain[-1], "MultiHeadAttention", parts, num_heads=heads, scale=scales[0] * scales[1])
        return True

    def fuse_gelu(self, erf: NodeProto) -> None:
        """x · (0.5 · (erf(x / √2) + 1)), an order in which ONNX Runtime does not know it."""
        divide, chain = self._writers[erf.input[0]], self._chain(erf, "Add", "Mul", "Mul")
        if divide.op_type == "Div" and chain and divide.input[0] in chain[-1].input:
            _overwrite(chain[-1], "Gelu", [divide.input[0]])

    def quantise_linear(self, product: NodeProto) -> None:
        """A product with constant weights, with the bias and the layer scale that may follow it."""
        integers, steps = round_weights(self.constants[product.input[1]])
        last, bias = product, np.zeros_like(steps)
        for op_type in ("Add", "Mul"):
            reader = self.only_reader(last.output[0], op_type)
            if reader and (terms := self.constants.get(reader.input[1])) is not None and terms.shape == steps.shape:
                last = reader
                steps, bias = (steps, terms) if op_type == "Add" else (steps * terms, bias * terms)
        parts = {"weights": integers, "steps": steps, "zero_point": np.array(0, np.int8), "bias": bias}
        names = [self.add_constant(f"{last.output[0]}/{name}", value) for name, value in parts.items()]
        source, output = product.input[0], last.output[0]
        if source not in self._writers or self._writers[source].op_type != "Gelu":
            _overwrite(last, "DynamicQuantizeMatMul", [source, *names])
            return
        # After GELU a few tokens are far louder than the rest, so each is scaled to its own peak, and back.
        axis = self.add_constant("last_axis", np.array([-1], np.int64))
        least = self.add_constant("least_peak", np.array(0.2, np.float32))  # GELU goes down to −0.17
        top, peak, even, small, scaled = (f"{output}/{name}" for name in ("top", "peak", "even", "small", "scaled"))
        place = self.nodes.index(last)
        self.nodes[place : place + 1] = [
            helper.make_node("ReduceMax", [source, axis], [top]),
            helper.make_node("Max", [top, least], [peak]),
            helper.make_node("Div", [source, peak], [even]),
            helper.make_node("DynamicQuantizeMatMul", [even, *names[:-1]], [small], domain=DOMAIN),
            helper.make_node("Mul", [small, peak], [scaled]),
            helper.make_node("Add", [scaled, names[-1]], [output]),
        ]

    def _chain(self, node: NodeProto, *op_types: str) -> list[NodeProto]:
        """The nodes of `op_types` that follow `node` with no branch, or none."""
        chain = [node]
        for op_type in op_types:
            if not (reader := self.only_reader(chain[-1].output[0], op_type)):
                return []
            chain.append(reader)
        return chain[1:]

    def _origin(self, name: str) -> tuple[NodeProto | None, float]:
        """The Reshape to (batch, tokens, 3, heads, width) that a tensor was cut from, and its factor since."""
        scale = 1.0
        while node := self._writers.get(name):
            operand = self.constants.get(node.input[-1], np.empty(0))
            if node.op_type == "Reshape" and operand.shape == (5,) and operand[2] == 3:
                return node, scale
            if node.op_type == "Mul" and operand.size == 1:
                scale *= operand.item()
            elif node.op_type not in _MOVES:
                break
            name = node.input[0]
        return None, scale


def _overwrite(node: NodeProto, op_type: str, inputs: list[str], **attributes: float) -> None:
    fused = helper.make_node(op_type, inputs, node.output, domain=DOMAIN)
    fused.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
    node.CopyFrom(fused)
