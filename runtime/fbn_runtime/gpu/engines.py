"""A bundle's TensorRT engine: built, checked, chosen by the clock, and cached."""

import itertools
import json
import logging
import statistics
import time
import zipfile
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fbn_plugins.bank import PLUGIN_VERSION
from fbn_plugins.files import atomic_write, cache_dir
from fbn_runtime.bundle import Bundle
from fbn_runtime.data.views import Embed
from fbn_runtime.errors import FbnError
from fbn_runtime.gpu import library
from fbn_runtime.gpu.builder import MAX_BATCH, build_plan
from fbn_runtime.gpu.detector import joined_look
from fbn_runtime.gpu.device import open_gpu
from fbn_runtime.gpu.runner import BATCHES, Runner
from fbn_runtime.head.regions import embed_main_objects

if TYPE_CHECKING:
    from onnx import ModelProto

LOWERINGS = ("auto", "plugin", "folded")
BUILD = 2  # raise it when lowering or building changes, and cached engines and failures are dropped
_BLOBS = ("plan", "runtime_cache")
log = logging.getLogger("fbn")


@dataclass(frozen=True)
class Engine:
    plan: bytes = field(repr=False)
    precision: str
    lowering: str  # "plugin" or "folded"
    plugin_layers: int
    fourier_layers: int  # those of them that run the Fourier kernel
    error: float | None = None  # on the bundle's probes
    seconds: float | None = None  # for one image
    not_run: str | None = None  # why the two above are missing
    runtime_cache: bytes = field(default=b"", repr=False)  # as `Runner` takes it


@dataclass(frozen=True)
class CacheEntry:
    """An engine, what it is bound to, and the options that it was asked for with, which a rebuild repeats."""

    engine: Engine
    stamp: str
    precision: str | None
    lowering: str


def build_engine(bundle: Bundle, precision: str | None = None, lowering: str = "auto") -> Engine:
    """Build the engine that `open_engine` will use from now on. Where there is a GPU, it has passed the probes.

    An FP32 bundle gives an FP16 engine by default, or FP32 if that fails. Other bundles are built as they are.
    """
    if lowering not in LOWERINGS:
        raise FbnError(f"There is no lowering {lowering!r}; expected {', '.join(LOWERINGS)}.")
    if precision not in (None, bundle.precision) and (bundle.precision, precision) != ("fp32", "fp16"):
        raise FbnError(
            f"An {bundle.precision.upper()} bundle cannot give an {str(precision).upper()} engine. "
            "Export the model again with that precision."
        )
    _need_onnx()
    stamp = _stamp()
    if precision or bundle.precision != "fp32":
        engine = _fastest(bundle, precision or bundle.precision, lowering)
    else:
        try:
            engine = _fastest(bundle, "fp16", lowering)
        except FbnError as error:
            engine = _fastest(bundle, "fp32", lowering)
            log.warning("The engine is FP32, since FP16 failed: %s", error)
    _store(cache_path(bundle), CacheEntry(engine, stamp, precision, lowering))
    with suppress(OSError):
        _failure_path(bundle).unlink()
    return engine


def cached_engine(bundle: Bundle, rebuild: bool = False) -> Engine:
    """The engine that was last built for `bundle`; a new one if that is missing, damaged, stale or unwanted.

    A build that failed here is not tried again until `build_engine` is called, or the stamp changes.
    """
    entry, stamp, failure = _load(cache_path(bundle)), _stamp(), _failure_path(bundle)
    if entry and entry.stamp == stamp and not rebuild:
        return entry.engine
    with suppress(OSError, ValueError):
        if reason := json.loads(failure.read_bytes()).get(stamp):
            raise FbnError(f"Its build failed earlier: {reason} To try again, run fbn-export MODEL --to trt.")
    _need_onnx()
    log.warning("Building a TensorRT engine for this model and GPU. It is done once, and can take minutes.")
    try:
        return build_engine(bundle, entry.precision, entry.lowering) if entry else build_engine(bundle)
    except FbnError as error:
        with suppress(OSError), atomic_write(failure) as file:
            file.write(json.dumps({stamp: str(error)}).encode())
        raise


def open_engine(bundle: Bundle) -> tuple[Engine, Runner]:
    """The bundle's engine on the GPU, after it has passed the probes in this process."""
    engine = cached_engine(bundle)
    try:
        return engine, _checked(bundle, engine)[0]
    except FbnError as error:
        log.warning("The cached engine does not work: %s", error)
    engine = cached_engine(bundle, rebuild=True)
    return engine, _checked(bundle, engine)[0]


def cache_path(bundle: Bundle) -> Path:
    return cache_dir() / "engines" / f"{bundle.model_id}.zip"


def _failure_path(bundle: Bundle) -> Path:
    return cache_path(bundle).with_suffix(".failed")


def _need_onnx() -> None:
    if not find_spec("onnx"):
        raise FbnError("Building an engine needs onnx (pip install onnx).")


def _fastest(bundle: Bundle, precision: str, lowering: str) -> Engine:
    """The first candidate is the safest, and must work. Another replaces it only by passing the probes faster."""
    from fbn_runtime.graphs.lowering import lowerings

    (_, safest), *others = lowerings(bundle, precision, lowering).items()
    engines = [_build(bundle, safest, precision)]
    if engines[0].not_run:
        return engines[0]
    for name, candidate in others:
        try:
            engines.append(_build(bundle, candidate, precision))
        except FbnError as error:
            log.warning("The %s engine is passed over, since it failed: %s", name, error)
    log.debug("Timed %s", engines)
    return min(engines, key=lambda engine: engine.seconds or 0)


def _build(bundle: Bundle, model: "ModelProto", precision: str) -> Engine:
    from fbn_runtime.graphs.bank import fourier_layers

    plan, plugin_layers = build_plan(model)
    engine = Engine(plan, precision, "plugin" if plugin_layers else "folded", plugin_layers, fourier_layers(model))
    try:
        open_gpu()
    except FbnError as error:
        return replace(engine, not_run=str(error))
    runner, difference = _checked(bundle, engine)
    seconds = _latency(_embed(bundle, runner), bundle)
    return replace(engine, error=difference, seconds=seconds, runtime_cache=runner.runtime_cache())


def _checked(bundle: Bundle, engine: Engine) -> tuple[Runner, float]:
    """The probes go through every execution context, since an engine can be wrong at one batch size alone."""
    runner = Runner(engine.plan, engine.runtime_cache)
    embed, probes, errors = _embed(bundle, runner), len(bundle.probe_pixels), []
    for batch in (1,) if bundle.region_graph else BATCHES:
        for rows in (np.arange(probes + -probes % batch) % probes).reshape(-1, batch):  # full, to check every row
            pixels, expected = bundle.probe_pixels[rows], bundle.probe_embeddings[rows]
            repeated = replace(bundle, probe_pixels=pixels, probe_embeddings=expected)
            errors.append(repeated.check(embed, engine.precision))
    return runner, max(errors)


def _embed(bundle: Bundle, runner: Runner) -> Embed:
    return partial(embed_main_objects, joined_look(runner)) if bundle.region_graph else runner.run


def _latency(embed: Embed, bundle: Bundle) -> float:
    """The median seconds for one image, once the clocks have had time to rise."""
    stamps = [time.perf_counter()]
    while len(stamps) < 20 or stamps[-1] - stamps[1] < 0.5:
        embed(bundle.probe_pixels[:1])
        stamps.append(time.perf_counter())
    return statistics.median(end - start for start, end in itertools.pairwise(stamps[len(stamps) // 2 :]))


def _stamp() -> str:
    """All that a plan is bound to, beside its model. Kernels are compiled at load, so they are no part of it."""
    try:
        gpu = open_gpu().name
    except FbnError:
        gpu = "no GPU"
    return f"{library.version()}, {gpu}, plugin {PLUGIN_VERSION}, batch {MAX_BATCH}, build {BUILD}"


def _store(path: Path, entry: CacheEntry) -> None:
    record = asdict(entry)
    try:
        with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
            for name in _BLOBS:
                archive.writestr(name, record["engine"].pop(name))
            archive.writestr("record.json", json.dumps(record, indent=2))
    except OSError as error:
        log.warning("The engine cannot be kept, so the next start builds it again: %s. Set FBN_CACHE.", error)


def _load(path: Path) -> CacheEntry | None:
    """The zip's checksums keep a damaged plan away from TensorRT, which may crash on one."""
    try:
        with zipfile.ZipFile(path) as archive:
            record = json.loads(archive.read("record.json"))
            blobs = {name: archive.read(name) for name in _BLOBS if name in archive.namelist()}
            return CacheEntry(Engine(**record.pop("engine") | blobs), **record)
    except Exception:  # missing, or damaged in any of the ways that zipfile and json have errors for
        return None
