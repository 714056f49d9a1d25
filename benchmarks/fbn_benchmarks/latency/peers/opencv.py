"""OpenCV, NumPy and ONNX Runtime: the usual way to label a photo on a CPU.

As a script, `opencv.py GRAPH SAVED.npz PHOTO...` prints each photo's label. With no photo it serves them over HTTP, and
prints its port.
"""

import os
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
        self.interpolation = cv2.INTER_LINEAR  # OpenCV's default, which aliases
        self.names: Sequence[str] = ()
        self.prototypes = np.empty(0)

    def enroll(self, paths: Sequence[Path]) -> None:
        """A class for each photo, named after its file."""
        self.names = [path.stem for path in paths]
        self.prototypes = np.concatenate([self.embed(read(path)) for path in paths])

    def save(self, path: Path) -> None:
        np.savez(path, size=self.size, mean=self.mean, gain=self.gain, names=self.names, prototypes=self.prototypes)

    @classmethod
    def load(cls, network: Network, path: Path) -> "Pipeline":
        saved = np.load(path)
        pipeline = cls(network, int(saved["size"]), saved["mean"], saved["gain"])
        pipeline.names, pipeline.prototypes = saved["names"].tolist(), saved["prototypes"]
        return pipeline

    def resize(self, frame: np.ndarray) -> np.ndarray:
        return cv2.resize(frame, (self.size, self.size), interpolation=self.interpolation)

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
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    return lambda batch: session.run(None, {"images": batch})[0]


def openvino_network(graph: Path) -> Network:
    """It chooses its own precision, which is BF16 or FP16 on a CPU that has them."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # or importing it reports to Intel
    import openvino

    model = openvino.Core().compile_model(graph, "CPU")
    return lambda batch: model(batch)[0]


def serve(pipeline: Pipeline) -> None:
    import socket

    import uvicorn
    from fastapi import FastAPI, UploadFile

    app = FastAPI()

    @app.post("/api/predict")
    def predict(images: list[UploadFile]) -> list[dict]:
        frames = (cv2.imdecode(np.frombuffer(image.file.read(), np.uint8), cv2.IMREAD_COLOR) for image in images)
        return [{"top": [{"label": pipeline.label(np.asarray(frame))}]} for frame in frames]

    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # as on a socket of uvicorn's own
    print(f"Serving http://127.0.0.1:{listener.getsockname()[1]}/", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])


if __name__ == "__main__":
    graph, saved, *photos = map(Path, sys.argv[1:])
    pipeline = Pipeline.load(onnx_network(graph), saved)
    for photo in photos:
        print(pipeline.label(read(photo)))
    if not photos:
        serve(pipeline)
