"""The usual TensorRT loop: pinned buffers, a copy in, the engine, a copy out."""

from typing import Any

import numpy as np


class TensorRTLoop:
    """Maps `float32` (1, 3, size, size) to (1, D). A CUDA context must be current, here and in each call."""

    def __init__(self, trt: Any, logger: Any, plan: bytes) -> None:
        import pycuda.driver as cuda

        self._cuda = cuda
        self._runtime = trt.Runtime(logger)
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        self._context = self._engine.create_execution_context()
        self._stream = cuda.Stream()
        self._host, self._device = {}, {}
        for name in ("images", "embeddings"):
            self._host[name] = cuda.pagelocked_empty(tuple(self._context.get_tensor_shape(name)), np.float32)
            self._device[name] = cuda.mem_alloc(self._host[name].nbytes)
            self._context.set_tensor_address(name, int(self._device[name]))

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        np.copyto(self._host["images"], batch)
        self._cuda.memcpy_htod_async(self._device["images"], self._host["images"], self._stream)
        if not self._context.execute_async_v3(self._stream.handle):
            raise RuntimeError("TensorRT cannot run the engine.")
        self._cuda.memcpy_dtoh_async(self._host["embeddings"], self._device["embeddings"], self._stream)
        self._stream.synchronize()
        return self._host["embeddings"].copy()
