"""The real TensorRT parser and builder, the plugin and the cache. TensorRT-RTX needs no GPU for any of it."""

import contextlib
import ctypes
import dataclasses
import itertools
import json
import logging
import signal
import subprocess
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from fbn_runtime.bundle import Bundle
from fbn_runtime.errors import FbnError
from fbn_runtime.gpu import device, engines, library
from fbn_runtime.preprocessing import Preprocessing
from tests import shim
from tests.banks import bundle_of, by_reference, layer_and_input, needs, relative_error


@pytest.fixture(autouse=True)
def trt(monkeypatch, tmp_path):
    monkeypatch.setenv("FBN_CACHE", str(tmp_path / "cache"))
    if not needs(library.is_rtx):
        needs(device.driver_version)
    return library.tensorrt()


@pytest.fixture
def no_gpu():
    with contextlib.suppress(FbnError):
        device.driver_version()
        pytest.skip("tests a machine without a GPU")


def python(code, *arguments):
    result = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", ["rot8", "scales"], ids=["resampled-filters", "sampled-features"])
def test_engines_hold_plugin_layers_only_when_asked(name, precision):
    plugin, folded = (engines.build_engine(bundle_of(name), precision, how) for how in ("plugin", "folded"))
    assert (plugin.precision, plugin.lowering, plugin.plugin_layers) == (precision, "plugin", 3)
    assert (folded.precision, folded.lowering, folded.plugin_layers) == (precision, "folded", 0)
    assert b"transforms" in plugin.plan and b"transforms" not in folded.plan  # the plugin's serialised field


def test_without_a_gpu_the_default_is_fp16_folded_and_not_run(no_gpu):
    engine = engines.build_engine(bundle_of())
    assert (engine.precision, engine.lowering, engine.error) == ("fp16", "folded", None)
    assert "NVIDIA driver" in engine.not_run


@pytest.mark.parametrize(
    ("lowering", "seconds", "chosen"),
    [
        ("auto", (3, 2, 1), (3, 2)),
        ("auto", (1, 3, 2), (0, 0)),
        ("auto", (3, 2, None), (3, 0)),
        ("plugin", (1, 2, 3), (3, 0)),
    ],
    ids=["fourier-wins", "folded-wins", "fourier-fails", "direct-wins"],
)
def test_the_clock_chooses_among_engines_that_pass(lowering, seconds, chosen, no_gpu, monkeypatch, caplog):
    """The engines are real. The times, of the folded, direct and Fourier ones, stand in for a GPU."""

    def timed(*arguments, build=engines._build):
        engine = build(*arguments)
        if (time := seconds[bool(engine.plugin_layers) + bool(engine.fourier_layers)]) is None:
            raise FbnError("The probes came out wrong.")
        return dataclasses.replace(engine, seconds=time, not_run=None)

    monkeypatch.setattr(engines, "_build", timed)
    engine = engines.build_engine(bundle_of(), lowering=lowering)
    assert (engine.plugin_layers, engine.fourier_layers) == chosen and engines.cached_engine(bundle_of()) == engine
    assert ("Fourier plugin engine is passed over" in caplog.text) == (None in seconds)


def test_an_untimed_plugin_never_uses_the_fourier_kernel(no_gpu):
    assert engines.build_engine(bundle_of(), lowering="plugin").fourier_layers == 0


def test_what_was_built_is_used_and_is_rebuilt_alike_when_stale(caplog):
    bundle = bundle_of()
    built = engines.build_engine(bundle, "fp32", "plugin")
    assert engines.cached_engine(bundle) == built and "Building" not in caplog.text

    with zipfile.ZipFile(engines.cache_path(bundle)) as archive:
        record = json.loads(archive.read("record.json"))
    with zipfile.ZipFile(engines.cache_path(bundle), "w") as archive:
        archive.writestr("plan", b"from another TensorRT")
        archive.writestr("record.json", json.dumps(record | {"stamp": "tensorrt 8.6"}))
    rebuilt = engines.cached_engine(bundle)
    assert (rebuilt.precision, rebuilt.lowering) == ("fp32", "plugin") and len(rebuilt.plan) > 1000


@pytest.mark.parametrize("damage", [lambda data: data[:-50], lambda data: data[:999] + b"\xaa\x55" + data[1001:]])
def test_a_damaged_cache_is_rebuilt_once(damage, caplog):
    bundle = bundle_of()
    engines.build_engine(bundle, lowering="folded")
    path = engines.cache_path(bundle)
    path.write_bytes(damage(path.read_bytes()))
    assert engines.cached_engine(bundle) == engines.cached_engine(bundle)
    assert caplog.text.count("Building") == 1


def test_an_unwritable_cache_still_gives_an_engine(tmp_path, caplog):
    (tmp_path / "cache").write_text("a file, where a folder should be")
    assert engines.build_engine(bundle_of(), lowering="folded").plan and "cannot be kept" in caplog.text


def test_a_failed_build_is_not_tried_at_every_start(caplog, monkeypatch):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18]>
        g (uint8[N, 1, 1, 3] images) => (float[N, 1] embeddings) {
            pixels = Cast<to = 1>(images)
            embeddings = NoSuchOperator(pixels) }""")
    probes = np.ones((1, 1, 1, 3), np.uint8), np.float32([[1]])
    bundle = Bundle(model.SerializeToString(), Preprocessing(1), "fp32", "unbuildable", *probes)
    for words in ("^TensorRT cannot read", "failed earlier: TensorRT cannot read.*fbn-export"):
        with pytest.raises(FbnError, match=words):
            engines.cached_engine(bundle)
    assert caplog.text.count("Building") == 1
    with pytest.raises(FbnError, match=r"^TensorRT cannot read"):  # asked for outright
        engines.build_engine(bundle)
    monkeypatch.setattr(engines, "BUILD", engines.BUILD + 1)  # as after an upgrade
    with pytest.raises(FbnError, match=r"^TensorRT cannot read"):
        engines.cached_engine(bundle)


@pytest.mark.parametrize("kind", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])
@pytest.mark.parametrize("message", [1, 40], ids=["at-once", "later"])
def test_a_signal_inside_tensorrts_logger_ends_the_build(kind, message, caplog):
    bundle, count = bundle_of(), itertools.count(1)

    def interrupt(record):
        if record.msg.startswith("TensorRT:") and next(count) == message:
            signal.raise_signal(kind)

    caplog.set_level(logging.DEBUG, "fbn")
    earlier = signal.signal(kind, signal.default_int_handler)
    logging.getLogger("fbn").addFilter(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            engines.cached_engine(bundle)
        assert signal.getsignal(kind) is signal.default_int_handler
    finally:
        logging.getLogger("fbn").removeFilter(interrupt)
        signal.signal(kind, earlier)
    assert not engines.cache_path(bundle).parent.exists()  # neither an engine, nor a failure to remember


def test_a_build_that_a_programs_own_handler_stops_is_no_failure(caplog):
    caplog.set_level(logging.DEBUG, "fbn")
    bundle, received = bundle_of(), []

    def interrupt(record):
        if record.msg.startswith("TensorRT:"):
            signal.raise_signal(signal.SIGTERM)

    earlier = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    logging.getLogger("fbn").addFilter(interrupt)
    try:
        with pytest.raises(InterruptedError):
            engines.cached_engine(bundle)
    finally:
        logging.getLogger("fbn").removeFilter(interrupt)
        signal.signal(signal.SIGTERM, earlier)
    assert received and not engines.cache_path(bundle).parent.exists()


def test_precision_cannot_be_regained():
    with pytest.raises(FbnError, match="FP16 bundle cannot give an FP32 engine"):
        engines.build_engine(dataclasses.replace(bundle_of(), precision="fp16"), "fp32")


def test_a_device_builds_without_torch_or_onnx_runtime(tmp_path):
    bundle_of().save(tmp_path / "model.fbn")
    code = """if True:
        import sys
        sys.modules.update(torch=None, onnxruntime=None)
        from fbn_runtime import bundle
        from fbn_runtime.gpu import engines
        print(engines.build_engine(bundle.Bundle.load(sys.argv[1]), lowering="plugin").plugin_layers)"""
    assert python(code, tmp_path / "model.fbn") == "3\n"


def test_the_backend_fails_before_any_heavy_import(no_gpu):
    code = """if True:
        import sys
        from fbn_runtime.backends.tensorrt import open_tensorrt
        try:
            open_tensorrt(None)
        except Exception as error:
            print(type(error).__name__, {"onnx", "cuda", "pycuda", "tensorrt", "tensorrt_rtx"} & set(sys.modules))"""
    assert python(code) == "FbnError set()\n"


@pytest.mark.parametrize(("name", "dtype", "fourier"), [("composition", "float32", 0), ("rot8", "float16", 1)])
def test_a_plugin_made_from_its_serialised_fields_launches_the_right_work(name, dtype, fourier, trt, monkeypatch):
    """TensorRT cannot call `enqueue` without a GPU, so this does, with the shim for a driver."""
    from fbn_plugins import driver, plugin

    launched = []
    monkeypatch.setattr(driver, "submit", lambda launch, _: (launched.append(launch.kernel.name), shim.submit(launch)))
    layer, input = layer_and_input(name, channels=(2, 3), stride=2)
    values = {
        name: np.array(value, np.float32 if name == "transforms" else np.int32, ndmin=1)
        for name, value in (layer.bank.attributes() | {"relu": 1, "fourier": fourier}).items()
    }
    fields = [
        trt.PluginField(name, array, getattr(trt.PluginFieldType, array.dtype.name.upper()))
        for name, array in values.items()
    ]
    creator = plugin.register(trt)
    built = creator.create_plugin("layer", trt.PluginFieldCollection(fields), trt.TensorRTPhase.BUILD)
    loaded = creator.create_plugin("layer", built.get_fields_to_serialize(), trt.TensorRTPhase.RUNTIME)
    for each in (built, loaded):  # TensorRT 10.3 expects to own a plugin, and corrupts the heap if Python frees one
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(each))

    expected = by_reference(layer, input).relu()
    tensors = input, layer.weight.permute(0, 2, 3, 1).flatten(1), layer.bias, expected * np.nan
    tensors = [tensor.detach().to(getattr(torch, dtype)).contiguous() for tensor in tensors]
    if dtype == "float16":  # HWC8, which these channels fill
        tensors[::3] = [maps.contiguous(memory_format=torch.channels_last) for maps in tensors[::3]]
    descs = [trt.PluginTensorDesc() for _ in tensors]
    for desc, tensor in zip(descs, tensors, strict=True):
        desc.dims, desc.type = trt.Dims(tensor.shape), getattr(trt, dtype)
    addresses = [tensor.data_ptr() for tensor in tensors]
    loaded.enqueue(descs[:3], descs[3:], addresses[:3], addresses[3:], 0, 0)
    assert launched == ["fourier" if fourier else "convolve"]
    assert relative_error(tensors[3], expected) < (1e-3 if dtype == "float16" else 1e-6)


def test_importing_rtx_first_never_aborts(tmp_path):
    """Its parser kills the process if it meets a plugin and cannot open the library name that the wheel lacks."""
    if not library.is_rtx():
        pytest.skip("tests TensorRT-RTX")
    bundle_of().save(tmp_path / "model.fbn")
    code = """if True:
        import sys, tensorrt_rtx
        from fbn_runtime import bundle, errors
        from fbn_runtime.gpu import engines
        try:
            print(engines.build_engine(bundle.Bundle.load(sys.argv[1]), lowering="plugin").lowering)
        except errors.FbnError as error:
            print(error)"""
    has_its_name = (Path(find_spec("tensorrt_rtx_libs").origin).parent / "libtensorrt_rtx.so").exists()
    expected = "plugin" if has_its_name else "tensorrt_rtx was imported before"
    assert python(code, tmp_path / "model.fbn").startswith(expected)


def test_bindings_that_misread_a_plugins_fields_are_refused(monkeypatch):
    monkeypatch.setattr(library, "_reads_fields", lambda: False)
    with pytest.raises(FbnError, match="numpy<2"):
        engines.build_engine(bundle_of(), "fp16", "plugin")
