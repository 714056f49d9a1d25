"""TensorRT itself: `tensorrt` where that is installed, else `tensorrt_rtx`, with one logger and our plugin."""

import atexit
import ctypes
import logging
import shutil
import signal
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from fbn_runtime.errors import FbnError

_OLDEST = (10, 3)
_RTX_NAME = "libtensorrt_rtx.so"
_errors: deque[str] = deque(maxlen=8)


@cache
def tensorrt() -> Any:
    name = next(filter(find_spec, ("tensorrt", "tensorrt_rtx")), None)
    if name is None:
        raise FbnError("TensorRT is not installed (JetPack has it; elsewhere, pip install tensorrt or tensorrt-rtx).")
    try:
        if name == "tensorrt_rtx":
            _give_rtx_its_name()
        module = import_module(name)
    except (ImportError, OSError) as error:
        raise FbnError(f"{name} is installed but cannot be loaded: {error}. Reinstall it.") from error
    if name == "tensorrt" and tuple(map(int, module.__version__.split(".")[:2])) < _OLDEST:
        raise FbnError(f"TensorRT is {module.__version__}; fbn needs 10.3 or later (JetPack 6.1).")
    return module


def version() -> str:
    return f"{tensorrt().__name__} {tensorrt().__version__}"


def is_rtx() -> bool:
    return tensorrt().__name__ == "tensorrt_rtx"


@cache
def logger() -> Any:
    """TensorRT wants one for the whole process. Its errors go into ours, and the rest into the debug log."""
    trt = tensorrt()

    class Logger(trt.ILogger):  # type: ignore[name-defined]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                _errors.append(" ".join(message.split()))
            logging.getLogger("fbn").debug("TensorRT: %s", message)

    return Logger()


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Hold Ctrl-C and SIGTERM until the block ends. Yields those that have come so far.

    Python would raise them inside our logger or plugin, and TensorRT drops whatever its callbacks raise.
    """
    held: list[int] = []
    earlier = {}
    if threading.current_thread() is threading.main_thread():  # no other runs handlers
        for kind in (signal.SIGINT, signal.SIGTERM):
            if callable(signal.getsignal(kind)):
                earlier[kind] = signal.signal(kind, lambda number, _: held.append(number))
    try:
        yield held
    finally:
        for kind, handler in earlier.items():
            signal.signal(kind, handler)
        for number in held:
            signal.raise_signal(number)


def failure(what: str) -> FbnError:
    """An error that ends with TensorRT's latest complaint."""
    reason = _errors[-1] if _errors else "it gave no reason"
    _errors.clear()
    return FbnError(f"TensorRT cannot {what}: {reason}")


def start(kind: Any) -> Any:
    """A `Builder` or a `Runtime`. Either fails if, for one, the driver is too old for this TensorRT."""
    try:
        return kind(logger())
    except TypeError as error:  # how the bindings report a null pointer
        raise failure("start") from error


def register_plugin() -> None:
    try:
        from fbn_plugins.plugin import register
    except ImportError as error:
        raise FbnError(f"The plugin needs cuda-bindings: {error} (pip install cuda-bindings).") from error
    register(tensorrt())


def prepare_to_parse_plugins() -> None:
    register_plugin()
    if not _reads_fields():
        raise FbnError(
            f"{version()} misreads a plugin's fields under NumPy {np.__version__}. "
            "Run pip install 'numpy<2', upgrade TensorRT to 10.16, or use the folded lowering."
        )
    if is_rtx() and not _give_rtx_its_name():
        raise FbnError(
            f"tensorrt_rtx was imported before fbn could give it the name {_RTX_NAME}, without which its parser "
            "aborts on a plugin. Import it with fbn_runtime.gpu.library.tensorrt(), or use the folded lowering."
        )


def _reads_fields() -> bool:
    """Under NumPy 2, TensorRT up to 10.15 silently gives a field's first number in place of every other."""
    trt, numbers = tensorrt(), np.array([1, 2], np.int32)
    return np.array_equal(trt.PluginField("numbers", numbers, trt.PluginFieldType.INT32).data, numbers)


@cache
def _give_rtx_its_name() -> bool:
    """Whether the parser will find `_RTX_NAME`, which it opens on meeting a plugin and the wheel lacks.

    It looks in the folder that it was loaded from. So load it from a folder of links that has the name.
    """
    spec = find_spec("tensorrt_rtx_libs")
    if sys.platform != "linux" or spec is None or spec.origin is None:
        return True
    wheel = Path(spec.origin).parent
    if (wheel / _RTX_NAME).exists():
        return True
    if "tensorrt_rtx_libs" in sys.modules:
        return False
    links = Path(tempfile.mkdtemp(prefix="fbn-"))
    atexit.register(shutil.rmtree, links, ignore_errors=True)
    for library in wheel.glob(f"{_RTX_NAME}.*"):
        (links / _RTX_NAME).unlink(missing_ok=True)
        (links / _RTX_NAME).symlink_to(library)
    for parser in wheel.glob("libtensorrt_onnxparser*"):
        (links / parser.name).symlink_to(parser)
        ctypes.CDLL(str(links / parser.name))
    return True
