"""`fbn-edge doctor`."""

import platform
from collections.abc import Callable

import numpy as np
import PIL

from fbn_runtime.backends import BACKENDS, open_backend
from fbn_runtime.bundle import Bundle
from fbn_runtime.cli.options import Device, device_command
from fbn_runtime.console import count, echo
from fbn_runtime.errors import FbnError
from fbn_runtime.gallery import Gallery
from fbn_runtime.gallery.derived import Derived
from fbn_runtime.images import load_heif


@device_command("doctor")
def doctor(device: Device) -> None:
    """Check the install, the model and the whole gallery. Exits 1 if this device cannot predict."""
    from fbn_runtime.gpu.status import gpu_status

    _line("ok", "Python", f"{platform.python_version()}, NumPy {np.__version__}, Pillow {PIL.__version__}")
    if not load_heif():
        _line("absent", "HEIC", "Phone photos need a decoder (pip install pi-heif).")
    for works, part, detail in gpu_status():
        _line("ok" if works else "absent", part, detail)

    try:
        bundle = Bundle.load(device.model)
    except FbnError as error:
        _line("FAILED", "Model", str(error))
        raise SystemExit(1) from error
    size, base = bundle.preprocessing.size, count(len(bundle.base_classes), "base class")
    _line("ok", "Model", f"{device.model}: {bundle.source}, {size} px, {bundle.precision.upper()}, {base}")

    names = BACKENDS if device.backend == "auto" else [device.backend]
    working = [_check(f"Backend {name}", "absent", _backend, name, bundle) for name in names]
    sound = _check("Gallery", "FAILED", _gallery, Gallery(device.gallery, bundle.base_classes), bundle)
    if not (sound and any(working)):
        raise SystemExit(1)


def _backend(name: str, bundle: Bundle) -> str:
    backend = open_backend(name, bundle)
    engine = getattr(backend, "engine", None)
    precision = engine.precision if engine else bundle.precision
    return f"{precision.upper()}; the probes agree to {bundle.check(backend.embed, precision):.1e}"


def _gallery(gallery: Gallery, bundle: Bundle) -> str:
    if not gallery.path.exists():
        return f"{gallery.path} will be made by the first enrolment"
    derived = Derived(gallery, bundle)
    gallery.verify()
    derived.verify()
    classes = gallery.classes()
    contents = f"{count(len(classes), 'class')}, {count(sum(info.shots for info in classes), 'shot')}"
    return f"{gallery.path}: {contents}. {derived.lost_base_classes() or ''}"


def _check(part: str, failure: str, examine: Callable[..., str], *arguments: object) -> bool:
    try:
        _line("ok", part, examine(*arguments))
    except FbnError as error:
        _line(failure, part, str(error))
        return False
    return True


def _line(state: str, part: str, detail: str) -> None:
    echo(f"{state:7} {part:17} {detail}".rstrip())
