"""The bundle on TensorRT."""

from typing import TYPE_CHECKING

import numpy as np

from fbn_runtime.backends import Backend
from fbn_runtime.backends.detector import DetectorBackend
from fbn_runtime.bundle import Bundle
from fbn_runtime.gpu.device import open_gpu

if TYPE_CHECKING:
    from fbn_runtime.gpu.engines import Engine
    from fbn_runtime.gpu.frames import FrameResizer
    from fbn_runtime.gpu.runner import Runner


class TensorRTBackend:
    name = "tensorrt"

    def __init__(self, engine: "Engine", runner: "Runner", frames: "FrameResizer", batch: int) -> None:
        self.engine, self._runner, self._frames, self.batch = engine, runner, frames, batch
        self.precision = engine.precision

    def embed(self, pixels: np.ndarray) -> np.ndarray:
        return self._runner.run(pixels)

    def embed_frame(self, frame: np.ndarray) -> np.ndarray:
        """`uint8` RGB (H, W, 3) to (1, D), resized on the GPU as `Preprocessing.pixels` would."""
        return self._frames.embed(frame)


def open_tensorrt(bundle: Bundle) -> Backend:
    """But for a detector's, the backend also has the `engine` that it runs."""
    open_gpu()  # first, since the default backend comes here at every start, on any machine

    from fbn_runtime.gpu import engines
    from fbn_runtime.gpu.detector import joined_look
    from fbn_runtime.gpu.frames import FrameResizer

    engine, runner = engines.open_engine(bundle)
    if bundle.region_graph:
        return DetectorBackend("tensorrt", joined_look(runner), engine.precision)
    return TensorRTBackend(engine, runner, FrameResizer(bundle.preprocessing, runner), engines.MAX_BATCH)
