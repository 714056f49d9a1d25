"""The sections of the board's report. Each runs as a process, and prints Markdown as soon as it knows it."""

import platform
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from fbn_benchmarks.latency.jetson import Jetson
from fbn_benchmarks.latency.photos import SIZES, five_shots, originals, save_jpegs
from fbn_benchmarks.latency.race import Contender, Race, Row, run_row
from fbn_benchmarks.latency.report import describe_machine
from fbn_runtime import Recognizer
from fbn_runtime.backends import Backend, open_backend
from fbn_runtime.bundle import TOLERANCE, Bundle, largest_distance
from fbn_runtime.cli.checkup import check_install, describe_bundle
from fbn_runtime.errors import FbnError
from fbn_runtime.gpu.device import open_gpu
from fbn_runtime.remedies import Machine

BATCHES = (1, 4, 16)


@dataclass(frozen=True)
class Setting:
    """`folder` is for scratch files, and each row is timed for `seconds`."""

    model: Path
    folder: Path
    seconds: float


def machine(_: Setting) -> Iterator[str]:
    for name, value in {"system": platform.platform(), **describe_machine(Jetson.detect())}.items():
        listed = ", ".join(f"{key} {each}" for key, each in value.items()) if isinstance(value, dict) else value
        yield f"- {name}: {listed or 'none'}"


def install(setting: Setting) -> Iterator[str]:
    for finding in check_install(Machine.detect()):
        yield from (f"    {line}" for line in finding.lines())
    yield f"\nThe model: {describe_bundle(Bundle.load(setting.model))}."


def onnxruntime(name: str, setting: Setting) -> Iterator[str]:
    bundle, start = Bundle.load(setting.model), time.perf_counter()
    backend = open_backend(name, bundle)
    yield f"{backend.precision.upper()}, opened in {time.perf_counter() - start:.1f} s."
    yield from _table(backend, bundle, setting)


def tensorrt(lowering: str, precision: str | None, setting: Setting) -> Iterator[str]:
    from fbn_runtime.gpu.engines import build_engine

    bundle, gpu, start = Bundle.load(setting.model), open_gpu(), time.perf_counter()
    engine = build_engine(bundle, precision, lowering)
    yield (
        f"{engine.precision.upper()} on {gpu.name}, built in {time.perf_counter() - start:.0f} s. "
        f"Plugin layers: {engine.plugin_layers}, of which {engine.fourier_layers} run the Fourier kernel."
    )
    yield from _table(open_backend("tensorrt", bundle), bundle, setting)


STEPS: dict[str, Callable[[Setting], Iterator[str]]] = {
    "Machine": machine,
    "Install": install,
    "cpu": partial(onnxruntime, "cpu"),
    "cpu-exact": partial(onnxruntime, "cpu-exact"),
    "cuda": partial(onnxruntime, "cuda"),
    "tensorrt, folded": partial(tensorrt, "folded", None),
    "tensorrt, folded, FP32": partial(tensorrt, "folded", "fp32"),
    "tensorrt, plugin": partial(tensorrt, "plugin", None),
}


def _table(backend: Backend, bundle: Bundle, setting: Setting) -> Iterator[str]:
    def row(work: str, race: Race, error: str = "") -> str:
        (timing,) = run_row(Row(work, lambda: race), setting.seconds, jetson).timings
        draw = timing.draw
        numbers = [timing.median_ms, timing.p99_ms, draw and draw.watts, draw and draw.celsius]
        cells = [work, error, str(timing.runs), *(f"{number:.2f}" if number else "" for number in numbers)]
        return f"| {' | '.join(cells)} |"

    jetson, tolerance = Jetson.detect(), TOLERANCE[backend.precision]
    yield f"\n| Work | Probe error (at most {tolerance:g}) | Runs | Median ms | p99 ms | W | °C |\n{'|---' * 7}|"
    count = len(bundle.probe_pixels)
    for size in BATCHES:
        picks = np.arange(-(-count // size) * size) % count  # every probe, in whole batches
        batches = np.split(bundle.probe_pixels[picks], len(picks) // size)
        error = largest_distance(np.concatenate(list(map(backend.embed, batches))), bundle.probe_embeddings[picks])
        verdict = f"{error:.1e}" if error <= tolerance else f"**WRONG** by {error:.1e}"
        yield row(f"Network, batch of {size}", Race(Contender("fbn", backend.embed), [], batches), verdict)

    known, new, *_ = pictures = originals(None)
    with Recognizer(bundle, setting.folder / "gallery.db", backend) as fbn:
        fbn.enroll("drawn fish 1", five_shots(known))
        predict = Contender("fbn", fbn.predict)
        frames = [np.asarray(picture.resize(SIZES["1080p"])) for picture in pictures]
        yield row("1080p frame to label", Race(predict, [], frames))
        jpegs = save_jpegs(pictures, SIZES["1080p"], setting.folder / "photos")
        yield row("1080p JPEG to label", Race(predict, [], jpegs))
        shots = save_jpegs(five_shots(new), SIZES["1080p"], setting.folder / "shots")
        enrol = Contender("fbn", partial(fbn.enroll, "drawn fish 2"), reset=fbn.gallery.undo)
        yield row("Enrol five 1080p JPEGs", Race(enrol, [], [shots]))


if __name__ == "__main__":
    title, model, folder, seconds = sys.argv[1:]
    try:
        for text in STEPS[title](Setting(Path(model), Path(folder), float(seconds))):
            print(text)
    except FbnError as reason:
        print(f"\n**Stopped**: {reason}")
