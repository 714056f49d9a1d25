"""`fbn-edge` left running in a process of its own."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from fbn_benchmarks.latency.processes import Command, fbn_edge
from fbn_runtime.cli.options import Device
from fbn_runtime.errors import FbnError


class Service:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process

    def lines(self) -> Iterator[str]:
        """Its notices and events, until it ends."""
        line = "It gave no reason."
        for line in self._process.stdout or ():
            yield line
        if self._process.wait():
            raise FbnError(f"A timed command failed: {line.strip()}")

    def events(self) -> Iterator[dict[str, Any]]:
        return (json.loads(line) for line in self.lines() if line.startswith("{"))

    def stop(self) -> None:
        self._process.terminate()

    def megabytes(self, field: str = "VmRSS") -> float:
        """Resident now, or with VmHWM at its peak; 0 once it has ended. Linux only."""
        status = Path(f"/proc/{self._process.pid}/status").read_text().splitlines()
        return sum(int(line.split()[1]) for line in status if line.startswith(field)) * 1024 / 1e6


def service(device: Device, *arguments: str | Path) -> AbstractContextManager[Service]:
    places = ("--model", device.model, "--gallery", device.gallery, "--backend", device.backend)
    return running(fbn_edge(*arguments, *places))


@contextmanager
def running(command: Command) -> Iterator[Service]:
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            yield Service(process)
        finally:
            process.terminate()
            process.communicate()
