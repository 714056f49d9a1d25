"""A detector's joined graph on TensorRT."""

import numpy as np

from fbn_runtime.gpu.runner import Runner
from fbn_runtime.head.regions import PROPOSALS, Look, Regions


def joined_look(runner: Runner) -> Look:
    def look(pixels: np.ndarray, boxes: np.ndarray | None) -> Regions:
        given = np.full((PROPOSALS, 4), -1, np.float32)
        if boxes is None:
            outputs = runner.run_named(pixels[None], boxes=given)
            return Regions(outputs["proposals"], outputs["objectness"], outputs["embeddings"])
        vectors = []
        for part in np.split(boxes, range(PROPOSALS, len(boxes), PROPOSALS)):
            given[: len(part)] = part.clip(0)
            vectors.append(runner.run_named(pixels[None], boxes=given)["embeddings"][: len(part)])
        return Regions(boxes, np.ones(len(boxes), np.float32), np.concatenate(vectors))

    return look
