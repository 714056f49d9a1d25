"""Running a plan: an execution context for each batch size, with pinned buffers and a CUDA graph."""

import logging
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from fbn_plugins.launch import CudaError
from fbn_runtime.errors import FbnError
from fbn_runtime.gpu import library
from fbn_runtime.gpu.builder import MAX_BATCH
from fbn_runtime.gpu.device import Gpu, open_gpu, pycuda

BATCHES = (1, 4, MAX_BATCH)  # few, since each has its own context, buffers and graph
# While a blocking stream is being captured, any thread that uses the default stream fails, and spoils the capture.
_NON_BLOCKING = 1


class Lane:
    """All that one shape of input needs. A captured graph is tied to its execution context, so each has its own.

    `upload` each input, then `run`; the GPU's context must be current throughout. An engine lists its tensors in no
    promised order, so `source` is the input that is not among `others`.
    """

    def __init__(self, engine: Any, config: Any, shape: tuple[int, ...], others: Collection[str]) -> None:
        from fbn_plugins.driver import Graph

        trt, self._cuda = library.tensorrt(), pycuda()
        self.stream = self._cuda.Stream(_NON_BLOCKING)
        self._context = engine.create_execution_context(config) if config else engine.create_execution_context()
        if self._context is None:
            raise library.failure("prepare the engine")
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        inputs = {name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT}
        (self.source,) = inputs.difference(others)
        if not self._context.set_input_shape(self.source, shape):
            raise library.failure(f"take an input of shape {shape}")
        self._host: dict[str, np.ndarray] = {}
        self.memory: dict[str, Any] = {}
        for name in names:
            dimensions, dtype = self._context.get_tensor_shape(name), trt.nptype(engine.get_tensor_dtype(name))
            self._host[name] = self._cuda.pagelocked_zeros(tuple(dimensions), dtype)
            self.memory[name] = self._cuda.mem_alloc(self._host[name].nbytes)
            self._context.set_tensor_address(name, int(self.memory[name]))
            self.upload(name, self._host[name])
        self._outputs = {name: self._host[name] for name in names if name not in inputs}

        self._graph: Graph | None = None
        self.run()  # TensorRT and our kernels load lazily, which a capture would not allow
        try:
            if library.is_rtx() and not self._context.is_stream_capturable(self.stream.handle):
                raise FbnError("TensorRT-RTX cannot capture this engine.")
            self._graph = Graph(self._enqueue, self.stream.handle)
        except (CudaError, FbnError, self._cuda.Error) as error:
            logging.getLogger("fbn").warning("Running without a CUDA graph, which is slower: %s", error)

    def upload(self, name: str, values: np.ndarray) -> None:
        """Queue the copy of an input's first rows. The rest keep what they held."""
        pinned = self._host[name][: len(values)]
        pinned[...] = values
        self._cuda.memcpy_htod_async(self.memory[name], pinned, self.stream)

    def run(self) -> dict[str, np.ndarray]:
        """The outputs, by name."""
        if self._graph:
            self._graph.replay()
        else:
            self._enqueue()
        self.stream.synchronize()  # and not the context, which is an error while another runner captures
        return {name: values.copy() for name, values in self._outputs.items()}

    def close(self) -> None:
        if self._graph:
            self._graph.close()
        vars(self).clear()  # buffers free themselves, and must do so while the context is current

    def _enqueue(self) -> None:
        with library.deferred_signals():
            if not self._context.execute_async_v3(self.stream.handle):
                raise library.failure("run the engine")
        for name, pinned in self._outputs.items():
            self._cuda.memcpy_dtoh_async(pinned, self.memory[name], self.stream)


class Runner:
    """A deserialised engine. Calls from several threads take turns.

    `runtime_cache` is what `runtime_cache()` gave for the same plan. It spares TensorRT-RTX compiling its kernels.
    """

    def __init__(self, plan: bytes, runtime_cache: bytes = b"") -> None:
        self._gpu, self._lock = open_gpu(), threading.Lock()
        self._lanes: dict[tuple[int, ...], Lane] = {}
        self._held: dict[str, Any] = {}  # released last first
        weakref.finalize(self, _release, self._gpu, self._lanes, self._held)
        library.register_plugin()
        with self._turn(), library.deferred_signals():
            runtime = self._held["runtime"] = library.start(library.tensorrt().Runtime)
            engine = self._held["engine"] = runtime.deserialize_cuda_engine(plan)
            if engine is None:
                raise library.failure("load the engine")
            if library.is_rtx():
                self._held["cache"], self._held["config"] = _rtx_config(engine, runtime_cache)

    def run(self, inputs: np.ndarray) -> np.ndarray:
        """Any number of inputs, in `BATCHES`."""
        outputs = []
        while len(inputs):
            batch = 1 if len(inputs) < 3 else 4 if len(inputs) < 9 else MAX_BATCH
            part, inputs = inputs[:batch], inputs[batch:]
            (output,) = self.run_named(part, batch).values()
            outputs.append(output[: len(part)])
        return np.concatenate(outputs)

    def run_named(self, first: np.ndarray, batch: int | None = None, **others: np.ndarray) -> dict[str, np.ndarray]:
        """One pass, with every output by name. Name each input but the `first`, which is padded to `batch`."""
        with self._turn():
            lane = self._lane((batch or len(first), *first.shape[1:]), others)
            for name, values in {lane.source: first, **others}.items():
                lane.upload(name, values)
            return lane.run()

    def run_filled(self, shape: tuple[int, ...], fill: Callable[[int, Any], None]) -> np.ndarray:
        """The output for an input that is made on the GPU. `fill` gets its address, and the stream to queue work on."""
        with self._turn():
            lane = self._lane(shape)
            fill(int(lane.memory[lane.source]), lane.stream)
            (output,) = lane.run().values()
            return output

    def runtime_cache(self) -> bytes:
        """The kernels that TensorRT-RTX has compiled so far. TensorRT itself keeps them in the plan."""
        with self._turn():
            return bytes(self._held["cache"].serialize()) if "cache" in self._held else b""

    def _lane(self, shape: tuple[int, ...], others: Collection[str] = ()) -> Lane:
        if shape not in self._lanes:
            with library.deferred_signals():
                self._lanes[shape] = Lane(self._held["engine"], self._held.get("config"), shape, others)
        return self._lanes[shape]

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock, self._gpu.current():
            try:
                yield
            except (CudaError, pycuda().Error) as error:
                raise FbnError(f"The GPU failed: {error}") from error


def _rtx_config(engine: Any, compiled: bytes) -> tuple[Any, Any]:
    """A runtime cache, and the configuration that points to it."""
    config, strategies = engine.create_runtime_config(), library.tensorrt().DynamicShapesKernelSpecializationStrategy
    # By default it swaps in faster kernels later, behind the back of a captured graph.
    config.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER
    cache = config.create_runtime_cache()
    if compiled:
        cache.deserialize(compiled)  # which leaves it empty if the driver has changed since
    config.set_runtime_cache(cache)
    return cache, config


def _release(gpu: Gpu, lanes: dict[tuple[int, ...], Lane], held: dict[str, Any]) -> None:
    with gpu.current():
        while lanes:
            lanes.popitem()[1].close()
        while held:
            held.popitem()
