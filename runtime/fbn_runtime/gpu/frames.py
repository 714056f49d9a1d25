"""A camera's raw frames, resized on the GPU."""

import logging
import weakref
from collections import deque
from functools import partial
from typing import Any

import numpy as np

from fbn_plugins.launch import Launch
from fbn_plugins.resizing import resize
from fbn_runtime.bundle import TOLERANCE, largest_distance
from fbn_runtime.errors import FbnError
from fbn_runtime.gpu.device import Gpu, open_gpu, pycuda
from fbn_runtime.gpu.runner import Runner
from fbn_runtime.preprocessing import REDUCING_GAP, Preprocessing

KEPT_SHAPES = 4


class _Resize:
    """The buffers and launches that do `preprocessing.pixels` to frames of one shape, into the address `target`."""

    def __init__(self, preprocessing: Preprocessing, shape: tuple[int, ...], target: int, stream: Any) -> None:
        from fbn_plugins.driver import Graph, load, submit

        self._cuda, self._stream = pycuda(), stream
        self._memory: list[Any] = []
        self._pinned = self._cuda.pagelocked_zeros(shape, np.uint8)
        self._source = self._upload(self._pinned)
        launches: list[Launch] = resize(
            self._source, target, shape[:2], preprocessing.size, preprocessing.resample, REDUCING_GAP, self._upload
        )
        for launch in launches:
            load(launch.kernel)

        def enqueue() -> None:
            self._cuda.memcpy_htod_async(self._source, self._pinned, stream)
            for launch in launches:
                submit(launch, stream.handle)

        self._graph = Graph(enqueue, stream.handle)

    def queue(self, frame: np.ndarray) -> None:
        self._pinned[...] = frame
        self._graph.replay()

    def close(self) -> None:
        self._graph.close()
        vars(self).clear()

    def _upload(self, array: np.ndarray) -> int:
        self._memory.append(memory := self._cuda.mem_alloc(array.nbytes))
        self._cuda.memcpy_htod_async(memory, array, self._stream)
        self._stream.synchronize()
        return int(memory)


class FrameResizer:
    """Preparing the GPU for a shape costs more than one resize on the CPU, so only a shape that recurs goes there.

    Its first frame there must give the CPU's embedding. After any failure, all frames are resized on the CPU.
    """

    def __init__(self, preprocessing: Preprocessing, runner: Runner) -> None:
        self._preprocessing, self._runner = preprocessing, runner
        self._input = (1, preprocessing.size, preprocessing.size, 3)
        self._recent: deque[tuple[int, ...]] = deque(maxlen=KEPT_SHAPES)
        self._resizes: dict[tuple[int, ...], _Resize] = {}
        self._has_failed = False
        weakref.finalize(self, _release, open_gpu(), self._resizes)

    def embed(self, frame: np.ndarray) -> np.ndarray:
        """`uint8` (H, W, 3) to (1, D)."""
        if frame.shape in self._resizes and not self._has_failed:
            return self._on_gpu(frame)
        embedding = self._runner.run(self._preprocessing.pixels(frame)[None])
        if frame.shape in self._recent and not self._has_failed:
            try:
                if not (error := largest_distance(self._on_gpu(frame), embedding)) <= TOLERANCE["int8"]:
                    raise FbnError(f"The GPU's resize is wrong by {error:.2g}.")
            except FbnError as error:
                self._has_failed = True
                logging.getLogger("fbn").warning("Frames are resized on the CPU, which is slower: %s", error)
        self._recent.append(frame.shape)
        return embedding

    def _on_gpu(self, frame: np.ndarray) -> np.ndarray:
        return self._runner.run_filled(self._input, partial(self._queue, frame))

    def _queue(self, frame: np.ndarray, target: int, stream: Any) -> None:
        if frame.shape not in self._resizes:
            if len(self._resizes) == KEPT_SHAPES:
                self._resizes.pop(next(iter(self._resizes))).close()
            self._resizes[frame.shape] = _Resize(self._preprocessing, frame.shape, target, stream)
        self._resizes[frame.shape].queue(frame)


def _release(gpu: Gpu, resizes: dict[tuple[int, ...], _Resize]) -> None:
    with gpu.current():
        while resizes:
            resizes.popitem()[1].close()
