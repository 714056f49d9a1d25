"""A camera's raw frames, resized on the GPU."""

import logging
import weakref
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from fbn_plugins.resizing import resize
from fbn_runtime.bundle import TOLERANCE, largest_distance
from fbn_runtime.errors import FbnError
from fbn_runtime.gpu.device import Gpu, open_gpu, pycuda
from fbn_runtime.gpu.runner import Runner
from fbn_runtime.preprocessing import Preprocessing

KEPT_SHAPES = 4


class _Layout(NamedTuple):
    """A frame is `bgr` in memory if it is a view such as `bgr[..., ::-1]`, which is slow to copy as it stands."""

    shape: tuple[int, int]
    bgr: bool


class _Resize:
    """The buffers and the graph that do `preprocessing.pixels` to frames of one layout, into the address `target`."""

    def __init__(self, preprocessing: Preprocessing, layout: _Layout, target: int, stream: Any) -> None:
        from fbn_plugins.driver import Graph, load, submit

        self._cuda, self._stream, self._bgr = pycuda(), stream, layout.bgr
        self._memory: list[Any] = []
        self._pinned = self._cuda.pagelocked_empty((*layout.shape, 3), np.uint8)
        self._source = self._allocate(self._pinned.nbytes)
        plan = layout.shape, preprocessing.halvings(*layout.shape), preprocessing.size
        launches = resize((self._source, target), *plan, self._allocate, cubic=preprocessing.is_cubic, bgr=layout.bgr)
        for launch in launches:
            load(launch.kernel)

        def enqueue() -> None:
            for launch in launches:
                submit(launch, stream.handle)

        self._graph = Graph(enqueue, stream.handle)

    def queue(self, frame: np.ndarray) -> None:
        self._upload(frame[..., ::-1] if self._bgr else frame)
        self._graph.replay()

    def close(self) -> None:
        self._graph.close()
        vars(self).clear()

    def _upload(self, frame: np.ndarray) -> None:
        self._pinned[...] = frame
        self._cuda.memcpy_htod_async(self._source, self._pinned, self._stream)

    def _allocate(self, size: int) -> int:
        self._memory.append(memory := self._cuda.mem_alloc(size))
        return int(memory)


class FrameResizer:
    """Preparing the GPU for a shape costs more than one resize on the CPU, so only a shape that recurs goes there.

    Its first frame there must give the CPU's embedding. After any failure, all frames are resized on the CPU.
    """

    def __init__(self, preprocessing: Preprocessing, runner: Runner) -> None:
        self._preprocessing, self._runner = preprocessing, runner
        self._input = (1, preprocessing.size, preprocessing.size, 3)
        self._recent: deque[_Layout] = deque(maxlen=KEPT_SHAPES)
        self._resizes: dict[_Layout, _Resize] = {}
        self._checked: set[_Layout] = set()
        self._has_failed = False
        weakref.finalize(self, _release, open_gpu(), self._resizes)

    def embed(self, frame: np.ndarray) -> np.ndarray:
        """`uint8` (H, W, 3) to (1, D)."""
        layout = _Layout((frame.shape[0], frame.shape[1]), frame.strides[2] < 0)
        if not self._has_failed and (layout in self._checked or layout in self._recent):
            try:
                return self._on_gpu(frame, layout) if layout in self._checked else self._check(frame, layout)
            except FbnError as error:
                self._has_failed = True
                logging.getLogger("fbn").warning("Frames are resized on the CPU, which is slower: %s", error)
        elif self._preprocessing.is_large(*layout.shape):
            self._recent.append(layout)
        return self._on_cpu(frame)

    def _check(self, frame: np.ndarray, layout: _Layout) -> np.ndarray:
        embedding = self._on_gpu(frame, layout)
        if not (error := largest_distance(embedding, self._on_cpu(frame))) <= TOLERANCE["int8"]:
            raise FbnError(f"The GPU's resize is wrong by {error:.2g}.")
        self._checked.add(layout)
        return embedding

    def _on_cpu(self, frame: np.ndarray) -> np.ndarray:
        return self._runner.run(self._preprocessing.pixels(frame)[None])

    def _on_gpu(self, frame: np.ndarray, layout: _Layout) -> np.ndarray:
        def fill(target: int, stream: Any) -> None:
            if layout not in self._resizes:
                if len(self._resizes) == KEPT_SHAPES:
                    self._resizes.pop(oldest := next(iter(self._resizes))).close()
                    self._checked.discard(oldest)
                self._resizes[layout] = _Resize(self._preprocessing, layout, target, stream)
            self._resizes[layout].queue(frame)

        return self._runner.run_filled(self._input, fill)


def _release(gpu: Gpu, resizes: dict[_Layout, _Resize]) -> None:
    with gpu.current():
        while resizes:
            resizes.popitem()[1].close()
