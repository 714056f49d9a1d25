"""The fastest form of a large graph on this CPU. It is kept, so that later starts take less time and memory."""

import hashlib
import logging
import shutil
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from fbn_plugins.files import cache_dir
from fbn_runtime.backends.onnxruntime import OnnxRuntimeBackend, cpu_features, load_onnxruntime
from fbn_runtime.bundle import TOLERANCE, Bundle, largest_distance
from fbn_runtime.errors import FbnError

LEAST_BYTES = 16 << 20  # a smaller graph is optimised in the time that its probes take
KEPT = 3  # models
VERSION = 3  # of what an entry holds, and of the rewrite to INT8
GRAPH = "graph.onnx"


def open_cpu(bundle: Bundle, exact: bool = False) -> OnnxRuntimeBackend:
    """A large FP32 transformer runs in INT8 if its probes pass, unless it must be `exact`.

    The cache only saves work. Whatever is wrong with it, the answers are the same.
    """
    if len(bundle.graph) < LEAST_BYTES or bundle.precision != "fp32":
        return OnnxRuntimeBackend(bundle.graph, precision=bundle.precision)
    exact = exact or not find_spec("onnx")  # onnxruntime-gpu comes without it
    key = f"{VERSION} {bundle.model_id} {exact} {load_onnxruntime().__version__} {cpu_features()}"
    entry = cache_dir() / "onnxruntime" / hashlib.sha256(key.encode() + bundle.probe_pixels.tobytes()).hexdigest()[:32]
    with suppress(FbnError, OSError, ValueError, EOFError, StopIteration):
        return _reopen(entry, bundle)
    with suppress(FbnError, OSError):
        return _fill(entry, bundle, exact)
    return _prepare(bundle, exact)


def _prepare(bundle: Bundle, exact: bool, save_to: Path | None = None) -> OnnxRuntimeBackend:
    if not exact and b"Softmax" in bundle.graph:  # which spares a convolutional network the parser
        import onnx

        from fbn_runtime.graphs.transformer import to_dynamic_int8

        if model := to_dynamic_int8(onnx.load_from_string(bundle.graph)):
            try:
                backend = OnnxRuntimeBackend(model.SerializeToString(), save_to=save_to, dynamic=True)
                bundle.check(backend.embed, "int8")
                return backend
            except FbnError as error:
                logging.getLogger("fbn").warning("Using FP32 on this CPU, since INT8 failed. %s", error)
    return OnnxRuntimeBackend(bundle.graph, save_to=save_to)


def _reopen(entry: Path, bundle: Bundle) -> OnnxRuntimeBackend:
    """INT8's limit would hide damage, so a probe must come out as it did when the entry was made."""
    answer = next(entry.glob("*.npy"))
    backend = OnnxRuntimeBackend(entry / GRAPH, dynamic=answer.stem == "int8")
    if not largest_distance(backend.embed(bundle.probe_pixels[:1]), np.load(answer)) <= TOLERANCE["fp32"]:
        raise FbnError(f"{entry} is damaged.")
    return backend


def _fill(entry: Path, bundle: Bundle, exact: bool) -> OnnxRuntimeBackend:
    entry.parent.mkdir(parents=True, exist_ok=True)
    others = sorted(set(entry.parent.iterdir()) - {entry}, key=lambda path: path.stat().st_mtime, reverse=True)
    for stale in (entry, *others[KEPT - 1 :]):
        shutil.rmtree(stale, ignore_errors=True)
    with tempfile.TemporaryDirectory(dir=entry.parent) as partial:
        backend = _prepare(bundle, exact, Path(partial, GRAPH))
        np.save(Path(partial, f"{backend.precision}.npy"), backend.embed(bundle.probe_pixels[:1]))
        with suppress(OSError):  # another process was quicker
            Path(partial).rename(entry)
    return backend
