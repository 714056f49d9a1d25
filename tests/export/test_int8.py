from collections import Counter

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx import numpy_helper

from fbn_benchmarks.int8 import int8
from fbn_export.int8 import search
from fbn_export.int8.calibration import channel_peaks
from fbn_export.int8.equalisation import equalise
from fbn_export.int8.five_shot import FiveShot
from fbn_export.int8.graph import Graph
from fbn_export.int8.qdq import integer_tensors
from fbn_export.int8.rounding import LEVELS, round_filters
from fbn_export.int8.search import Quantiser, quantise
from fbn_export.samples import Sample, draw_sample, generated_images
from fbn_runtime.backends import cpu_cache
from fbn_runtime.backends.onnxruntime import NARROW_WEIGHTS, OnnxRuntimeBackend
from fbn_runtime.data.folders import class_folders
from fbn_runtime.errors import FbnError
from fbn_runtime.preprocessing import Preprocessing

PIXELS = generated_images(32, 16)
NETWORKS = pytest.mark.parametrize(
    "name", ["test_resnet", "test_efficientnet", "test_vit"], ids=["residual", "depthwise-and-gated", "transformer"]
)


def model_of(export):
    return onnx.load_from_string(export.bundle.graph)


def distance(one, other):
    return np.linalg.norm(OnnxRuntimeBackend(one).embed(PIXELS) - OnnxRuntimeBackend(other).embed(PIXELS), axis=1).max()


def kernels(graph, folder):
    """The ops that the CPU backend really runs."""
    OnnxRuntimeBackend(graph, save_to=folder / "optimised.onnx")
    return Counter(node.op_type for node in onnx.load(folder / "optimised.onnx").graph.node)


@pytest.fixture(scope="module")
def sample(base):
    return draw_sample(class_folders(base), Preprocessing(32), 500)


def chain(layers, offset_after=()):
    """Pointwise convolutions. Some add a large offset for the next to take away, which drowns 8 bits."""
    rng = np.random.default_rng(0)
    constants, lines, offset = {"grey": np.array(128)}, [], np.zeros(3)
    for index in range(layers):
        weights = rng.normal(0, 1, (8, 3)) if index == 0 else np.linalg.qr(rng.normal(0, 1, (8, 8)))[0]
        bias = -weights @ offset
        offset = np.full(8, 3e4 * (index in offset_after))
        constants |= {f"w{index}": weights[..., None, None], f"b{index}": bias + offset}
        lines.append(f"x{index + 1} = Conv(x{index}, w{index}, b{index})")
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 18]>
        chain (uint8[N, 32, 32, 3] images) => (float[N, 8] embeddings) {{
            floats = Cast<to = 1>(images)
            planes = Transpose<perm = [0, 3, 1, 2]>(floats)
            x0 = Sub(planes, grey)
            {" ".join(lines)}
            peaks = GlobalMaxPool(x{layers})
            features = Flatten(peaks)
            embeddings = LpNormalization<axis = 1>(features)
        }}""")
    model.graph.initializer.extend(numpy_helper.from_array(np.float32(constants[name]), name) for name in constants)
    return model


@NETWORKS
def test_equalisation_evens_the_channels_and_changes_no_output(timm_bundle, name):
    graph = Graph.simplified(model_of(timm_bundle(name)))
    tensors = integer_tensors(graph, [layer.output[0] for layer in graph.layers()])
    before = channel_peaks(graph, tensors, PIXELS)
    promised = equalise(graph, tensors, before)
    after = channel_peaks(graph, tensors, PIXELS)
    assert distance(graph.finish().SerializeToString(), timm_bundle(name).bundle.graph) < 1e-4
    for tensor in tensors:
        np.testing.assert_allclose(after[tensor], promised[tensor], rtol=1e-2, atol=1e-4)
    evenness = [np.mean([peak.mean() / peak.max() for peak in peaks.values()]) for peaks in (before, after)]
    assert evenness[1] > 1.2 * evenness[0]


@NETWORKS
def test_every_layer_gets_an_integer_kernel_in_the_form_that_tensorrt_takes(timm_bundle, name, tmp_path):
    quantiser = Quantiser(model_of(timm_bundle(name)), PIXELS)
    graph = quantiser.build(quantiser.layers)
    assert 0 < distance(graph, timm_bundle(name).bundle.graph) < 0.05
    found = kernels(graph, tmp_path)
    assert found["QLinearConv"] + found["MatMulIntegerToFloat"] + found["QLinearMatMul"] == len(quantiser.layers)

    model = onnx.load_from_string(graph)
    onnx.checker.check_model(model, full_check=True)
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    zero_points = [constants[node.input[2]] for node in model.graph.node if node.op_type.endswith("uantizeLinear")]
    assert max(np.abs(value).max() for key, value in constants.items() if key.endswith(NARROW_WEIGHTS)) == LEVELS
    assert all(zero.dtype == np.int8 and not zero.any() for zero in zero_points)


def test_float_layer_between_integer_ones_stays_in_float(tmp_path):
    quantiser = Quantiser(chain(3), PIXELS)
    graph = quantiser.build(quantiser.layers[::2])
    assert kernels(graph, tmp_path)["QLinearConv"] == 2
    assert distance(graph, chain(3).SerializeToString()) < 0.05


@pytest.mark.parametrize(("name", "level"), [(NARROW_WEIGHTS, LEVELS), ("int8", 127)], ids=["today", "released"])
def test_largest_weights_on_white_pixels_do_not_saturate(name, level):
    """The worst case for x86 without VNNI, which adds two products in 16 bits."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 18]>
        sum (uint8[N, 4, 4, 4] images) => (float[N, 8, 4, 4] sums)
        <float one = {{1}}, float step = {{1024}}, uint8 zero = {{0}}, int8 none = {{0}}> {{
            x = DequantizeLinear(images, one, zero)
            w = DequantizeLinear({name}_, one, none)
            y = Conv(x, w)
            q = QuantizeLinear(y, step, zero)
            sums = DequantizeLinear(q, step, zero)
        }}""")
    model.graph.initializer.append(numpy_helper.from_array(np.full((8, 4, 1, 1), level, np.int8), f"{name}_"))
    sums = OnnxRuntimeBackend(model.SerializeToString()).embed(np.full((1, 4, 4, 4), 255, np.uint8))
    np.testing.assert_allclose(sums, 4 * 255 * level, atol=512)


def test_sensitive_layers_are_found_and_kept_in_float(sample):
    graph, cost = quantise(chain(12, offset_after=[4]), sample)
    model = onnx.load_from_string(graph)
    weights = [node.input[1] for node in model.graph.node if node.op_type == "Conv"]
    assert not weights[4].endswith("/weights") and not weights[5].endswith("/weights")
    assert 2 <= cost.in_float <= 6 and cost.before - cost.after <= 1
    assert (cost.images, cost.classes) == (72, 4)


def test_network_that_no_mix_cures_is_refused(sample):
    with pytest.raises(FbnError, match="does not bear INT8"):
        quantise(chain(4, offset_after=[0, 1, 2]), sample)


def test_loss_of_accuracy_alone_is_refused(sample, monkeypatch):
    monkeypatch.setattr(search, "MAX_ERROR", 2)
    with pytest.raises(FbnError, match="points of five-shot accuracy"):
        quantise(chain(4, offset_after=[0, 1, 2]), sample)


@pytest.mark.parametrize("labels", [[0] * 96, list(range(16)) * 6], ids=["one-class", "no-queries"])
def test_sample_that_cannot_measure_the_cost_is_refused(sample, labels):
    with pytest.raises(FbnError, match="too few"):
        quantise(chain(2), Sample(sample.pixels, np.array(labels)))


@pytest.mark.parametrize(("groups", "width"), [(1, 27), (8, 9), (1, 600)], ids=["dense", "depthwise", "two-blocks"])
def test_rounding_beats_the_nearest_integer_on_correlated_inputs(groups, width):
    rng = np.random.default_rng(0)
    filters = rng.normal(0, 1, (32, width)).astype(np.float32)
    patches = (rng.normal(0, 1, (2000, 1)) + rng.normal(0, 0.05, (2000, groups * width))).astype(np.float32)
    integers, steps = round_filters(filters, patches, 0)

    def output_error(integers):
        return np.linalg.norm((integers * steps[:, None] - filters) @ patches[:, :width].T)

    assert output_error(integers) < 0.5 * output_error(np.rint(filters / steps[:, None]))


def test_five_shot_accuracy_is_full_for_clear_classes_and_chance_for_noise():
    rng = np.random.default_rng(0)
    labels = np.arange(4).repeat(30)
    noise = rng.normal(0, 1, (120, 16)).astype(np.float32)
    clear = np.eye(16, dtype=np.float32)[labels] + 0.05 * noise
    trial = FiveShot(clear, labels)
    assert trial.accuracy(clear) == 100
    assert 15 < trial.accuracy(noise) < 35
    assert trial.accuracy(clear, shots=np.roll(clear, 30, axis=0)) == 0


def test_dealing_puts_every_class_first():
    labels = np.array([0, 0, 0, 1, 2, 2])
    assert Sample(np.arange(6), labels).dealt().pixels.tolist() == [0, 3, 4, 1, 5, 2]


@pytest.mark.parametrize(("name", "rows"), [("test_resnet", 6), ("test_vit", 8)])
def test_race_measures_every_quantiser(timm_bundle, base, tmp_path, monkeypatch, name, rows):
    monkeypatch.setenv("FBN_CACHE", str(tmp_path))
    monkeypatch.setattr(cpu_cache, "LEAST_BYTES", 0)
    timm_bundle(name).bundle.save(model := tmp_path / "model.fbn")
    arguments = ["--model", str(model), "--photos", str(base), "--base", str(base), "--images"]
    lines = CliRunner().invoke(int8, [*arguments, "32"], catch_exceptions=False).stdout.splitlines()[2:]
    exact, *others = (float(line.split()[-3]) for line in lines)
    assert len(lines) == rows and exact == 0 and all(0 < distance < 0.3 for distance in others)
    assert "Give more" in CliRunner().invoke(int8, [*arguments, "20"]).stderr
