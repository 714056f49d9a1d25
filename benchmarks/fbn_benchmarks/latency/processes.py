"""Whole commands, each in a new process."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from fbn_runtime.errors import FbnError

Command = Sequence[str | Path]

# A process starts with its parent's peak memory on record, so the parent must be a small one.
_WATCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def python(*arguments: str | Path) -> Command:
    return [sys.executable, *arguments]


def fbn_edge(*arguments: str | Path) -> Command:
    return python("-c", "from fbn_runtime.cli import main; main()", *arguments)


def output_of(command: Command) -> str:
    """Its standard output. The model hub is off, so that no peer waits for the network."""
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    if done.returncode:
        raise FbnError(f"A timed command failed: {(done.stderr.strip() or 'it gave no reason').splitlines()[-1]}")
    return done.stdout.strip()


def peak_memory(command: Command) -> int:
    """The most resident bytes that it held."""
    return int(output_of(python("-S", "-c", _WATCHER, *command)))
