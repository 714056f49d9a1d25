"""A copy of an ONNX model that is convenient to edit."""

from collections.abc import Iterator

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, numpy_helper


class Draft:
    """Edit `nodes`, which are in running order, and `constants`; then call `finish`."""

    def __init__(self, model: ModelProto) -> None:
        self.model = onnx.shape_inference.infer_shapes(model)
        graph = self.model.graph
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        self.types = {value.name: value.type for value in (*graph.input, *graph.value_info, *graph.output)}
        self.outputs = [value.name for value in graph.output]
        self.nodes: list[NodeProto] = []
        for node in graph.node:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                self.constants[node.output[0]] = numpy_helper.to_array(node.attribute[0].t)
            else:
                self.nodes.append(node)

    def add_constant(self, name: str, value: np.ndarray) -> str:
        self.constants[name] = value
        return name

    def evaluate(self, name: str) -> np.ndarray | None:
        """The value of a tensor that depends on constants alone, else None."""
        if name not in self.constants:
            from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

            node = next((node for node in self.nodes if name in node.output), None)
            if node is None or any(self.evaluate(source) is None for source in node.input):
                return None
            values = ReferenceEvaluator(node).run(None, {source: self.constants[source] for source in node.input})
            self.constants.update(zip(node.output, map(np.asarray, values), strict=True))
            self.nodes.remove(node)
        return self.constants[name]

    def only_reader(self, name: str, op_type: str) -> NodeProto | None:
        """The node of `op_type` that reads the tensor `name`, if nothing else does."""
        readers = [node for node in self.nodes for read in reads(node) if read == name]
        alone = len(readers) == 1 and name not in self.outputs
        return readers[0] if alone and readers[0].op_type == op_type else None

    def finish(self) -> ModelProto:
        """The edited model, less whatever its outputs no longer need."""
        needed, nodes = set(self.outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                needed.update(reads(node))
                nodes.append(node)
        nodes.reverse()
        inner = [name for node in nodes for name in node.output if name in self.types and name not in self.outputs]
        graph = self.model.graph
        constants = [numpy_helper.from_array(value, name) for name, value in self.constants.items() if name in needed]
        types = [onnx.helper.make_value_info(name, self.types[name]) for name in inner]
        return onnx.helper.make_model(
            onnx.helper.make_graph(nodes, graph.name, graph.input, graph.output, constants, value_info=types),
            ir_version=self.model.ir_version,
            opset_imports=self.model.opset_import,
            functions=self.model.functions,
            producer_name=self.model.producer_name,
        )


def reads(node: NodeProto) -> Iterator[str]:
    """Every tensor that a node reads, its branches and loop bodies included."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from reads(inner)


def attributes(node: NodeProto) -> dict:
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
