"""Watch a float graph at work on real images, `pixels`, `uint8` (N, H, W, 3)."""

from collections.abc import Collection, Iterator, Mapping

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from onnx import NodeProto

from fbn_export.int8.graph import Graph
from fbn_runtime.backends.onnxruntime import load_onnxruntime
from fbn_runtime.graphs.draft import attributes

PATCHES = 2048  # a layer


def channel_peaks(graph: Graph, tensors: Mapping[str, int], pixels: np.ndarray) -> dict[str, np.ndarray]:
    """The largest magnitude in each channel of `tensors`, which are given with their channel axes."""
    peaks = dict.fromkeys(tensors, np.zeros(1, np.float32))
    for values in _watch(graph, tensors, pixels):
        for name, axis in tensors.items():
            channels = np.moveaxis(values[name], axis, 0).reshape(values[name].shape[axis], -1)
            peaks[name] = np.maximum(peaks[name], np.abs(channels).max(axis=1))
    return peaks


def input_patches(graph: Graph, pixels: np.ndarray) -> dict[str, np.ndarray]:
    """For each layer, some of the vectors that its filters meet: (rows, input channels × taps)."""
    rng = np.random.default_rng(0)
    layers = graph.layers()
    rows: dict[str, list[np.ndarray]] = {layer.output[0]: [] for layer in layers}
    for values in _watch(graph, {layer.input[0] for layer in layers}, pixels):
        for layer in layers:
            windows = _windows(graph, layer, values[layer.input[0]])
            places = rng.integers(windows.shape[:2], size=(-(-PATCHES // len(pixels)), 2))
            rows[layer.output[0]].append(windows[places[:, 0], places[:, 1]].reshape(len(places), -1))
    return {name: np.concatenate(parts) for name, parts in rows.items()}


def _windows(graph: Graph, layer: NodeProto, value: np.ndarray) -> np.ndarray:
    """A view of one image's input to `layer`, whose first two axes choose a place."""
    if layer.op_type == "MatMul":
        return value.reshape(1, -1, value.shape[-1])
    taps = graph.constants[layer.input[1]].shape[2:]
    down, across = attributes(layer).get("dilations", (1, 1))
    height, width = (taps[0] - 1) * down + 1, (taps[1] - 1) * across + 1
    padded = np.pad(value[0].transpose(1, 2, 0), ((height // 2,) * 2, (width // 2,) * 2, (0, 0)))
    return sliding_window_view(padded, (height, width), axis=(0, 1))[..., ::down, ::across]


def _watch(graph: Graph, tensors: Collection[str], pixels: np.ndarray) -> Iterator[dict[str, np.ndarray]]:
    """The values of `tensors`, one image at a time, since all of them are held at once."""
    names = sorted(tensors)
    session = load_onnxruntime().InferenceSession(
        graph.exposing(names).SerializeToString(), providers=["CPUExecutionProvider"]
    )
    for image in pixels:
        yield dict(zip(names, session.run(names, {"images": image[None]}), strict=True))
