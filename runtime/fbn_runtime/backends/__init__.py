"""What runs a bundle's graph. Each heavy dependency sits behind `open_backend`."""

import logging
from typing import TYPE_CHECKING, Protocol

from fbn_runtime.errors import FbnError

if TYPE_CHECKING:
    import numpy as np

    from fbn_runtime.bundle import Bundle

BACKENDS = ("tensorrt", "cuda", "cpu")  # fastest first
CHOICES = ("auto", *BACKENDS, "cpu-exact")  # the last keeps the bundle's own precision


class Backend(Protocol):
    """One that can resize also has `embed_frame`, from a `uint8` RGB frame (H, W, 3) of any size to (1, D)."""

    name: str
    precision: str  # what really runs, a key of `bundle.TOLERANCE`
    batch: int  # how many images it likes at once

    def embed(self, pixels: "np.ndarray") -> "np.ndarray":
        """`uint8` (N, size, size, 3) to unit-length `float32` (N, D), for any N ≥ 1, from any thread."""
        ...


def open_backend(name: str, bundle: "Bundle") -> Backend:
    """The named backend; or for "auto", the fastest that works, with one notice of those passed over."""
    if name not in CHOICES:
        raise FbnError(f"There is no backend {name!r}; expected {', '.join(CHOICES)}.")
    if name != "auto":
        return _open(name, bundle)
    reasons = []
    for candidate in BACKENDS:
        try:
            backend = _open(candidate, bundle)
        except FbnError as error:
            reasons.append(f"{candidate}: {error}")
            continue
        if reasons:
            logging.getLogger("fbn").warning("Using the %s backend. Passed over %s", candidate, " ".join(reasons))
        return backend
    raise FbnError(f"No backend can run the model. {' '.join(reasons)}")


def _open(name: str, bundle: "Bundle") -> Backend:
    if name == "tensorrt":
        from fbn_runtime.backends.tensorrt import open_tensorrt

        return open_tensorrt(bundle)

    from fbn_runtime.backends.cpu_cache import open_cpu
    from fbn_runtime.backends.detector import open_detector
    from fbn_runtime.backends.onnxruntime import OnnxRuntimeBackend

    backend: Backend
    device = name.removesuffix("-exact")
    if bundle.region_graph:
        backend = open_detector(bundle.graph, bundle.region_graph, device)
    elif device == "cpu":
        backend = open_cpu(bundle, exact=name != device)
    else:
        backend = OnnxRuntimeBackend(bundle.graph, device, precision=bundle.precision)
    if device != "cpu":  # which is what export itself checked the probes on
        bundle.check(backend.embed, bundle.precision)
    return backend
