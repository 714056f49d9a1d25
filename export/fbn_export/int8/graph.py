"""The searches and edits that quantisation makes in a graph."""

import copy
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
from onnx import NodeProto, helper

from fbn_runtime.backends.onnxruntime import load_onnxruntime
from fbn_runtime.graphs.draft import Draft


class Graph(Draft):
    """Layers are named by their output."""

    @classmethod
    def simplified(cls, model: onnx.ModelProto) -> "Graph":
        """With constants folded, and batch norms merged into their convolutions. All ops stay standard."""
        onnxruntime = load_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        with tempfile.TemporaryDirectory() as folder:
            options.optimized_model_filepath = str(Path(folder, "simplified.onnx"))
            onnxruntime.InferenceSession(
                model.SerializeToString(),
                options,
                providers=["CPUExecutionProvider"],
                disabled_optimizers=["MatMulAddFusion"],  # its Gemm has no integer kernel with a float bias
            )
            simplified = onnx.load(options.optimized_model_filepath)
        del simplified.opset_import[:]  # it lists every domain that ONNX Runtime knows
        simplified.opset_import.extend(model.opset_import)
        return cls(simplified)

    def copy(self) -> "Graph":
        twin = copy.copy(self)
        twin.nodes, twin.constants = copy.deepcopy(self.nodes), dict(self.constants)
        return twin

    def exposing(self, tensors: Iterable[str]) -> onnx.ModelProto:
        """The model, with `tensors` for its outputs."""
        twin = self.copy()
        twin.outputs = list(tensors)
        model = twin.finish()
        del model.graph.output[:]
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in twin.outputs)
        return model

    def layers(self) -> list[NodeProto]:
        """The convolutions and matrix products that have constant weights."""
        ranks = {"Conv": 4, "MatMul": 2}
        return [
            node
            for node in self.nodes
            if node.op_type in ranks
            and node.input[1] in self.constants
            and self.constants[node.input[1]].ndim == ranks[node.op_type]
        ]

    def normalisation(self) -> list[NodeProto]:
        """The nodes that turn the `uint8` input into normalised NCHW floats."""
        nodes: list[NodeProto] = []
        for op_type in ("Cast", "Transpose", "Sub", "Mul"):  # the exporter drops a mean of 0 or a gain of 1
            readers = self.readers(nodes[-1].output[0] if nodes else "images")
            nodes += [node for node in readers if node.op_type == op_type][:1]
        return nodes

    def widen_normalisation(self, width: int) -> None:
        """Integer kernels keep the image channels-last, where ONNX Runtime would normalise three values a call."""
        for node in self.normalisation():
            if (terms := self.constant(node, 1)) is not None:
                self.set_constant(node, 1, np.broadcast_to(terms, (1, 3, 1, width)))

    def writer(self, tensor: str) -> NodeProto | None:
        return next((node for node in self.nodes if tensor in node.output), None)

    def readers(self, tensor: str) -> list[NodeProto]:
        return [node for node in self.nodes if tensor in node.input]

    def constant(self, node: NodeProto, index: int) -> np.ndarray | None:
        """Input `index` of `node`, if it has one and that is constant."""
        return self.constants.get(node.input[index]) if index < len(node.input) else None

    def set_constant(self, node: NodeProto, index: int, value: np.ndarray) -> None:
        """Give `node` a constant of its own: the one it had may be shared with other nodes."""
        name = f"{node.output[0]}/input{index}"
        self.constants[name] = value.astype(np.float32)
        node.input.extend([""] * (index + 1 - len(node.input)))
        node.input[index] = name

    def product(self, tensor: str, factors: np.ndarray, name: str) -> NodeProto:
        """A new node, not yet in the graph, that multiplies `tensor` by constant `factors`."""
        node = helper.make_node("Mul", [tensor], [name])
        self.set_constant(node, 1, factors)
        return node

    def detour(self, tensor: str, readers: list[NodeProto], *steps: NodeProto) -> None:
        """Pass `tensor` through the new nodes `steps` on its way to `readers`."""
        for reader in readers:
            reader.input[:] = [steps[-1].output[0] if name == tensor else name for name in reader.input]
        first = min(map(self.nodes.index, readers))
        self.nodes[first:first] = steps
