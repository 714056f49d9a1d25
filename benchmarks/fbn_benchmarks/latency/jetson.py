"""What a Jetson says about itself: board, power mode, clocks, temperature and power."""

import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

# The rails that add up to the module's power: on Orin Nano and NX, on Thor, and on AGX Orin.
TOTALS = (("VDD_IN",), ("VIN",), ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"))
INTERVAL_MS = 100


@dataclass(frozen=True)
class Draw:
    """The whole module under one load, idle power included. None where `tegrastats` did not say."""

    watts: float | None
    millijoules_per_image: float | None
    celsius: float | None


@dataclass(frozen=True)
class Jetson:
    board: str
    power_mode: str | None
    clocks_locked: bool | None

    @classmethod
    def detect(cls, root: Path = Path("/")) -> "Jetson | None":
        """This machine, if it is a Jetson."""
        model = root / "proc/device-tree/model"
        board = model.read_text().strip("\0\n") if model.exists() else ""
        if not board.startswith("NVIDIA"):
            return None
        query = shutil.which("nvpmodel") and subprocess.run(["nvpmodel", "-q"], capture_output=True, text=True)
        return cls(board, parse_power_mode(query.stdout) if query else None, _clocks_locked(root))

    def draw(self, work: Iterable[int], seconds: float) -> Draw | None:
        """Watch `tegrastats` for `seconds` of `work`, which yields how many images each of its steps did.

        The power sensors average over a long time, so this cannot share the timing's short turns.
        """
        if not shutil.which("tegrastats"):
            return None
        with tempfile.TemporaryFile("w+") as log:
            with subprocess.Popen(["tegrastats", "--interval", str(INTERVAL_MS)], stdout=log) as monitor:
                try:
                    start, images = time.perf_counter(), 0
                    for done in work:
                        images += done
                        if (spent := time.perf_counter() - start) >= seconds:
                            break
                finally:
                    monitor.terminate()
            log.seek(0)
            return summarise(log.readlines(), spent / images)


def summarise(lines: list[str], seconds_per_image: float) -> Draw:
    """From lines of `tegrastats`. The first third is left out, as the sensors are still settling."""
    lines = lines[len(lines) // 3 :]
    readings = [watts for watts in map(parse_watts, lines) if watts is not None]
    watts = fmean(readings) if readings else None
    celsius = max((heat for heat in map(parse_celsius, lines) if heat is not None), default=None)
    return Draw(watts, watts and 1e3 * watts * seconds_per_image, celsius)


def parse_watts(line: str) -> float | None:
    """A rail reads `NAME now/average` or `NAME now/average/peak`, in mW, with or without the unit."""
    rails = dict(re.findall(r"\b(V[A-Z0-9_]+) (\d+)(?:mW)?/\d", line))
    names = next((names for names in TOTALS if all(name in rails for name in names)), None)
    return sum(int(rails[name]) for name in names) / 1e3 if names else None


def parse_celsius(line: str) -> float | None:
    """The hottest zone. One that is switched off reads -256, and the power chip's is a constant."""
    zones = re.findall(r"\b(?!PMIC)\w+@(-?[\d.]+)C", line)
    return max((heat for heat in map(float, zones) if heat > -100), default=None)


def parse_power_mode(text: str) -> str | None:
    """From the output of `nvpmodel -q`."""
    match = re.search(r"NV Power Mode: *(\S+)", text)
    return match[1] if match else None


def _clocks_locked(root: Path) -> bool | None:
    """`jetson_clocks` raises the GPU's lowest frequency to its highest."""
    for gpu in sorted((root / "sys/class/devfreq").glob("*")):
        if re.search("gpu|ga10b", gpu.name):
            return (gpu / "min_freq").read_text() == (gpu / "max_freq").read_text()
    return None
