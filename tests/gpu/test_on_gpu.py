"""Everything that only a GPU can show, against the float64 reference. Run by `make test-gpu`."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from fbn_benchmarks.drawn_fish import KINDS, draw_folders
from fbn_runtime.backends.onnxruntime import OnnxRuntimeBackend
from fbn_runtime.backends.tensorrt import open_tensorrt
from fbn_runtime.bundle import Bundle
from fbn_runtime.gpu import engines
from fbn_runtime.gpu.builder import build_plan
from fbn_runtime.gpu.runner import Runner
from fbn_runtime.graphs.bank import bind_plugin
from fbn_runtime.graphs.half import to_half
from fbn_runtime.preprocessing import Preprocessing
from fbn_training.layers.op import filter_bank_conv
from tests.banks import bundle_of, by_reference, exported, layer_and_input, relative_error

pytestmark = pytest.mark.gpu

TOLERANCE = {"fp32": 1e-4, "fp16": 1e-2}
BANKS = [("rot8", "filters"), ("rot8", "features"), ("scales", "features"), ("composition", "features")]


@pytest.fixture(autouse=True)
def exact_float32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize("channels", [(3, 5), (16, 40)], ids=["narrow", "whole-vectors"])
@pytest.mark.parametrize(("name", "form"), BANKS)
def test_op_matches_reference(name, form, channels, precision):
    layer, input = layer_and_input(name, form, channels, shape=(3, 17, 11))
    expected = by_reference(layer, input.requires_grad_())
    grad = torch.randn_like(expected)
    wanted = torch.autograd.grad(expected, (input, *layer.parameters()), grad)
    with torch.autocast("cuda", torch.float16, enabled=precision == "fp16"):
        output = layer.float().cuda()(input.float().cuda())
    found = torch.autograd.grad(output, (input, *layer.parameters()), grad.to(output))
    assert max(map(relative_error, (output, *found), (expected, *wanted))) < TOLERANCE[precision]


@pytest.mark.parametrize("form", ["filters", "features"])
def test_opcheck_and_compile(form):
    layer, input = layer_and_input("rot8", form)
    expected = by_reference(layer, input)
    layer, input = layer.float().cuda(), input.float().cuda().requires_grad_()
    torch.library.opcheck(filter_bank_conv, (input, layer.weight, layer.bias, layer.bank.to_json()))
    assert relative_error(torch.compile(layer, fullgraph=True)(input), expected) < TOLERANCE["fp32"]


@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize("lowering", ["plugin", "folded"])
@pytest.mark.parametrize(("name", "form"), BANKS)
def test_engine_matches_reference_at_any_batch(name, form, lowering, precision, caplog):
    bundle, (_, pixels, expected) = bundle_of(name, form), exported(name, form)
    assert engines.build_engine(bundle, precision, lowering).not_run is None
    backend = open_tensorrt(bundle)
    assert (backend.engine.precision, backend.engine.lowering) == (precision, lowering)
    for count in (1, 2, 5, 16, 19):
        assert relative_error(backend.embed(pixels[:count]), expected[:count]) < TOLERANCE[precision]
    assert "without a CUDA graph" not in caplog.text


@pytest.mark.parametrize("fourier", [False, True], ids=["direct", "fourier"])
@pytest.mark.parametrize("name", ["rot4", "rot8"])
def test_each_kernel_matches_reference_in_an_engine(name, fourier):
    """`build_engine` keeps only the faster one."""
    model, pixels, expected = exported(name, "filters")
    plan, _ = build_plan(bind_plugin(to_half(model), fourier))
    assert relative_error(Runner(plan).run(pixels), expected) < TOLERANCE["fp16"]


@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize(("name", "form"), BANKS)
def test_onnx_runtime_matches_reference(name, form, precision):
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    model, pixels, expected = exported(name, form)
    backend = OnnxRuntimeBackend((to_half(model) if precision == "fp16" else model).SerializeToString(), "cuda")
    assert relative_error(backend.embed(pixels), expected) < TOLERANCE[precision]


def test_a_plugin_engine_reloads_in_a_fresh_process(tmp_path):
    bundle = bundle_of()
    bundle.save(tmp_path / "model.fbn")
    engines.build_engine(bundle, "fp16", "plugin")
    code = """if True:
        import sys
        sys.modules.update(torch=None, onnx=None)  # so it cannot have been rebuilt
        from fbn_runtime.backends import open_backend
        from fbn_runtime.bundle import Bundle
        print(open_backend("tensorrt", Bundle.load(sys.argv[1])).engine.plugin_layers)"""
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path / "model.fbn"], text=True) == "3\n"


def test_auto_is_timed_and_serves_threads_and_frames(caplog):
    bundle, (_, pixels, expected) = bundle_of(), exported("rot8", None)
    assert engines.build_engine(bundle).seconds > 0
    backend = open_tensorrt(bundle)
    with ThreadPoolExecutor(4) as pool:
        assert relative_error(np.concatenate(list(pool.map(backend.embed, pixels[:, None]))), expected) < 1e-2
    # A small frame gets the CPU's own pixels. The GPU's may be one level off, as OpenCV interpolates in fixed point.
    for shape, limit in (((37, 23), 1e-5), ((1080, 1920), TOLERANCE["fp16"]), ((500, 37), TOLERANCE["fp16"])):
        frames = np.random.default_rng(0).integers(256, size=(4, *shape, 3), dtype=np.uint8)
        frames[:, ::2, ::2] = frames[:, :1, :1]  # or all would shrink to the same grey
        for frame in (*frames, *frames[..., ::-1]):
            on_cpu = backend.embed(bundle.preprocessing.pixels(frame)[None])
            assert relative_error(backend.embed_frame(frame), on_cpu) < limit
    assert len(backend._frames._resizes) == 4 and "resized on the CPU" not in caplog.text


def test_runners_capture_their_graphs_side_by_side(caplog):
    _, pixels, expected = exported("rot8", None)
    plan = engines.build_engine(bundle_of(), "fp32", "plugin").plan
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda runner: runner.run(pixels), [Runner(plan) for _ in range(4)]))
    assert max(relative_error(output, expected) for output in outputs) < TOLERANCE["fp32"]
    assert "without a CUDA graph" not in caplog.text


def test_a_model_that_fp16_spoils_gets_an_fp32_engine_and_one_notice(caplog):
    """FP16 rounds 2051 to 2052. An overflow would not do, since TensorRT may keep fused sums in FP32."""
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18]>
        g (uint8[N, 1, 1, 3] images) => (float[N, 2] embeddings) <float[3, 2] w = {2051, 4, -2048, 0, 0, 0}> {
            pixels = Cast<to = 1>(images)
            flat = Flatten(pixels)
            sums = MatMul(flat, w)
            axes = Constant<value = int64[1] {1}>()
            length = ReduceL2(sums, axes)
            embeddings = Div(sums, length) }""")
    probes = np.ones((1, 1, 1, 3), np.uint8), np.float32([[0.6, 0.8]])
    bundle = Bundle(model.SerializeToString(), Preprocessing(1), "fp32", "cancels", *probes)
    assert [open_tensorrt(bundle).engine.precision for _ in range(2)] == ["fp32", "fp32"]
    assert caplog.text.count("FP16 failed") == 1


def test_the_four_commands_run_on_tensorrt(tmp_path, monkeypatch):
    def run(command):
        name, *arguments = command.split()
        package = {"fbn-train": "fbn_training", "fbn-export": "fbn_export", "fbn-edge": "fbn_runtime"}[name]
        code = f"from {package}.cli import main; main()"  # a bare checkout has no scripts
        return subprocess.check_output([sys.executable, "-c", code, *arguments], cwd=tmp_path, text=True)

    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.setenv("FBN_BACKEND", "tensorrt")
    draw_folders(tmp_path / "base", list(KINDS)[:4], 20)
    draw_folders(tmp_path / "shots", ["new_fish"], 5)
    run("fbn-train --data base --epochs 2")
    assert "not run" not in run("fbn-export --to trt")
    run("fbn-edge enroll --class new_fish --images shots")
    records = [json.loads(line) for line in run("fbn-edge predict shots --json").splitlines()]
    assert len(records) == 5 and any(record["top"][0]["label"] == "new_fish" for record in records)


@pytest.mark.parametrize(
    "chosen",
    ["op_matches or test_kernels.py", "in_an_engine or threads_and_frames"],
    ids=["torch-alone", "tensorrt"],
)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_compute_sanitizer_is_clean(tool, chosen, monkeypatch):
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path="/usr/local/cuda/bin")
    assert sanitizer, "compute-sanitizer comes with the CUDA toolkit"
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")  # or an overrun lands inside PyTorch's pool
    ours = [f"--kernel-name=kne={name}" for name in ("convolve", "fourier", "mix", "halve", "interpolate")]
    options = [f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no", *ours]
    tests = [__file__, Path(__file__).parents[1] / "plugins", "--gpu", "-m", "gpu", "-k", chosen]
    subprocess.run([sanitizer, *options, sys.executable, "-m", "pytest", *tests], check=True)
