import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import timm

from fbn_export import sources
from fbn_export.parity import largest_error
from fbn_runtime import Recognizer
from fbn_runtime.backends.onnxruntime import OnnxRuntimeBackend
from fbn_runtime.bundle import Bundle
from fbn_runtime.errors import FbnError
from fbn_runtime.gpu import library
from fbn_runtime.gpu.engines import cached_engine
from fbn_runtime.graphs.bank import has_banks
from fbn_runtime.head.reference import READY
from fbn_runtime.outputs import ENGINE, check_output
from fbn_training.checkpoint import Checkpoint
from tests.banks import needs
from tests.bundles import save_photos


def in_new_process(folder, *arguments, without=()):
    """With another hash seed, and the packages `without` unimportable."""
    script = f"import sys; sys.modules.update(dict.fromkeys({without})); from fbn_export.cli import main; main()"
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, env=os.environ | {"PYTHONHASHSEED": "7"})


def graph_of(path):
    return onnx.load_from_string(Bundle.load(path).graph)


def assert_refused(result, code, words):
    assert result.exit_code == code
    (line,) = [line for line in result.stderr.splitlines() if line.startswith("Error: ")]
    assert words in line and result.stderr.endswith(line + "\n")


def test_bare_command_is_quiet_and_gives_the_same_bytes_anywhere(checkpoint, bundle_file, tmp_path):
    shutil.copy(checkpoint, tmp_path)
    done = in_new_process(tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert "Largest difference from torch" in done.stdout and "16 real images" in done.stdout
    assert (tmp_path / "model.fbn").read_bytes() == bundle_file.read_bytes()


def test_graph_is_portable_and_says_nothing_of_this_machine(bundle_file):
    model = graph_of(bundle_file)
    onnx.checker.check_model(model, full_check=True)
    assert model.ir_version == 10
    assert {opset.domain: opset.version for opset in model.opset_import} == {"": 18, "fbn": 1}
    assert has_banks(model) and [function.name for function in model.functions] == ["FilterBankConv"]
    assert not any(trace in bundle_file.read_bytes() for trace in (b".py", b"pkg.torch", bytes(bundle_file.parent)))


@pytest.mark.parametrize("batch", [1, 2, 7], ids=["one", "as-traced", "other"])
def test_bundle_embeds_as_torch_does(checkpoint, bundle_file, batch):
    trained = Checkpoint.load(checkpoint)
    pixels = trained.sample[-batch:]
    found = OnnxRuntimeBackend(Bundle.load(bundle_file).graph).embed(pixels)
    np.testing.assert_allclose(found, trained.embedder.embed(pixels), atol=1e-5)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_timm_network_without_images_is_checked_on_generated_ones(timm_bundle, name):
    export = timm_bundle(name)
    assert export.parity.error < 1e-4 and "generated" in export.parity.images
    assert (export.bundle.base, export.bundle.source) == (None, f"timm:{name}")


def test_strangers_give_a_bundle_a_reference_that_later_exports_keep(export, bundle_file, tmp_path):
    for kind in range(60):
        save_photos(tmp_path / "things" / str(kind), f"thing {kind}", 1)
    assert "--strangers DIR" in export(bundle_file).stdout and not Bundle.load("model.fbn").reference
    assert_refused(export("model.fbn", "--strangers", "things/0"), 1, "has 1 usable photo; expected 50")
    assert "--strangers DIR" not in export("model.fbn", "--strangers", "things").stdout
    export("model.fbn", "--precision", "fp16", "--out", "half.fbn")
    first, half = Bundle.load("model.fbn"), Bundle.load("half.fbn")
    assert first.base_classes and first.reference.deviation == half.reference.deviation > 0


@pytest.mark.parametrize("name", READY)
def test_a_ready_model_is_its_timm_network(export, name, monkeypatch):
    def offline(name, **_):
        raise OSError(f"no network to fetch {name}")

    monkeypatch.setattr(timm, "create_model", offline)
    assert_refused(export(name), 1, f"no network to fetch {READY[name].removeprefix('timm:')}")
    assert_refused(export(), 1, f"fbn-export {name}")


def test_base_folder_gives_a_bundle_its_classes(export, timm_bundle, base):
    timm_bundle("test_resnet").bundle.save("model.fbn")
    assert "4 base classes" in export("model.fbn", "--base", base).stdout
    assert Bundle.load("model.fbn").graph == timm_bundle("test_resnet").bundle.graph
    paths = sorted(base.glob("*/*.jpg"))
    labels = [prediction.top[0].label for prediction in Recognizer(backend="cpu").predict(paths)]
    assert np.mean([label == path.parent.name for label, path in zip(labels, paths, strict=True)]) > 0.6


def test_fp16_halves_the_weights_and_keeps_the_base_classes(export, bundle_file):
    assert export(bundle_file, "--precision", "fp16").exit_code == 0
    full, half = Bundle.load(bundle_file), Bundle.load("model.fbn")
    assert half.precision == "fp16" and half.base.names == full.base.names
    assert onnx.TensorProto.FLOAT16 in {tensor.data_type for tensor in graph_of("model.fbn").graph.initializer}
    assert 0 < full.check(OnnxRuntimeBackend(half.graph).embed, "fp16") < 5e-3
    assert_refused(export("model.fbn", "--precision", "fp32", "--out", "back.fbn"), 1, "only FP32 converts")


def test_folded_bundle_has_only_standard_ops(export, bundle_file):
    assert export(bundle_file, "--lowering", "folded").exit_code == 0
    assert not has_banks(graph_of("model.fbn")) and not graph_of("model.fbn").functions


def test_new_size_needs_and_gets_new_base_statistics(export, checkpoint, bundle_file, base):
    assert_refused(export(checkpoint, "--size", 24), 1, "Add --base DIR")
    assert_refused(export(checkpoint, "--size", 2, "--base", base), 1, "cannot take 2 px")
    assert_refused(export(bundle_file, "--size", 24), 1, "size is fixed")
    assert export(checkpoint, "--size", 24, "--base", base).exit_code == 0
    before, after = Bundle.load(bundle_file), Bundle.load("model.fbn")
    assert after.preprocessing.size == 24 and after.base.names == before.base.names
    assert np.array_equal(after.base.photos, before.base.photos)  # the held-out photos stay held out
    assert not np.allclose(after.base.means, before.base.means, atol=1e-3)


def test_int8_from_a_bundle_needs_no_torch(bundle_file, base, tmp_path):
    done = in_new_process(tmp_path, bundle_file, "--precision", "int8", "--base", base, without=("torch", "timm"))
    assert done.returncode == 0, done.stderr
    assert "Five-shot accuracy" in done.stdout and "72 images of 4 classes" in done.stdout
    bundle = Bundle.load(tmp_path / "model.fbn")
    assert bundle.precision == "int8"
    assert np.array_equal(bundle.base.means, Bundle.load(bundle_file).base.means)


@pytest.mark.parametrize(
    ("options", "words"),
    [("", "FP16, "), ("--precision fp32 --lowering plugin", "FP32, 9 plugin layers")],
    ids=["defaults", "plugin"],
)
def test_engine_from_a_bundle_needs_neither_torch_nor_onnx_runtime(bundle_file, tmp_path, options, words):
    needs(library.tensorrt)
    shutil.copy(bundle_file, tmp_path / "model.fbn")
    arguments = ["model.fbn", "--to", "trt", "--engine", "model.plan", *options.split()]
    done = in_new_process(tmp_path, *arguments, without=("torch", "timm", "onnxruntime"))
    assert done.returncode == 0, done.stderr
    assert words in done.stdout and ("built, not run" in done.stdout) != ("ms an image" in done.stdout)
    assert (tmp_path / "model.plan").read_bytes() == cached_engine(Bundle.load(bundle_file)).plan
    check_output(tmp_path / "model.plan", ENGINE)  # so that the next export may replace it
    assert (tmp_path / "model.fbn").read_bytes() == bundle_file.read_bytes()


def test_tensorrt_builds_int8_from_the_sample_in_the_checkpoint(export, checkpoint):
    needs(library.tensorrt)
    result = export(checkpoint, "--to", "trt", "--precision", "int8")
    assert result.exit_code == 0 and "INT8 in 9 of 9 layers" in result.stdout and "engine: INT8" in result.stdout


def test_without_tensorrt_a_working_bundle_is_left(bundle_file, base, tmp_path):
    done = in_new_process(tmp_path, bundle_file, "--to", "trt", without=("tensorrt", "tensorrt_rtx"))
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "pip install tensorrt" in done.stderr
    (prediction,) = Recognizer(tmp_path / "model.fbn", tmp_path / "gallery.db", "cpu").predict(next(base.glob("*/*")))
    assert len(prediction.top) == 4


def test_graph_that_differs_from_torch_is_refused_and_the_old_bundle_stays(
    export, checkpoint, bundle_file, monkeypatch
):
    def traced_with_channels_swapped(name, embedder):
        graph = Bundle.load(bundle_file).graph
        return sources.Source(name, graph, "fp32", embedder.preprocessing, lambda x: embedder.embed(x[..., [2, 1, 0]]))

    monkeypatch.setattr(sources, "_traced", traced_with_channels_swapped)
    Path("model.fbn").write_bytes(earlier := bundle_file.read_bytes()[:5000])
    assert_refused(export(checkpoint), 1, "differs from its source")
    assert [(path.name, path.read_bytes()) for path in Path().iterdir()] == [("model.fbn", earlier)]


@pytest.mark.parametrize("value", [np.nan, 0.0])
def test_network_without_embeddings_is_refused_even_if_the_graph_agrees(value):
    def embed(pixels):
        return np.full((len(pixels), 4), value)

    with pytest.raises(FbnError, match="zeros or NaN"):
        largest_error(embed, np.zeros((2, 1, 1, 3)), embed([0, 1]), "fp32")


def test_bundle_whose_probes_fail_is_not_converted(export, bundle_file):
    bundle = Bundle.load(bundle_file)
    replace(bundle, probe_embeddings=-bundle.probe_embeddings).save("wrong.fbn")
    assert_refused(export("wrong.fbn", "--precision", "fp16"), 1, "differs from its source")


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ("", 1, "There is no checkpoint at model.safetensors"),
        ("cut.safetensors", 1, "cut.safetensors"),
        ("missing.fbn", 1, "There is no bundle"),
        ("cut.fbn", 1, "damaged"),
        ("timm:resnet18x", 1, "timm has no model"),
        ("timm:mobilenetv4", 1, "Did you mean timm:mobilenetv4_conv_small?"),
        ("timm:resnet18 --precision int8", 1, "Add --base DIR"),
        ("whole.fbn --precision int8", 1, "Add --base DIR"),
        ("whole.fbn --base empty", 1, "no sub-folder with images"),
        ("whole.fbn --base unreadable", 1, "None of the base images can be read"),
        ("whole.fbn --out cut.fbn/model.fbn", 1, "cut.fbn"),
        ("whole.fbn --engine model.plan", 2, "needs --to trt"),
        ("whole.fbn --lowering plugin", 2, "needs --to trt"),
        ("--to trt --precision int8 --lowering plugin", 2, "no INT8 kernel"),
        ("timm:resnet18 --to trt --lowering plugin", 2, "no filter banks"),
        ("--to trt --engine model.fbn", 2, "would overwrite"),
        ("cut.safetensors --out cut.safetensors", 2, "would overwrite"),
        ("model.fbn --precision fp16", 2, "cannot be undone"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(export, checkpoint, bundle_file, arguments, code, words):
    shutil.copy(bundle_file, "whole.fbn")
    shutil.copy(bundle_file, "model.fbn")
    Path("cut.fbn").write_bytes(bundle_file.read_bytes()[:5000])
    Path("cut.safetensors").write_bytes(checkpoint.read_bytes()[:5000])
    Path("empty").mkdir()
    Path("unreadable/cod").mkdir(parents=True)
    Path("unreadable/cod/1.jpg").touch()
    before = set(Path().rglob("*"))
    assert_refused(export(*arguments.split()), code, words)
    assert set(Path().rglob("*")) == before and Path("model.fbn").read_bytes() == bundle_file.read_bytes()
