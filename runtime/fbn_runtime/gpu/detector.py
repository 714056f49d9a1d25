"""A detector's joined graph on TensorRT."""

from typing import TYPE_CHECKING

import numpy as np

from fbn_runtime.detection.regions import PROPOSALS, DetectorBackend, Regions
from fbn_runtime.gpu.runner import Runner

if TYPE_CHECKING:
    from fbn_runtime.gpu.engines import Engine


class TensorRTDetector(DetectorBackend):
    def __init__(self, engine: "Engine", runner: Runner) -> None:
        super().__init__("tensorrt", self._look)
        self.engine, self.precision, self._runner = engine, engine.precision, runner

    def _look(self, pixels: np.ndarray, boxes: np.ndarray | None) -> Regions:
        given = np.full((PROPOSALS, 4), -1, np.float32)
        if boxes is None:
            outputs = self._runner.run_named(pixels[None], boxes=given)
            return Regions(outputs["proposals"], outputs["objectness"], outputs["embeddings"])
        vectors = []
        for part in np.split(boxes, range(PROPOSALS, len(boxes), PROPOSALS)):
            given[: len(part)] = part.clip(0)
            vectors.append(self._runner.run_named(pixels[None], boxes=given)["embeddings"][: len(part)])
        return Regions(boxes, np.ones(len(boxes), np.float32), np.concatenate(vectors))
