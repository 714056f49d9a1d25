"""The node's function, its lowerings and FP16, on ONNX Runtime against the float64 reference."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

from fbn_runtime.graphs.bank import attach_function, bind_plugin, fold
from fbn_runtime.graphs.half import to_half
from tests.banks import exported, relative_error

REWRITES = {
    "function": (lambda model: model, 1e-6),
    "function-again": (attach_function, 1e-6),
    "folded": (fold, 1e-6),
    "fp16": (to_half, 2e-3),
    "fp16-folded": (lambda model: fold(to_half(model)), 2e-3),
}


def operators(model):
    return [node.op_type for node in model.graph.node]


def parse(graph):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18, "fbn": 1]> {graph}')


@pytest.mark.parametrize(("rewrite", "tolerance"), REWRITES.values(), ids=REWRITES)
@pytest.mark.parametrize("name", ["rot8", "scales"])
def test_every_rewrite_keeps_the_answer(name, rewrite, tolerance):
    model, pixels, expected = exported(name, None)
    before = model.SerializeToString()
    rewritten = rewrite(model)
    onnx.checker.check_model(rewritten, full_check=True)
    (found,) = onnxruntime.InferenceSession(rewritten.SerializeToString()).run(None, {"images": pixels})
    assert found.dtype == np.float32 and relative_error(found, expected) < tolerance
    assert model.SerializeToString() == before


def test_the_node_holds_only_canonical_filters_with_batch_norm_inside():
    model = exported("rot8", None)[0]
    shapes = {tensor.name: tuple(tensor.dims) for tensor in model.graph.initializer}
    banks = [node for node in model.graph.node if node.op_type == "FilterBankConv"]
    assert [shapes[node.input[1]] for node in banks] == [(4, 3, 3, 3), (8, 32, 3, 3), (8, 32, 1, 1)]
    assert "BatchNormalization" not in operators(model)


def test_scales_fold_to_dilated_convolutions():
    folded = fold(exported("scales", None)[0])
    assert not folded.functions and "FilterBankConv" not in operators(folded)
    assert max(tensor.dims[-1] for tensor in folded.graph.initializer if len(tensor.dims) == 4) == 3


def test_the_plugin_takes_over_sums_and_relus_and_the_function_goes():
    bound = bind_plugin(to_half(exported("rot8", None)[0]))
    layers = [node for node in bound.graph.node if node.domain == "fbn"]
    relus = [onnx.helper.get_node_attr_value(node, "relu") for node in layers]
    assert [len(node.input) for node in layers] == [3, 3, 4] and relus == [1, 0, 1]
    assert not bound.functions and not {"Add", "Relu"} & set(operators(bound))
    onnx.checker.check_model(bound)


@pytest.mark.parametrize(
    ("tail", "kept"),
    [
        ("z = Add(y, shift)", "Add"),
        ("r = Relu(y)\n z = Sub(r, y)", "Relu"),
        ("z = BatchNormalization(y, uneven, uneven, uneven, uneven)", "BatchNormalization"),
    ],
    ids=["a-sum-that-broadcasts", "read-twice", "norm-not-shared"],
)
def test_what_cannot_be_fused_stays(tail, kept):
    model = parse(f"""g (float[N, 1, 4, 4] x) => (float[N, 2, 4, 4] z)
        <float[1, 1, 1, 1] w = {{2}}, float[1] b = {{0}}, float[1, 2, 1, 1] shift = {{1, 2}},
         float[2] uneven = {{1, 2}}> {{
        y = fbn.FilterBankConv<size = 1, form = 0, lifting = 1, stride = 1, padding = 0,
            transforms = [1., 0., 0., 0., 1., 0., 0., 0., 1., -1., 0., 0., 0., 1., 0., 0., 0., 1.]>(x, w, b)
        {tail} }}""")
    assert kept in operators(bind_plugin(attach_function(model)))


@pytest.mark.parametrize(
    "norm",
    [
        "n = ReduceL2(y)",
        "s = Mul(y, y)\n t = ReduceSum(s)\n n = Sqrt(t)",
        "s = Pow(y, two)\n t = ReduceMean(s)\n n = Sqrt(t)",
        "l = LayerNormalization(y, ones)\n n = Abs(l)",
        "n = Mul(y, huge)",
        "n = Mul(y, tiny)",
    ],
)
def test_half_keeps_what_would_overflow_or_vanish_in_float(norm):
    """ONNX's reference evaluator really computes in FP16, where ONNX Runtime would widen."""
    model = parse(f"""g (float[1, 2] x) => (float[1, 2] z)
        <float[2, 2] w = {{100, 0, 0, 100}}, float[2] ones = {{1, 1}}, float two = {{2}},
         float huge = {{1e6}}, float tiny = {{1e-12}}>
        {{ y = MatMul(x, w)\n {norm}\n z = Div(y, n) }}""")
    half, inputs = to_half(model), {"x": np.float32([[3, 40]])}
    onnx.checker.check_model(half, full_check=True)
    assert relative_error(*(ReferenceEvaluator(each).run(None, inputs)[0] for each in (half, model))) < 1e-3
    assert {tensor.name: tensor.data_type for tensor in half.graph.initializer}["w/fp16"] == TensorProto.FLOAT16
