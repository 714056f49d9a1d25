"""OpenCV, NumPy and ONNX Runtime: the usual way to label a photo on a CPU.

As a script, `opencv.py GRAPH SIZE PHOTO` embeds one photo, which shows how much memory that takes.
"""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import cv2
import numpy as np

Network = Callable[[np.ndarray], np.ndarray]  # `float32` (1, 3, size, size) to (1, D)


def read(path: Path) -> np.ndarray:
    """BGR."""
    return np.asarray(cv2.imread(str(path)))


class Pipeline:
    """Nearest prototype by cosine. `mean` and `gain`, (3,), normalise RGB values from 0 to 255."""

    def __init__(self, network: Network, size: int, mean: np.ndarray, gain: np.ndarray) -> None:
        self.network, self.size, self.mean, self.gain = network, size, mean, gain
        self.names: Sequence[str] = ()
        self.prototypes = np.empty(0)

    def enroll(self, paths: Sequence[Path]) -> None:
        """A class for each photo, named after its file."""
        self.names = [path.stem for path in paths]
        self.prototypes = np.concatenate([self.embed(read(path)) for path in paths])

    def resize(self, frame: np.ndarray) -> np.ndarray:
        return cv2.resize(frame, (self.size, self.size))

    def normalise(self, frame: np.ndarray) -> np.ndarray:
        planes = np.ascontiguousarray(frame[..., ::-1].transpose(2, 0, 1), np.float32)
        return ((planes - self.mean[:, None, None]) * self.gain[:, None, None])[None]

    def embed(self, frame: np.ndarray) -> np.ndarray:
        return self.network(self.normalise(self.resize(frame)))

    def nearest(self, embedding: np.ndarray) -> str:
        return self.names[int(np.argmax(self.prototypes @ embedding[0]))]

    def label(self, frame: np.ndarray) -> str:
        return self.nearest(self.embed(frame))


def onnx_network(graph: Path) -> Network:
    import onnxruntime

    session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    return lambda batch: session.run(None, {"images": batch})[0]


if __name__ == "__main__":
    graph, size, photo = sys.argv[1:]
    pipeline = Pipeline(onnx_network(Path(graph)), int(size), np.zeros(3, np.float32), np.ones(3, np.float32))
    pipeline.embed(read(Path(photo)))
