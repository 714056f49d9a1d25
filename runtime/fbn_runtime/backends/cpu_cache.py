"""Keeps ONNX Runtime's optimised form of a large graph, so that later starts take less time and memory."""

import hashlib
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from fbn_plugins.files import cache_dir
from fbn_runtime.backends.onnxruntime import OnnxRuntimeBackend, cpu_features, load_onnxruntime
from fbn_runtime.bundle import Bundle
from fbn_runtime.errors import FbnError

LEAST_BYTES = 16 << 20  # a smaller graph is optimised in the time that its probes take
KEPT = 3  # models
GRAPH = "graph.onnx"


def open_cpu(bundle: Bundle) -> OnnxRuntimeBackend:
    """The cache only saves work. Whatever is wrong with it, the bundle's own graph serves."""
    if len(bundle.graph) < LEAST_BYTES or bundle.precision != "fp32":  # only FP32's probes would show slight damage
        return OnnxRuntimeBackend(bundle.graph)
    key = f"{bundle.model_id} {load_onnxruntime().__version__} {cpu_features()}"
    entry = cache_dir() / "onnxruntime" / hashlib.sha256(key.encode()).hexdigest()[:32]
    with suppress(FbnError, OSError):
        backend = OnnxRuntimeBackend(entry / GRAPH)
        # One at a time, since ONNX Runtime keeps the memory of the largest batch that it has run.
        bundle.check(lambda probes: np.concatenate([backend.embed(probe[None]) for probe in probes]), "fp32")
        return backend
    with suppress(FbnError, OSError):
        return _fill(entry, bundle)
    return OnnxRuntimeBackend(bundle.graph)


def _fill(entry: Path, bundle: Bundle) -> OnnxRuntimeBackend:
    entry.parent.mkdir(parents=True, exist_ok=True)
    others = sorted(set(entry.parent.iterdir()) - {entry}, key=lambda path: path.stat().st_mtime, reverse=True)
    for stale in (entry, *others[KEPT - 1 :]):
        shutil.rmtree(stale, ignore_errors=True)
    with tempfile.TemporaryDirectory(dir=entry.parent) as partial:
        backend = OnnxRuntimeBackend(bundle.graph, save_to=Path(partial, GRAPH))
        with suppress(OSError):  # another process was quicker
            Path(partial).rename(entry)
    return backend
