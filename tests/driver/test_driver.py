"""Builds the recording driver, and runs recorded.py on it in a process apart, since it would pass for a GPU here."""

import os
import re
import subprocess
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import pytest

HERE = Path(__file__).parent
CONDA = HERE.parents[1] / ".venv-pycuda"


def output_of(*command, **options):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="the driver is a Linux library")
def test_the_runner_on_a_recording_driver(tmp_path):
    conda = CONDA / "lib/python{}.{}/site-packages".format(*sys.version_info)
    if not (pycuda := PathFinder.find_spec("pycuda", [*sys.path, str(conda)])):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs pycuda: run `make .venv-pycuda`")
    (extension,) = Path(pycuda.origin).parent.glob("_driver*.so")

    # pycuda does not load unless all that it could call is there.
    source = HERE / "libcuda.cpp"
    wanted = set(re.findall(r"\bcu[A-Z]\w+", output_of("nm", "--dynamic", "--undefined-only", extension)))
    missing = wanted - set(re.findall(r"int (cu\w+)\(", source.read_text()))
    flags = ["-std=c++17", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    flags += [f"-Wl,--defsym={name}=unsupported" for name in missing]
    output_of(os.environ.get("CXX", "g++"), *flags, source, "-ldl", "-o", tmp_path / "libcuda.so.1")

    libraries = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))
    environment = os.environ | {"LD_LIBRARY_PATH": libraries}
    if extension.is_relative_to(conda):
        environment["LD_PRELOAD"] = str(CONDA / "lib/libstdc++.so.6")  # the system's may be too old for it
    main = f"import sys, pytest; sys.path.append({str(conda)!r}); sys.exit(pytest.main())"
    options = ["-q", "-Werror::pytest.PytestUnraisableExceptionWarning", f"--basetemp={tmp_path / 'tests'}"]
    output_of(sys.executable, "-c", main, HERE / "recorded.py", *options, env=environment, timeout=300)
