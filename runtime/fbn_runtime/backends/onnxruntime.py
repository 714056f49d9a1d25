"""The graph on ONNX Runtime: on the CPU, or on a GPU through onnxruntime-gpu."""

import numpy as np

from fbn_runtime.errors import FbnError

_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}


class OnnxRuntimeBackend:
    def __init__(self, graph: bytes, device: str = "cpu") -> None:
        self.name = device
        self.batch = 32 if device == "cuda" else 8
        try:
            import onnxruntime
        except ImportError as error:
            package = "onnxruntime-gpu" if device == "cuda" else "onnxruntime"
            raise FbnError(f"ONNX Runtime is not installed (pip install {package}).") from error

        provider = _PROVIDERS[device]
        if provider not in onnxruntime.get_available_providers():
            raise FbnError("This ONNX Runtime has no CUDA support (onnxruntime-gpu has).")
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        settings = {"use_tf32": "0"} if device == "cuda" else {}
        try:
            self._session = onnxruntime.InferenceSession(graph, options, providers=[(provider, settings)])
        except Exception as error:  # its exceptions share no base
            raise FbnError(f"ONNX Runtime cannot load the graph: {error}") from error
        if provider not in self._session.get_providers():  # it drops to the CPU with only a warning
            raise FbnError("ONNX Runtime could not start CUDA; check the driver, CUDA and cuDNN.")

    def embed(self, pixels: np.ndarray) -> np.ndarray:
        batches = (pixels[start : start + self.batch] for start in range(0, len(pixels), self.batch))
        return np.concatenate([self._session.run(None, {"images": batch})[0] for batch in batches])
