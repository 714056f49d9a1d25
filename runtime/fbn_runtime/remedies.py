"""The command that installs or mends each part. On a Jetson, several come from JetPack and not from pip."""

import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

JETPACK = "sudo apt install nvidia-jetpack"
_SYSTEM_PACKAGES = ("usr/lib/python3*/dist-packages", "usr/local/lib/python3*/dist-packages")
_OPENCV_WHEELS = ("opencv-python", "opencv-python-headless", "opencv-contrib-python", "opencv-contrib-python-headless")


def extra(name: str) -> str:
    return f"pip install '.[{name}]'"


@dataclass(frozen=True)
class Machine:
    """`jetson_linux` is a Jetson's release, such as (36, 4) for JetPack 6.1 and 6.2, or None on other machines."""

    jetson_linux: tuple[int, int] | None = None
    root: Path = Path("/")

    @classmethod
    def detect(cls, root: Path = Path("/")) -> "Machine":
        try:
            release = re.search(r"R(\d+).*?REVISION: (\d+)", (root / "etc/nv_tegra_release").read_text())
        except OSError:
            release = None
        return cls((int(release[1]), int(release[2])) if release else None, root)

    @property
    def is_jetpack_6(self) -> bool:
        return self.jetson_linux is not None and self.jetson_linux[0] == 36

    def driver(self) -> str:
        if self.jetson_linux:  # which always has the driver, but only these groups may use it
            return "sudo usermod -aG video,render $USER  # then log in again"
        return "sudo ubuntu-drivers install  # on Ubuntu with an NVIDIA GPU"

    def switch_on(self, cores: str) -> str:
        """A Jetson's power mode decides which cores are on, and mode 0 has them all."""
        return "sudo nvpmodel -m 0" if self.jetson_linux else f"sudo chcpu --enable {cores}"

    def pycuda(self) -> str:
        """It compiles, and finds the toolkit by `nvcc`."""
        build = "PATH=/usr/local/cuda/bin:$PATH pip install pycuda"
        return f"{JETPACK} python3-dev && {build}" if self.jetson_linux else build

    def tensorrt(self) -> str:
        return self._from_jetpack("tensorrt") if self.jetson_linux else extra("tensorrt")

    def nvrtc(self, driver: str | None) -> str:
        """`driver` is its CUDA version, whose major number the bindings must match."""
        by_board = self.jetson_linux and ("12" if self.is_jetpack_6 else "13")
        major = by_board or (driver or "13").partition(".")[0]
        if self.jetson_linux:
            return f"{JETPACK} && pip install 'cuda-bindings=={major}.*'"
        return f"pip install 'cuda-bindings[all]=={major}.*'"

    def opencv(self, error: ImportError) -> str:
        if not isinstance(error, ModuleNotFoundError) and "numpy" in str(error).lower():
            return "pip install 'numpy<2'"  # JetPack's OpenCV is built against NumPy 1
        return self._from_jetpack("cv2") if self.jetson_linux else extra("video")

    def gstreamer(self) -> str:
        """pip's OpenCV has none, and hides the system's."""
        from importlib import metadata  # which would slow every command's start

        wheels = [name for name in _OPENCV_WHEELS if any(metadata.distributions(name=name))]
        system = self._from_jetpack("cv2", JETPACK if self.jetson_linux else "sudo apt install python3-opencv")
        return f"pip uninstall {' '.join(wheels)} && {system}" if wheels else system

    def _from_jetpack(self, module: str, install: str = JETPACK) -> str:
        """apt installs for the system's Python, which a virtual environment sees only if it is made to."""
        is_there = any(any(self.root.glob(f"{folder}/{module}*")) for folder in _SYSTEM_PACKAGES)
        steps = [] if is_there else [install]
        if sys.prefix != sys.base_prefix:
            steps.append(f"python3 -m venv --system-site-packages {shlex.quote(sys.prefix)}")
        return " && ".join(steps) or install
