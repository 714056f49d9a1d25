"""What the TensorRT backend needs, and whether each part is there."""

from fbn_plugins.compiler import nvrtc_version
from fbn_plugins.launch import CudaError
from fbn_runtime.errors import FbnError
from fbn_runtime.gpu import device, library


def gpu_status() -> list[tuple[bool, str, str]]:
    """For each part: whether it works, its name, and its version or what to do."""
    checks = {
        "NVIDIA driver": lambda: f"CUDA {device.driver_version()}",
        "pycuda": lambda: "built for CUDA {}.{}".format(*device.pycuda().get_version()),
        "TensorRT": library.version,
        "NVRTC": lambda: "{}.{}".format(*nvrtc_version()),
    }
    status = []
    for part, check in checks.items():
        try:
            status.append((True, part, check()))
        except (FbnError, CudaError) as error:
            status.append((False, part, str(error)))
    return status
