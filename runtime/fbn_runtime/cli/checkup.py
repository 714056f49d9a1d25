"""Each part of an install, the model and the gallery: whether it works, and the command that mends it."""

import os
import platform
import re
import shlex
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import PIL

from fbn_plugins.compiler import nvrtc_version
from fbn_plugins.launch import CudaError
from fbn_runtime.backends import BACKENDS, open_backend
from fbn_runtime.backends.offline_cores import fatal_cores
from fbn_runtime.backends.onnxruntime import load_onnxruntime
from fbn_runtime.bundle import Bundle
from fbn_runtime.console import EXTRAS, count
from fbn_runtime.data.images import load_heif
from fbn_runtime.errors import FbnError
from fbn_runtime.gallery import Gallery
from fbn_runtime.gallery.derived import Derived
from fbn_runtime.gpu import device, library
from fbn_runtime.live.sources import has_gstreamer
from fbn_runtime.remedies import Machine, extra

State = Literal["ok", "absent", "FAILED"]


class Finding(NamedTuple):
    """One can do without what is "absent", but cannot predict if anything has "FAILED"."""

    state: State
    part: str
    detail: str
    remedy: str | None = None

    def lines(self) -> Iterator[str]:
        yield f"{self.state:7} {self.part:17} {self.detail}".rstrip()
        if self.remedy:
            yield f"{'':25} $ {self.remedy}"


def check_install(machine: Machine) -> Iterator[Finding]:
    yield Finding("ok", "Python", f"{platform.python_version()}, NumPy {np.__version__}, Pillow {PIL.__version__}")
    if release := machine.jetson_linux:
        if release >= (36, 4):
            yield Finding("ok", "Jetson Linux", "{}.{}".format(*release))
        else:
            yield Finding("absent", "Jetson Linux", "{}.{} is too old; flash JetPack 6.1 or later.".format(*release))
    if not load_heif():
        yield Finding("absent", "HEIC", "Phone photos need a decoder.", "pip install pi-heif")
    remedy = machine.switch_on(fatal_cores()) if fatal_cores() else extra("cpu")
    yield _examine("ONNX Runtime", lambda: load_onnxruntime().__version__, remedy)
    yield from _gpu(machine)
    yield from _video(machine)
    yield _examine("Server", lambda: _packages(EXTRAS["serve"], "`serve`"), extra("serve"))


def check_files(model: Path, gallery: Path, backend: str) -> Iterator[Finding]:
    """The model, the backend or every one for "auto", and the whole gallery."""
    try:
        bundle = Bundle.load(model)
    except FbnError as error:
        remedy = f"fbn-export --out {shlex.quote(str(model))}  # on a workstation, then copy it here"
        yield Finding("FAILED", "Model", str(error), remedy)
        return
    yield Finding("ok", "Model", f"{model}: {bundle.source}, {describe_bundle(bundle)}")

    any_works = False
    for name in BACKENDS if backend == "auto" else [backend]:
        yield (finding := _examine(f"Backend {name}", lambda: _backend(name, bundle)))  # noqa: B023
        any_works |= finding.state == "ok"
    if not any_works:
        yield Finding("FAILED", "Backends", "None runs the model. The lines above say what each one lacks.")

    yield _examine("Gallery", lambda: _gallery(Gallery(gallery, bundle.base_classes), bundle), failure="FAILED")
    folder = next(path for path in gallery.absolute().parents if path.exists())  # SQLite's journal goes there
    for path in (folder, gallery):
        if path.exists() and not os.access(path, os.W_OK):
            remedy = f"sudo chown $USER {shlex.quote(str(path))} && chmod u+w {shlex.quote(str(path))}"
            yield Finding("absent", "Enrolling", f"{path} cannot be written.", remedy)


def describe_bundle(bundle: Bundle) -> str:
    """With nothing that its owner named."""
    megabytes, base = (len(bundle.graph) + len(bundle.region_graph)) / 1e6, len(bundle.base_classes)
    return (
        f"{megabytes:.1f} MB, {bundle.preprocessing.size} px, {bundle.precision.upper()}, {count(base, 'base class')}"
    )


def _gpu(machine: Machine) -> Iterator[Finding]:
    yield (driver := _examine("NVIDIA driver", lambda: f"CUDA {device.driver_version()}", machine.driver()))
    cuda = device.driver_version() if driver.state == "ok" else None
    yield _examine("pycuda", lambda: "built for CUDA {}.{}".format(*device.pycuda().get_version()), machine.pycuda())
    yield _examine("TensorRT", library.version, machine.tensorrt())
    yield _examine("NVRTC", lambda: "{}.{}".format(*nvrtc_version()), machine.nvrtc(cuda))
    yield _examine("onnx", lambda: _packages(["onnx"], "Building an engine"), "pip install onnx")


def _video(machine: Machine) -> Iterator[Finding]:
    yield _examine("PyAV", lambda: _packages(["av"], "Watching a file or a stream"), extra("video"))
    try:
        import cv2
    except ImportError as error:
        yield Finding("absent", "OpenCV", f"Large images and `watch` need it ({error}).", machine.opencv(error))
        return
    yield Finding("ok", "OpenCV", cv2.__version__)
    if has_gstreamer():
        yield Finding("ok", "GStreamer", "in OpenCV")
    else:
        yield Finding("absent", "GStreamer", "Pipelines and CSI cameras need it in OpenCV.", machine.gstreamer())


def _packages(names: list[str], purpose: str) -> str:
    if missing := [name for name in names if not find_spec(name)]:
        raise FbnError(f"{purpose} needs {', '.join(missing)}.")
    return "installed"


def _backend(name: str, bundle: Bundle) -> str:
    backend = open_backend(name, bundle)
    return f"{backend.precision.upper()}; the probes agree to {bundle.check(backend.embed, backend.precision):.1e}"


def _gallery(gallery: Gallery, bundle: Bundle) -> str:
    if not gallery.path.exists():
        return f"{gallery.path} will be made by the first enrolment"
    derived = Derived(gallery, bundle)
    gallery.verify()
    classes = gallery.classes()
    contents = f"{count(len(classes), 'class')}, {count(sum(info.shots for info in classes), 'shot')}"
    return f"{gallery.path}: {contents}. {derived.lost_base_classes() or ''}"


def _examine(part: str, describe: Callable[[], str], remedy: str | None = None, failure: State = "absent") -> Finding:
    try:
        return Finding("ok", part, describe())
    except (FbnError, CudaError) as error:
        # The remedy fits this machine, so it replaces the general advice that ends the message in brackets.
        detail = re.sub(r" \([^()]*(pip install|sudo)[^()]*\)", "", str(error)) if remedy else str(error)
        return Finding(failure, part, detail, remedy)
