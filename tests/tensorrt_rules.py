"""What JetPack 6's TensorRT 10.3 asks of a graph. TensorRT-RTX, which builds the tests' engines, accepts more.

An operator is listed with the types that onnx-tensorrt's operator tables give it both before and after 10.3, in 9.2
and in 10.15. Only those that our graphs have needed are here.
"""

import onnx
from onnx import TensorProto, numpy_helper

from fbn_plugins.bank import OP_TYPE
from fbn_runtime.graphs.draft import attributes

FLOATS = {TensorProto.FLOAT, TensorProto.FLOAT16}
NUMBERS = FLOATS | {TensorProto.INT32, TensorProto.INT64}
ANY = NUMBERS | {TensorProto.BOOL}
OPERATORS = [
    (FLOATS, f"{OP_TYPE} AveragePool BatchNormalization Ceil Clip Conv Erf Exp Floor Gemm GlobalAveragePool"),
    (FLOATS, "GridSample HardSigmoid HardSwish LayerNormalization Log LpNormalization MatMul MaxPool Pow"),
    (FLOATS, "QuantizeLinear Reciprocal Resize RoiAlign Round Sigmoid Softmax Softplus Sqrt Tanh"),
    (NUMBERS, "Abs Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul Neg Pad Range"),
    (NUMBERS, "ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum Relu Sub TopK"),
    (ANY, "Concat Expand Flatten Gather GatherElements GatherND Identity Reshape Shape Slice Split Squeeze"),
    (ANY, "Tile Transpose Trilu Unsqueeze Where"),
    ({TensorProto.BOOL}, "And Not Or"),
    ({TensorProto.INT8}, "DequantizeLinear"),
    (ANY | {TensorProto.UINT8}, "Cast"),
]
FIRST_INPUT = {name: types for types, names in OPERATORS for name in names.split()}


def violations(model):
    """In words, each thing that TensorRT 10.3 would refuse."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    types = {each.name: each.type.tensor_type.elem_type for each in (*graph.input, *graph.value_info, *graph.output)}
    types |= {name: tensor.data_type for name, tensor in constants.items()}
    found = [f"opset {each.version}" for each in model.opset_import if not each.domain and each.version > 19]
    found += [f"the function {function.name}" for function in model.functions]
    for node in graph.node:
        kind, inputs = node.op_type, [name for name in node.input if name]
        if kind == "Constant":
            continue
        if (first := types.get(inputs[0], TensorProto.UNDEFINED)) not in FIRST_INPUT.get(kind, ()):
            found.append(f"{kind} of {TensorProto.DataType.Name(first)}")
        if {types.get(name) for name in (*inputs[1:], *node.output)} & {TensorProto.UINT8, TensorProto.DOUBLE}:
            found.append(f"{kind} with UINT8 or DOUBLE inside the network")
        axes = inputs[3:4] if kind == "Slice" else inputs[1:] if kind.startswith(("Reduce", "Squeeze", "Unsq")) else []
        if not constants.keys() >= set(axes):
            found.append(f"{kind} with computed axes")
        if kind.endswith("uantizeLinear") and inputs[2:] and numpy_helper.to_array(constants[inputs[2]]).any():
            found.append(f"{kind} with a zero point")
        if kind.endswith("Pool") and set(attributes(node).get("dilations", [1])) != {1}:
            found.append(f"{kind} with dilations")
        if kind == "Resize" and (attributes(node).get("antialias") or attributes(node).get("mode") == b"cubic"):
            found.append("Resize that is cubic or antialiased")
    return found
