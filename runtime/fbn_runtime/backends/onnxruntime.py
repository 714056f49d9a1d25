"""The graph on ONNX Runtime: on the CPU, or on a GPU through onnxruntime-gpu."""

import itertools
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout, suppress
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from fbn_runtime.backends.offline_cores import check_cores
from fbn_runtime.errors import FbnError
from fbn_runtime.preprocessing import usable_cores

_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
# The two constants that are the zero point of every activation in an INT8 graph. The second follows a ReLU.
SIGNED_ZERO, UNSIGNED_ZERO = "zero_point/signed", "zero_point/unsigned"
NARROW_WEIGHTS = "within_7_bits"  # ends the names of such weights; the first releases used all 8
SMALL_BYTES = 16 << 20  # of a graph that is worth a second session, in time and in memory
LONG_JOB = 8  # full batches, by when that session would have paid for itself


class OnnxRuntimeBackend:
    """`graph` is a bundle's, or the file that an earlier backend on this machine was told to `save_to`.

    A `dynamic` graph is one from `to_dynamic_int8`. It gets each image alone, so that none can sway another.
    """

    def __init__(
        self,
        graph: bytes | Path,
        device: str = "cpu",
        save_to: Path | None = None,
        precision: str = "fp32",
        dynamic: bool = False,
    ) -> None:
        self.name, self.precision = device, "int8" if dynamic else precision
        self.batch = 1 if dynamic else 32 if device == "cuda" else 8
        onnxruntime = load_onnxruntime(device)
        provider = _PROVIDERS[device]
        if provider not in onnxruntime.get_available_providers():
            raise FbnError("This ONNX Runtime has no CUDA support (onnxruntime-gpu has).")
        if device == "cuda" and hasattr(onnxruntime, "preload_dlls"):  # from 1.21; it finds pip's CUDA and cuDNN
            with redirect_stdout(sys.stderr):  # it prints what it misses, and standard output holds results
                onnxruntime.preload_dlls()

        options = _session_options(onnxruntime)
        is_narrow = dynamic or isinstance(graph, Path) or NARROW_WEIGHTS.encode() in graph
        if "vnni" not in cpu_features() and not is_narrow:  # x86's fastest integer kernels would saturate
            options.add_session_config_entry("session.x64quantprecision", "1")
        if isinstance(graph, Path):
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        elif device == "cpu":
            graph = with_unsigned_activations(graph)
        if save_to:  # with the weights in a file of their own, which is then mapped and not copied
            options.optimized_model_filepath = str(save_to)
            options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        self._session = _open_session(graph, options, device)
        if provider not in self._session.get_providers():  # it drops to the CPU with only a warning
            raise FbnError("ONNX Runtime could not start CUDA; check the driver, CUDA and cuDNN.")
        self._outputs = [output.name for output in self._session.get_outputs()]
        is_small = device == "cpu" and isinstance(graph, bytes) and len(graph) < SMALL_BYTES and not save_to
        self._spare = (graph, options) if is_small and usable_cores() > 1 else None
        self._full_batches = itertools.count(1)

    def embed(self, pixels: np.ndarray) -> np.ndarray:
        batches = (pixels[start : start + self.batch] for start in range(0, len(pixels), self.batch))
        return np.concatenate([self._embed(batch) for batch in batches])

    def run(self, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return dict(zip(self._outputs, _run(self._session, inputs), strict=True))

    def _embed(self, batch: np.ndarray) -> np.ndarray:
        if self._spare and len(batch) == self.batch and next(self._full_batches) > LONG_JOB:
            # Threads of its own, as a pool that outlived the call would hang a forked child.
            parts = np.array_split(batch, min(usable_cores(), len(batch)))
            with suppress(RuntimeError), ThreadPoolExecutor(len(parts)) as pool:  # none starts once Python exits
                others = pool.map(self._one_by_one, parts[1:])
                return np.concatenate([self._one_by_one(parts[0]), *others])
        return _run(self._session, {"images": batch})[0]

    def _one_by_one(self, pixels: np.ndarray) -> np.ndarray:
        return np.concatenate([_run(self._single, {"images": image[None]})[0] for image in pixels])

    @cached_property
    def _single(self) -> Any:
        """A session of one thread. A small network's layers are too short for threads to share without waiting."""
        assert self._spare
        graph, options = self._spare
        options.intra_op_num_threads = 1
        return _open_session(graph, options, "cpu")


def load_onnxruntime(device: str = "cpu") -> ModuleType:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or it reports its use to Microsoft
    check_cores()
    try:
        import onnxruntime
    except ImportError as error:
        package = "onnxruntime-gpu" if device == "cuda" else "onnxruntime"
        raise FbnError(f"ONNX Runtime is not installed (pip install {package}).") from error
    return onnxruntime


def _open_session(graph: bytes | Path, options: Any, device: str) -> Any:
    try:
        session = load_onnxruntime(device).InferenceSession(
            graph,
            options,
            providers=[(_PROVIDERS[device], {"use_tf32": "0"} if device == "cuda" else {})],
            disabled_optimizers=["QDQPropagationTransformer"],  # it hands float pools to a slow integer kernel
            enable_fallback=False,
        )
    except Exception as error:  # its exceptions share no base
        raise FbnError(f"ONNX Runtime cannot load the graph: {error}") from error
    session.disable_fallback()  # 1.19 ignores the argument above
    return session


def _run(session: Any, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
    try:
        return session.run(None, inputs)
    except Exception as error:
        raise FbnError(f"ONNX Runtime cannot run the graph: {error}") from error


def _session_options(onnxruntime: ModuleType) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # errors arrive as exceptions
    # Left to itself it starts a thread for each of the machine's cores, even those that this process may not use.
    if (cores := usable_cores()) != os.cpu_count():
        options.intra_op_num_threads = cores
    # Idle threads spin only long enough to bridge two layers, and not between images: decoders need the cores.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "200")
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def cpu_features() -> str:
    """The instruction sets as Linux lists them, or nothing on other systems."""
    try:
        with Path("/proc/cpuinfo").open() as lines:
            return next((line for line in lines if line.startswith(("flags", "Features"))), "")
    except OSError:
        return ""


def with_unsigned_activations(graph: bytes) -> bytes:
    """An INT8 graph that holds its activations as `uint8`, with the same steps. Other graphs are unchanged.

    TensorRT takes only `int8` with zero point 0. On that, ONNX Runtime leaves most layers in float, and gains
    nothing. Swapping two constants for others of the same length needs no parser, which keeps the `onnx`
    package off the device.
    """

    def scalar(name: str, data_type: int, value: int) -> bytes:
        """A serialised TensorProto: its fields `data_type`, `name` and `raw_data`."""
        return b"\x10%cB%c%sJ\x01%c" % (data_type, len(name), name.encode(), value)

    uint8, int8 = 2, 3
    for name, zero in ((SIGNED_ZERO, 128), (UNSIGNED_ZERO, 0)):
        graph = graph.replace(scalar(name, int8, 0), scalar(name, uint8, zero))
    return graph
