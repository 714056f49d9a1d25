"""The ONNX node `fbn::FilterBankConv`: its definition as a local function, and its two lowerings.

Its inputs are the data, canonical filters (K, groups·C, k, k) and a bias (K,). `Bank.attributes` describes it.
"""

from collections.abc import Callable
from operator import attrgetter

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import FunctionProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from fbn_plugins.bank import DOMAIN, OP_TYPE, PLUGIN_VERSION, Bank, Piece
from fbn_plugins.convolution import suits_fourier
from fbn_runtime.errors import FbnError
from fbn_runtime.graphs.draft import Draft, attributes

# One convolution of the function. {i} numbers it, and each @name is an attribute of the calling node.
# Filters and bias are expanded in FP32 (type 1), since ONNX Runtime cannot fold these operators in FP16.
_PIECE = """
    slices{i} = Constant<value: tensor = @slices{i}>()
    stencil{i} = Constant<value: tensor = @stencil{i}>()
    rows_shape{i} = Constant<value: tensor = @rows_shape{i}>()
    dense_shape{i} = Constant<value: tensor = @dense_shape{i}>()
    repeats{i} = Constant<value: tensor = @repeats{i}>()
    chosen{i} = Gather<axis = 1>(taps_or_zeros, slices{i})
    by_copy{i} = Transpose<perm = [1, 0, 2, 3, 4]>(chosen{i})
    rows{i} = Reshape(by_copy{i}, rows_shape{i})
    moved{i} = MatMul(rows{i}, stencil{i})
    wide{i} = Reshape(moved{i}, dense_shape{i})
    dense{i} = CastLike(wide{i}, W)
    tiled{i} = Tile(offsets, repeats{i})
    bias{i} = CastLike(tiled{i}, B)
    Y{i} = Conv<strides: ints = @strides, pads: ints = @pads{i}, dilations: ints = @dilations{i}>(X, dense{i}, bias{i})
"""
_FUNCTION = """
<domain: "{domain}", opset_import: ["": {opset}]>
{name}<{attributes}>(X, W, B) => (Y) {{
    taps_shape = Constant<value: tensor = @taps_shape>()
    one_more_slice = Constant<value = int64[8] {{0, 0, 0, 0, 0, 1, 0, 0}}>()
    filters = Cast<to = 1>(W)
    offsets = Cast<to = 1>(B)
    taps = Reshape(filters, taps_shape)
    taps_or_zeros = Pad(taps, one_more_slice)
    {pieces}
    Y = {join}
}}
"""


def has_banks(model: ModelProto) -> bool:
    return any(map(_is_bank, model.graph.node))


def fourier_layers(model: ModelProto) -> int:
    """How many banks `bind_plugin` has given to the Fourier kernel."""
    return sum(attributes(node).get("fourier", 0) for node in filter(_is_bank, model.graph.node))


def attach_function(model: ModelProto) -> ModelProto:
    """Define the node in standard operators, so that any ONNX runtime can run it.

    Batch norms that follow a bank go into its canonical filters. The function expands those, which a runtime
    does once at load, and convolves.
    """
    draft = _without_function(model)
    nodes = list(filter(_is_bank, draft.nodes))
    if not nodes:
        return draft.finish()
    banks = [Bank.from_attributes(attributes(node)) for node in nodes]
    # A model has one body for the function, so all its banks must come in as many pieces.
    apart = any(len(bank.pieces) > 1 for bank in banks) and len({bank.copies for bank in banks}) == 1
    for node, bank in zip(nodes, banks, strict=True):
        _absorb_batch_norm(draft, node, bank)
        pieces = bank.apart() if apart else bank.whole()
        values = bank.attributes() | _tables(bank, pieces, draft.constants[node.input[1]].shape[1])
        del node.attribute[:]
        node.attribute.extend(helper.make_attribute(name, value) for name, value in values.items())
    opset = next(entry.version for entry in draft.model.opset_import if entry.domain == "")
    draft.model.functions.append(_function(list(values), len(pieces), opset))
    draft.model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    return draft.finish()


def fold(model: ModelProto, split: Callable[[Bank], list[Piece]] = attrgetter("pieces")) -> ModelProto:
    """Replace each bank with ordinary convolutions on expanded filters."""
    draft = _without_function(model)
    for node in list(filter(_is_bank, draft.nodes)):
        bank = Bank.from_attributes(attributes(node))
        _absorb_batch_norm(draft, node, bank)
        filters, bias = (draft.constants[name] for name in node.input[1:])
        output, pieces = node.output[0], split(bank)
        names = [output] if len(pieces) == 1 else [f"{output}/{index}" for index in range(len(pieces))]
        folded = []
        for name, piece in zip(names, pieces, strict=True):
            inputs = [
                node.input[0],
                draft.add_constant(f"{name}/dense", piece.expand(filters)),
                draft.add_constant(f"{name}/dense_bias", np.tile(bias, len(piece.slices))),
            ]
            shape = {"kernel_shape": [piece.size] * 2, "strides": [bank.stride] * 2, **_window(piece)}
            folded.append(helper.make_node("Conv", inputs, [name], f"{name}/conv", **shape))
        if len(pieces) > 1:
            folded.append(helper.make_node("Concat", names, [output], f"{output}/concat", axis=1))
        place = draft.nodes.index(node)
        draft.nodes[place : place + 1] = folded
    return draft.finish()


def bind_plugin(model: ModelProto, fourier: bool = False) -> ModelProto:
    """Make each bank a layer of the TensorRT plugin, with the residual sum and the ReLU that follow it.

    With `fourier`, the banks that suit that kernel use it.
    The function goes, since TensorRT up to 10.6 would silently prefer it.
    """
    draft = _without_function(model)
    for node in list(filter(_is_bank, draft.nodes)):
        bank = Bank.from_attributes(attributes(node))
        _absorb_batch_norm(draft, node, bank)
        filters = draft.constants[node.input[1]]
        rows = filters.transpose(0, 2, 3, 1).reshape(len(filters), -1)
        inputs = [node.input[0], draft.add_constant(f"{node.output[0]}/rows", rows), node.input[2]]
        fused = [node]
        if (add := draft.only_reader(node.output[0], "Add")) and _adds_equal_shapes(draft, add):
            inputs += [name for name in add.input if name != node.output[0]]
            fused.append(add)
        if relu := draft.only_reader(fused[-1].output[0], "Relu"):
            fused.append(relu)
        suits = suits_fourier(bank, filters.shape[1] // bank.groups, filters.dtype.name)
        fields: dict = bank.attributes() | {"relu": int(relu is not None), "fourier": int(fourier and suits)}
        fields |= {"plugin_namespace": DOMAIN, "plugin_version": PLUGIN_VERSION}
        layer = helper.make_node(OP_TYPE, inputs, fused[-1].output, node.name, domain=DOMAIN, **fields)
        draft.nodes[draft.nodes.index(fused.pop())] = layer  # the last place, where the residual is ready
        for replaced in fused:
            draft.nodes.remove(replaced)
    draft.model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    return draft.finish()


def _is_bank(node: NodeProto) -> bool:
    return (node.domain, node.op_type) == (DOMAIN, OP_TYPE)


def _without_function(model: ModelProto) -> Draft:
    draft = Draft(model)
    for entries in (draft.model.functions, draft.model.opset_import):
        for index in reversed(range(len(entries))):
            if entries[index].domain == DOMAIN:
                del entries[index]
    return draft


def _absorb_batch_norm(draft: Draft, node: NodeProto, bank: Bank) -> None:
    """Make the filters constants, and fold in the batch norm after `node` if the copies share its terms."""
    filters, bias = map(draft.evaluate, node.input[1:])
    if filters is None or bias is None:
        raise FbnError(f"The filters of {node.name} depend on the network's input. A filter bank's must be fixed.")
    norm = draft.only_reader(node.output[0], "BatchNormalization")
    if norm is None or any(draft.evaluate(name) is None for name in norm.input[1:]):
        return
    terms = np.array([draft.constants[name] for name in norm.input[1:]], np.float64).reshape(4, bank.copies, -1)
    if (terms != terms[:, :1]).any():
        return
    scale, shift, mean, variance = terms[:, 0]
    gain = scale / np.sqrt(variance + attributes(norm).get("epsilon", 1e-5))
    name = node.output[0] = norm.output[0]
    node.input[1] = draft.add_constant(f"{name}/filters", (filters * gain[:, None, None, None]).astype(filters.dtype))
    node.input[2] = draft.add_constant(f"{name}/bias", ((bias - mean) * gain + shift).astype(bias.dtype))
    draft.nodes.remove(norm)


def _adds_equal_shapes(draft: Draft, add: NodeProto) -> bool:
    """Whether a sum is known not to broadcast."""
    if not all(name in draft.types for name in add.input):
        return False
    first, second = (draft.types[name].tensor_type.shape.dim for name in add.input)
    return len(first) == 4 and first == second and all(size.WhichOneof("value") for size in first)


def _window(piece: Piece) -> dict:
    return {"pads": [piece.padding] * 4, "dilations": [piece.dilation] * 2}


def _tables(bank: Bank, pieces: list[Piece], channels: int) -> dict:
    """The attributes that the function's body reads. Its constants are tensors: ONNX Runtime 1.19 misreads lists."""
    taps = bank.size**2
    tables = {"strides": [bank.stride] * 2, "taps_shape": _integers([0, bank.groups, -1, taps])}
    for index, piece in enumerate(pieces):
        copies = len(piece.slices)
        values = _window(piece) | {
            "slices": _integers(piece.slices % (bank.groups + 1)),
            "stencil": numpy_helper.from_array(piece.stencil.reshape(copies, taps, -1).astype(np.float32)),
            "rows_shape": _integers([copies, -1, taps]),
            "dense_shape": _integers([-1, channels, piece.size, piece.size]),
            "repeats": _integers([copies]),
        }
        tables |= {f"{name}{index}": value for name, value in values.items()}
    return tables


def _integers(values: ArrayLike) -> TensorProto:
    return numpy_helper.from_array(np.array(values, np.int64))


def _function(names: list[str], pieces: int, opset: int) -> FunctionProto:
    outputs = ", ".join(f"Y{index}" for index in range(pieces))
    return onnx.parser.parse_function(
        _FUNCTION.format(
            domain=DOMAIN,
            opset=opset,
            name=OP_TYPE,
            attributes=", ".join(names),
            pieces="".join(_PIECE.format(i=index) for index in range(pieces)),
            join=f"Concat<axis = 1>({outputs})" if pieces > 1 else "Identity(Y0)",
        )
    )
