import dataclasses
import sys
from collections import Counter

import numpy as np
import onnx
import pytest

from fbn_runtime.backends import cpu_cache, open_backend
from fbn_runtime.bundle import Bundle, largest_distance
from fbn_runtime.graphs.transformer import round_weights


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FBN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cpu_cache, "LEAST_BYTES", 0)
    return tmp_path / "cache" / "onnxruntime"


@pytest.fixture
def transformer(timm_bundle):
    return timm_bundle("test_vit").bundle


@pytest.fixture(params=["fp32", "int8"])
def bundle(request, bundle_file, transformer):
    return transformer if request.param == "int8" else Bundle.load(bundle_file)


def embeddings(bundle):
    return open_backend("cpu", bundle).embed(bundle.probe_pixels)


def test_second_start_uses_the_cache_and_gives_the_same_bits(cache, bundle):
    first = embeddings(bundle)
    (weights,) = cache.glob("*/weights")
    written = weights.stat().st_mtime_ns
    assert np.array_equal(embeddings(bundle), first)
    assert weights.stat().st_mtime_ns == written


@pytest.mark.parametrize("name", ["weights", "graph.onnx", "*.npy"])
@pytest.mark.parametrize("damage", [lambda data: data[:100], lambda data: data[::-1]], ids=["cut", "scrambled"])
def test_damaged_cache_is_made_again(cache, bundle, name, damage):
    first = embeddings(bundle)
    (path,) = cache.glob(f"*/{name}")
    damaged = damage(path.read_bytes())
    path.write_bytes(damaged)
    assert np.array_equal(embeddings(bundle), first)
    assert path.read_bytes() != damaged


def test_cache_that_cannot_be_written_is_done_without(cache, bundle):
    cache.parent.touch()
    without = embeddings(bundle)
    cache.parent.unlink()
    assert np.array_equal(embeddings(bundle), without)


def test_only_the_newest_models_are_kept(cache, bundle_file):
    for index in range(5):
        (cache / str(index)).mkdir(parents=True)
    embeddings(Bundle.load(bundle_file))
    assert len(list(cache.iterdir())) == cpu_cache.KEPT and len(list(cache.glob("*/weights"))) == 1


def test_transformer_runs_fused_and_in_int8_on_every_start(cache, transformer):
    for backend in (open_backend("cpu", transformer) for _ in range(2)):
        assert backend.precision == "int8" and 1e-3 < transformer.check(backend.embed, "int8") < 0.03
    (graph,) = cache.glob("*/graph.onnx")
    ops = Counter(node.op_type for node in onnx.load(graph, load_external_data=False).graph.node)
    assert ops["DynamicQuantizeMatMul"] == 4 * ops["MultiHeadAttention"] - 2 > 0
    assert not ops["Erf"] + ops["Softmax"]


def test_int8_answer_does_not_depend_on_the_rest_of_the_batch(cache, transformer):
    photo = transformer.probe_pixels[:1]
    glaring = np.random.default_rng(0).choice(np.uint8([0, 255]), photo.shape)
    for backend in (open_backend("cpu", transformer) for _ in range(2)):
        assert np.array_equal(backend.embed(np.concatenate([photo, glaring]))[:1], backend.embed(photo))


def test_exact_backend_is_not_served_the_cached_int8(cache, transformer):
    embeddings(transformer)
    backend = open_backend("cpu-exact", transformer)
    assert backend.precision == "fp32" and transformer.check(backend.embed, "fp32") < 1e-5


def test_convolutional_network_stays_in_fp32(cache, timm_bundle):
    assert open_backend("cpu", timm_bundle("test_resnet").bundle).precision == "fp32"


def test_transformer_stays_in_fp32_without_the_onnx_package(cache, transformer, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert open_backend("cpu", transformer).precision == "fp32"


def test_transformer_that_int8_spoils_falls_back_with_one_notice(cache, transformer, caplog):
    """A huge input channel that the next layer ignores changes nothing in FP32, and leaves the others no levels."""
    model = onnx.load_from_string(transformer.graph)
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}

    def overwrite_first(name, value):
        array = onnx.numpy_helper.to_array(tensors[name]).copy()
        array[0] = value
        tensors[name].CopyFrom(onnx.numpy_helper.from_array(array, name))

    norms = {node.output[0]: node for node in model.graph.node if node.op_type == "LayerNormalization"}
    for node in model.graph.node:
        if node.op_type == "MatMul" and node.input[0] in norms:
            overwrite_first(norms[node.input[0]].input[2], 1e5)
            overwrite_first(node.input[1], 0)
    spoilt = dataclasses.replace(transformer, graph=model.SerializeToString())
    expected = open_backend("cpu-exact", spoilt).embed(spoilt.probe_pixels)
    spoilt = dataclasses.replace(spoilt, probe_embeddings=expected)
    for backend in (open_backend("cpu", spoilt) for _ in range(2)):
        assert backend.precision == "fp32" and largest_distance(backend.embed(spoilt.probe_pixels), expected) < 1e-5
    assert caplog.text.count("INT8 failed") == 1


def test_no_two_neighbouring_weights_can_saturate_16_bits():
    weights = np.random.default_rng(0).normal(0, 1, (64, 200)).astype(np.float32)
    weights[:, 0], weights[:, 1] = 1, 0  # the worst case, and a dead output
    integers, steps = round_weights(weights)
    assert 255 * np.abs(integers[1:].astype(int) + integers[:-1]).max() < 2**15
    assert (np.abs(integers * steps - weights) <= 0.501 * steps).all()
