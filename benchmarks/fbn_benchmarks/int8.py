"""`fbn-bench int8`: what INT8 costs and gains, with our quantisers and with ONNX Runtime's."""

import io
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import click
import numpy as np
import onnx

from fbn_export.int8.five_shot import SHOTS, FiveShot
from fbn_export.int8.graph import Graph
from fbn_export.int8.search import Quantiser
from fbn_export.samples import draw_sample
from fbn_runtime.backends import open_backend
from fbn_runtime.backends.onnxruntime import OnnxRuntimeBackend
from fbn_runtime.bundle import Bundle
from fbn_runtime.cli.options import PATH
from fbn_runtime.console import Command, echo, progress_bar
from fbn_runtime.data.folders import class_folders
from fbn_runtime.data.views import Embed
from fbn_runtime.errors import FbnError
from fbn_runtime.graphs.bank import fold

CALIBRATION_IMAGES = 32


@click.command(cls=Command, context_settings={"show_default": True})
@click.option("--model", type=PATH, default="model.fbn", envvar="FBN_MODEL", help="An FP32 bundle.")
@click.option("--photos", type=PATH, required=True, help="Class folders to measure on.")
@click.option("--images", type=click.IntRange(min=1), default=500, help="How many of them to draw.")
@click.option("--base", type=PATH, help="Class folders to calibrate on. Without them, only the default is measured.")
def int8(model: Path, photos: Path, images: int, base: Path | None) -> None:
    """Compare time, distance from FP32 and five-shot accuracy. "Mixed" has its shots from FP32."""
    bundle = Bundle.load(model)
    if bundle.precision != "fp32" or bundle.region_graph:
        raise FbnError(f"{model} is a detector, or is not FP32. Give a bundle that was exported with no --precision.")
    classes = {name: paths for name, paths in class_folders(photos).items() if len(paths) > SHOTS}
    sample = draw_sample(classes, bundle.preprocessing, images, len(classes)) if len(classes) > 1 else None
    if sample is None or np.bincount(sample.labels).min() <= SHOTS:
        raise FbnError(f"Expected over {SHOTS} photos in each of several classes. Give more --photos or --images.")

    contenders: dict[str, Embed] = {"FP32": open_backend("cpu-exact", bundle).embed}
    if (default := open_backend("cpu", bundle)).precision == "int8":
        contenders["fbn, dynamic (the default)"] = default.embed
    if base:
        calibration = draw_sample(class_folders(base), bundle.preprocessing, CALIBRATION_IMAGES)
        contenders |= _quantised(fold(onnx.load_from_string(bundle.graph)), calibration.pixels)

    results: dict[str, list[tuple[np.ndarray, float]]] = {name: [] for name in contenders}
    for image in progress_bar(sample.pixels, "Embedding"):  # in turns, so that all meet the same load
        for name, embed in contenders.items():
            start = time.perf_counter()
            results[name].append((embed(image[None])[0], time.perf_counter() - start))

    exact = np.array([vector for vector, _ in results["FP32"]])
    trial = FiveShot(exact, sample.labels)
    echo(f"{len(sample)} photos of {len(classes)} classes.")
    echo(f"{'':40}{'Least ms':>9}{'Median distance':>17}{'Largest':>9}{'Five-shot':>11}{'Mixed':>8}")
    for name, rows in results.items():
        vectors, seconds = map(np.array, zip(*rows, strict=True))
        distances = np.linalg.norm(vectors - exact, axis=1)
        echo(
            f"{name:40}{1e3 * seconds.min():9.2f}{np.median(distances):17.3f}{distances.max():9.3f}"
            f"{trial.accuracy(vectors):11.2f}{trial.accuracy(vectors, shots=exact):8.2f}"
        )


def _quantised(model: onnx.ModelProto, pixels: np.ndarray) -> Iterator[tuple[str, Embed]]:
    """Every layer in INT8, from the same simplified graph and the same photos."""
    quantiser = Quantiser(model, pixels, progress_bar)
    yield "fbn, static", OnnxRuntimeBackend(quantiser.build(quantiser.layers)).embed

    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            self._feed = ({"images": image[None]} for image in pixels)

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self._feed, None)

    graph = Graph.simplified(model)
    graph.widen_normalisation(pixels.shape[2])
    # A transformer fares best with only the inputs of its linear layers rounded.
    is_transformer = any(node.op_type == "Softmax" for node in graph.nodes)
    op_types = ["MatMul"] if is_transformer else ["Conv", "Relu", "Add", "MaxPool", "AveragePool"]
    extra = {"MatMulConstBOnly": True, "OpTypesToExcludeOutputQuantization": ["MatMul"]}
    percentile = {"calibrate_method": quantization.CalibrationMethod.Percentile}
    settings: dict[str, dict[str, Any]] = {
        "min-max": {},
        "percentile": percentile,
        "percentile, 7-bit weights": percentile | {"reduce_range": True},
        "percentile, symmetric": percentile | {"extra_options": extra | {"ActivationSymmetric": True}},  # for TensorRT
    }
    usual = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8, "extra_options": extra}
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(graph.finish(), source := Path(folder, "fp32.onnx"))
        quantization.quant_pre_process(source, source, skip_optimization=True, skip_symbolic_shape=True)
        target = Path(folder, "int8.onnx")
        for name, options in settings.items():
            with redirect_stdout(io.StringIO()):
                quantization.quantize_static(source, target, Reader(), op_types_to_quantize=op_types, **usual | options)
            # 7-bit weights cannot overflow, so they get the faster kernels that our dynamic graphs get.
            backend = OnnxRuntimeBackend(target.read_bytes(), dynamic="reduce_range" in options)
            yield f"ONNX Runtime, {name}", backend.embed
        if is_transformer:
            quantization.quantize_dynamic(source, target, ["MatMul"], per_channel=True, reduce_range=True)
            yield "ONNX Runtime, dynamic", OnnxRuntimeBackend(target.read_bytes(), dynamic=True).embed
