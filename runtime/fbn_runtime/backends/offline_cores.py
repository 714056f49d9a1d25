"""ONNX Runtime can abort the process on Arm while cores are switched off, as a Jetson's power modes do.

It sizes a table by the cores that are on, and indexes it by any core's number (microsoft/onnxruntime#24092).
"""

import platform
import subprocess
import sys
from functools import cache
from pathlib import Path

from fbn_runtime.errors import FbnError
from fbn_runtime.remedies import Machine

CPUS = Path("/sys/devices/system/cpu")
MENDED_IN = (1, 27)  # which needs Python 3.11, so JetPack 6 cannot have it
# From 1.21 the import aborts; before that, the first session.
TRIAL = """
import resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
import onnxruntime.datasets
onnxruntime.InferenceSession(onnxruntime.datasets.get_example("sigmoid.onnx"), providers=["CPUExecutionProvider"])
"""


def check_cores() -> None:
    if cores := fatal_cores():
        remedy = Machine.detect().switch_on(cores)
        raise FbnError(f"ONNX Runtime before 1.27 crashes while cores {cores} are off. Switch them on ({remedy}).")


@cache
def fatal_cores() -> str:
    """The cores that are off, such as "4-7", if ONNX Runtime would die of that.

    Whether it does depends on the build and on how the cores are laid out, so another process tries it.
    """
    if platform.machine() != "aarch64":
        return ""
    try:
        present, online, offline = ((CPUS / name).read_text().strip() for name in ("present", "online", "offline"))
    except OSError:
        return ""
    if present == online or _is_mended():
        return ""
    return offline if subprocess.run([sys.executable, "-c", TRIAL], capture_output=True).returncode < 0 else ""


def _is_mended() -> bool:
    from importlib import metadata  # which would slow every command's start

    found = [each for name in ("onnxruntime", "onnxruntime-gpu") for each in metadata.distributions(name=name)]
    return bool(found) and all(tuple(map(int, each.version.split(".")[:2])) >= MENDED_IN for each in found)
