"""A detector's joined graph on TensorRT."""

import numpy as np

from fbn_runtime.gpu.runner import Runner
from fbn_runtime.head.regions import PROPOSALS, Look, Regions, objectness_at


def joined_look(runner: Runner) -> Look:
    def look(pixels: np.ndarray, boxes: np.ndarray | None) -> Regions:
        given = np.full((PROPOSALS, 4), -1, np.float32)
        if boxes is None:
            outputs = runner.run_named(pixels[None], boxes=given)
            return Regions(outputs["proposals"], outputs["objectness"], outputs["embeddings"])
        vectors = []
        for part in np.split(boxes, range(PROPOSALS, len(boxes), PROPOSALS)):
            given[: len(part)] = part.clip(0)
            outputs = runner.run_named(pixels[None], boxes=given)
            vectors.append(outputs["embeddings"][: len(part)])
        return Regions(
            boxes, objectness_at(boxes, outputs["proposals"], outputs["objectness"]), np.concatenate(vectors)
        )

    return look
