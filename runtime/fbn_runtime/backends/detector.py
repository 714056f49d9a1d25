"""A detector as a backend, and its two graphs on ONNX Runtime."""

import numpy as np

from fbn_runtime.backends.onnxruntime import OnnxRuntimeBackend
from fbn_runtime.head.regions import Look, Regions, embed_main_objects, objectness_at


class DetectorBackend:
    """A `Backend` whose embedding of an image is that of its main object, and that can also `look` at all of them."""

    batch = 1

    def __init__(self, name: str, look: Look, precision: str = "fp32") -> None:
        self.name, self.look, self.precision = name, look, precision

    def embed(self, pixels: np.ndarray) -> np.ndarray:
        return embed_main_objects(self.look, pixels)


def open_detector(scene_graph: bytes, region_graph: bytes, device: str = "cpu") -> DetectorBackend:
    scenes, regions = OnnxRuntimeBackend(scene_graph, device), OnnxRuntimeBackend(region_graph, device)

    def look(pixels: np.ndarray, boxes: np.ndarray | None) -> Regions:
        features = scenes.run({"images": pixels[None]})
        proposals, objectness = features.pop("proposals"), features.pop("objectness")
        if boxes is not None:
            proposals, objectness = boxes, objectness_at(boxes, proposals, objectness)
        return Regions(proposals, objectness, regions.run(features | {"boxes": proposals})["embeddings"])

    return DetectorBackend(device, look)
