"""The plugin against TensorRT's own convolutions, on a stack of filter banks in FP16."""

import timeit
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from fbn_benchmarks.latency.race import Contender, NotRun, Race, Row
from fbn_plugins.bank import DOMAIN, OP_TYPE, Bank
from fbn_runtime.errors import FbnError
from fbn_runtime.gpu.builder import build_plan
from fbn_runtime.gpu.device import open_gpu
from fbn_runtime.gpu.runner import Runner
from fbn_training import transforms

if TYPE_CHECKING:
    from onnx import ModelProto

LAYERS = 8  # enough that the ends of the stack, and the copies to and from the GPU, weigh little
SIDES = {128: 28, 256: 14, 512: 7}  # the size of ResNet's maps at each width
BATCHES = (1, 32)
# Quarter turns first, so that a peer can give them one 3×3 convolution and the rest one 5×5.
QUARTERS_FIRST = transforms.named("rot8")[[0, 2, 4, 6, 1, 3, 5, 7]]


def rows() -> list[Row]:
    rotations = _bank(transforms.named("rot8"), "filters")
    kinds = [
        ("sampled 45° bank", _bank(QUARTERS_FIRST, "features"), [128], 2.0),
        ("sampled scale bank", _bank(transforms.named("scales"), "features"), [128], 1.0),
        ("rotation bank", rotations, list(SIDES), 1.0),
    ]
    engines = [
        Row(f"Plugin, {name}, {width} channels, batch {batch}", partial(_race, bank, width, batch, target))
        for name, bank, widths, target in kinds
        for width in widths
        for batch in BATCHES
    ]
    return engines + [
        Row(f"Kernels, rotation bank, {width} channels, batch {batch}", partial(_race_kernels, rotations, width, batch))
        for width in SIDES
        for batch in BATCHES
    ]


def stack(bank: Bank, width: int, side: int, batch: int) -> "ModelProto":
    """From (batch, width, 1, 1), spread over a fixed pattern, through banks and ReLUs, to each channel's mean."""
    from onnx import TensorProto, helper, numpy_helper

    from fbn_runtime.graphs.bank import attach_function

    rng = np.random.default_rng(0)
    constants = {"pattern": rng.normal(size=(1, 1, side, side)), "bias": np.zeros(width // bank.copies)}
    nodes = [helper.make_node("Mul", ["gains", "pattern"], ["maps0"])]
    for layer in range(LAYERS):
        constants[f"filters{layer}"] = rng.normal(0, (2 / 9 / width) ** 0.5, (width // bank.copies, width, 3, 3))
        inputs = [f"maps{layer}", f"filters{layer}", "bias"]
        nodes.append(helper.make_node(OP_TYPE, inputs, [f"sums{layer}"], domain=DOMAIN, **bank.attributes()))
        nodes.append(helper.make_node("Relu", [f"sums{layer}"], [f"maps{layer + 1}"]))
    nodes.append(helper.make_node("GlobalAveragePool", [f"maps{LAYERS}"], ["means"]))
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, (batch, width, 1, 1))] for name in ("gains", "means")
    ]
    tensors = [numpy_helper.from_array(value.astype(np.float32), name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "stack", ends[0], ends[1], tensors)
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid(DOMAIN, 1)]
    return attach_function(helper.make_model(graph, ir_version=10, opset_imports=opsets))


def stock_forms(model: "ModelProto", bank: Bank) -> dict[str, "ModelProto"]:
    """Each way to write the stack in standard ONNX that might be the fastest."""
    from fbn_runtime.graphs.bank import fold

    if bank.form == "filters":
        return {"folded": fold(model)}
    forms = {"a convolution for each copy": fold(model, Bank.apart)}
    if len(bank.pieces) > 1:
        return forms | {"the same, on the channels that it reads": _without_unread_channels(fold(model))}
    halves = fold(model, lambda bank: [bank.piece(slice(0, 4)), bank.piece(slice(4, 8))])
    return forms | {"one 5×5": fold(model, Bank.whole), "a 3×3 and a 5×5": halves}


def _bank(matrices: np.ndarray, form: str) -> Bank:
    return Bank(tuple(matrices.ravel().tolist()), size=3, form=form, lifting=False, stride=1, padding=1)


def _race(bank: Bank, width: int, batch: int, target: float) -> Race:
    """Ours is the faster of the plugin's kernels, as in a built engine. The other runs beside it, with no target."""
    from fbn_runtime.graphs.bank import bind_plugin, fourier_layers
    from fbn_runtime.graphs.half import to_half

    model = to_half(stack(bank, width, SIDES[width], batch))
    ours = {"fbn, direct kernel": bind_plugin(model)}
    if fourier_layers(fourier := bind_plugin(model, fourier=True)):
        ours["fbn, Fourier kernel"] = fourier
    theirs = {f"TensorRT, {name}": graph for name, graph in stock_forms(model, bank).items()}
    try:
        plans = {name: build_plan(graph)[0] for name, graph in (ours | theirs).items()}
    except FbnError as error:
        raise NotRun(str(error)) from error
    try:
        open_gpu()
    except FbnError as error:
        size, peers_size = (min(len(plans[name]) for name in names) / 2**20 for names in (ours, theirs))
        raise NotRun(f"{error} The engine is {size:.1f} MiB, and the smallest peer's {peers_size:.1f}.") from error

    def contender(name: str, target: float | None = None) -> Contender:
        runner = Runner(plans[name])
        return Contender(name, lambda gains: runner.run_named(gains)["means"], target, memory=partial(len, plans[name]))

    gains = np.random.default_rng(1).normal(size=(batch, width, 1, 1)).astype(np.float32)
    best, *rest = sorted(map(contender, ours), key=lambda each: min(timeit.repeat(partial(each.run, gains), number=50)))
    peers = [contender(name, target) for name in theirs]
    return Race(best, [*rest, *peers], inputs=[gains], tolerance=1e-2, images=batch)


def _race_kernels(bank: Bank, width: int, batch: int) -> Race:
    from fbn_benchmarks.latency.kernel_latency import race

    return race(bank, width, SIDES[width], batch, LAYERS)


def _without_unread_channels(model: "ModelProto") -> "ModelProto":
    """A larger scale reads only the later groups, so slice off the channels whose weights are all zero."""
    from onnx import helper

    from fbn_runtime.graphs.draft import Draft

    draft = Draft(model)
    for node in [node for node in draft.nodes if node.op_type == "Conv"]:
        weights, name = draft.constants[node.input[1]], f"{node.output[0]}/read"
        if first := int(weights.any(axis=(0, 2, 3)).argmax()):
            bounds = {"from": first, "to": weights.shape[1], "axis": 1}
            inputs = [draft.add_constant(f"{name}/{key}", np.array([value])) for key, value in bounds.items()]
            draft.nodes.insert(draft.nodes.index(node), helper.make_node("Slice", [node.input[0], *inputs], [name]))
            node.input[:2] = name, draft.add_constant(f"{name}/weights", weights[:, first:])
    return draft.finish()
