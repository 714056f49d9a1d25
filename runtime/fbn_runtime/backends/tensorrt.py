"""The bundle on TensorRT."""

import numpy as np

from fbn_runtime.bundle import Bundle
from fbn_runtime.gpu.device import open_gpu


class TensorRTBackend:
    name = "tensorrt"

    def __init__(self, bundle: Bundle) -> None:
        open_gpu()  # first, since the default backend comes here at every start, on any machine

        from fbn_runtime import engines
        from fbn_runtime.gpu.frames import FrameResizer

        self.batch = engines.MAX_BATCH
        self.engine, self._runner = engines.open_engine(bundle)
        self._frames = FrameResizer(bundle.preprocessing, self._runner)

    def embed(self, pixels: np.ndarray) -> np.ndarray:
        return self._runner.run(pixels)

    def embed_frame(self, frame: np.ndarray) -> np.ndarray:
        """`uint8` RGB (H, W, 3) to (1, D), resized on the GPU exactly as `Preprocessing.pixels` would."""
        return self._frames.embed(frame)
