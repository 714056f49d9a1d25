"""Put as many layers in INT8 as five-shot accuracy allows."""

import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import onnx

from fbn_export.int8.calibration import channel_peaks, input_patches
from fbn_export.int8.equalisation import equalise
from fbn_export.int8.five_shot import SHOTS, FiveShot
from fbn_export.int8.graph import Graph
from fbn_export.int8.qdq import insert_qdq, integer_tensors, round_layer
from fbn_export.parity import PARITY_IMAGES
from fbn_export.samples import Sample
from fbn_runtime.backends.onnxruntime import OnnxRuntimeBackend
from fbn_runtime.bundle import TOLERANCE, largest_distance
from fbn_runtime.console import Progress, quietly
from fbn_runtime.data.views import Embed
from fbn_runtime.errors import FbnError

MAX_LOSS = 1.0  # points of five-shot accuracy
MAX_ERROR = 0.8 * TOLERANCE["int8"]  # the rest is for other hardware, which rounds otherwise
CALIBRATION_IMAGES = 64
SENSITIVITY_IMAGES = 6
LEAST_QUERIES = 20
FLOAT_SHARES = (0.05, 0.1, 0.15, 0.2, 0.3, 0.5)  # of the layers; with more in float, INT8 gains nothing


@dataclass(frozen=True)
class Cost:
    """Five-shot accuracy in percent, `before` and `after`, on `images` that calibration did not see."""

    layers: int
    in_float: int
    before: float
    after: float
    images: int
    classes: int


class Quantiser:
    """An FP32 `model` of standard ops, calibrated on `pixels`, from which any mix of precisions is built."""

    def __init__(self, model: onnx.ModelProto, pixels: np.ndarray, progress: Progress = quietly) -> None:
        self._graph = graph = Graph.simplified(model)
        self.layers = [layer.output[0] for layer in graph.layers()]
        tensors = integer_tensors(graph, self.layers)
        peaks = equalise(graph, tensors, channel_peaks(graph, tensors, pixels))
        self._steps = {name: (float(peak.max()) or 1) / 127 for name, peak in peaks.items()}
        graph.widen_normalisation(pixels.shape[2])
        patches = input_patches(graph, pixels)
        self._weights = {
            layer.output[0]: round_layer(graph, layer, patches[layer.output[0]], self._steps[layer.input[0]])
            for layer in progress(graph.layers(), "Rounding the weights")
        }

    def build(self, layers: Collection[str]) -> bytes:
        """The graph with these `layers` in INT8."""
        weights = {name: self._weights[name] for name in layers}
        return insert_qdq(self._graph, self._steps, weights).SerializeToString()


def quantise(model: onnx.ModelProto, sample: Sample, progress: Progress = quietly) -> tuple[bytes, Cost]:
    """The first mix that is close enough and loses at most `MAX_LOSS`, from all in INT8 to half."""
    calibration, held_out = _split(sample)
    embed = OnnxRuntimeBackend(model.SerializeToString()).embed
    checked = sample.pixels[:PARITY_IMAGES]
    expected, exact = embed(checked), _embed_all(embed, held_out, "Measuring FP32", progress)
    trial = FiveShot(exact, held_out.labels)
    before = trial.accuracy(exact)

    quantiser = Quantiser(model, calibration.pixels, progress)
    total = len(quantiser.layers)
    for layers in _mixes(quantiser, checked, expected, progress):
        graph = quantiser.build(layers)
        embed = OnnxRuntimeBackend(graph).embed
        error = largest_distance(embed(checked), expected)
        failure = f"moves an embedding by {error:.2g}, where {MAX_ERROR:.2g} is allowed"
        if error <= MAX_ERROR:
            after = trial.accuracy(_embed_all(embed, held_out, "Measuring INT8", progress))
            if before - after <= MAX_LOSS:
                classes = len(set(held_out.labels))
                return graph, Cost(total, total - len(layers), before, after, len(held_out), classes)
            failure = f"loses {before - after:.1f} points of five-shot accuracy, where {MAX_LOSS:g} is allowed"
        failure = f"With {total - len(layers)} of {total} layers in float, INT8 {failure}."
        logging.getLogger("fbn").info(failure)
    raise FbnError(f"This network does not bear INT8. {failure} Leave out --precision. Nothing was written.")


def _split(sample: Sample) -> tuple[Sample, Sample]:
    """The images to calibrate on, and those to measure on, whose classes all have queries beside the shots."""
    count = min(CALIBRATION_IMAGES, len(sample) // 4)
    rest = sample[count:]
    rest = rest[np.bincount(rest.labels)[rest.labels] > SHOTS]
    classes = len(set(rest.labels))
    if classes < 2 or len(rest) - SHOTS * classes < LEAST_QUERIES:
        raise FbnError(
            f"These {len(sample)} images are too few to measure what INT8 costs. "
            "Give --base DIR with 20 or more in each of several classes."
        )
    return sample[:count], rest


def _mixes(quantiser: Quantiser, pixels: np.ndarray, expected: np.ndarray, progress: Progress) -> Iterator[list[str]]:
    """All the layers; then ever fewer, leaving out those that do the most harm when they alone are in INT8."""

    def harm(layer: str) -> float:
        embeddings = OnnxRuntimeBackend(quantiser.build([layer])).embed(pixels[:SENSITIVITY_IMAGES])
        return float(np.linalg.norm(embeddings - expected[:SENSITIVITY_IMAGES]))

    yield quantiser.layers
    harms = {layer: harm(layer) for layer in progress(quantiser.layers, "Finding the sensitive layers")}
    worst_first = sorted(harms, key=harms.__getitem__, reverse=True)
    for in_float in sorted({int(share * len(harms)) for share in FLOAT_SHARES} - {0}):
        yield worst_first[in_float:]


def _embed_all(embed: Embed, sample: Sample, what: str, progress: Progress) -> np.ndarray:
    batches = np.split(sample.pixels, range(16, len(sample), 16))
    return np.concatenate([embed(batch) for batch in progress(batches, what)])
