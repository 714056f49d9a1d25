"""From a bundle's graphs to those that TensorRT is given."""

import onnx
from onnx import ModelProto, TensorProto

from fbn_runtime.bundle import Bundle
from fbn_runtime.errors import FbnError
from fbn_runtime.graphs.bank import bind_plugin, fold, fourier_layers, has_banks
from fbn_runtime.graphs.draft import Draft
from fbn_runtime.graphs.half import to_half
from fbn_runtime.graphs.joining import join


def lowerings(bundle: Bundle, precision: str, lowering: str) -> dict[str, ModelProto]:
    """Each way to run the bundle that `lowering` allows, by name. The first is the safest."""
    model = onnx.load_from_string(bundle.graph)
    if bundle.region_graph:
        model = join(model, onnx.load_from_string(bundle.region_graph))
    if lowering == "plugin" and not has_banks(model):
        raise FbnError("This model has no filter banks for the plugin to run. Leave out --lowering.")
    model = _cast_before_shape(model)
    if precision != bundle.precision:
        model = to_half(model)
    candidates = {} if lowering == "plugin" else {"folded": fold(model)}
    if lowering != "folded" and has_banks(model):
        candidates["plugin"] = bind_plugin(model)
        if fourier_layers(fourier := bind_plugin(model, fourier=True)):
            candidates["Fourier plugin"] = fourier
    return candidates


def _cast_before_shape(model: ModelProto) -> ModelProto:
    """TensorRT lets `uint8` into nothing but a cast, and torch's exporter reads the batch size off the input."""
    draft = Draft(model)
    for name in (each.name for each in model.graph.input if each.type.tensor_type.elem_type == TensorProto.UINT8):
        readers = [node for node in draft.nodes if name in node.input]
        if cast := next((node for node in readers if node.op_type == "Cast"), None):
            draft.nodes.remove(cast)
            draft.nodes.insert(0, cast)
            for node in readers:
                if node.op_type in ("Shape", "Size"):
                    node.input[0] = cast.output[0]
    return draft.finish()
