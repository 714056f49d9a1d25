"""From a source to a checked bundle, in memory."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fbn_export.parity import PARITY_IMAGES, Parity, largest_error
from fbn_export.samples import Sample, draw_sample, generated_images
from fbn_export.sources import TIMM, Source, is_detector_checkpoint, open_source, resolve
from fbn_export.strangers import fit_reference, list_strangers
from fbn_runtime.backends.onnxruntime import OnnxRuntimeBackend
from fbn_runtime.bundle import TOLERANCE, Bundle
from fbn_runtime.console import Progress, quietly
from fbn_runtime.data.datasets import has_boxes
from fbn_runtime.data.folders import class_folders
from fbn_runtime.data.views import Embed
from fbn_runtime.errors import FbnError
from fbn_runtime.head.base import BaseStatistics
from fbn_runtime.head.fitting import fit_base

if TYPE_CHECKING:
    from fbn_export.int8.search import Cost
    from fbn_training.embedder import Embedder

INT8_IMAGES = 500
PROBES = 3


@dataclass(frozen=True)
class Export:
    """There is no `parity` for a bundle that needed no change, and a `cost` only where INT8 was calibrated."""

    bundle: Bundle
    parity: Parity | None = None
    cost: "Cost | None" = None


def make_bundle(
    source: "str | Embedder",
    precision: str | None = None,
    base: Path | None = None,
    size: int | None = None,
    folded: bool = False,
    progress: Progress = quietly,
    strangers: Path | None = None,
) -> Export:
    """`source` is a ready model's name, a checkpoint, a bundle, `timm:NAME` or a network.

    It keeps its `precision` unless one is given. `base` holds class folders, and `strangers` photos of other things.
    `folded` turns filter banks into plain convolutions, as INT8 always does.
    """
    if isinstance(source, str):
        source = resolve(source)
    if isinstance(source, str) and is_detector_checkpoint(source):
        from fbn_export.detector import bundle_detector

        _check_for_detector(precision, base, size, strangers)
        return Export(*bundle_detector(Path(source)))
    if base and has_boxes(base):
        raise FbnError(f"{base} holds boxes; expected class folders. Leave out --base, or train a detector on it.")
    classes = class_folders(base) if base else {}
    others = list_strangers(strangers) if strangers else []
    if precision == "int8" and str(source).startswith(TIMM) and not classes:
        raise _needs_images()
    network = open_source(source, size, refit=bool(classes))
    if network.bundle and network.bundle.region_graph:
        _check_for_detector(precision, base, size, strangers)
        return Export(network.bundle)
    precision = precision or network.precision
    if network.bundle and precision == network.precision and not (classes or folded or others):
        return Export(network.bundle)

    sample = network.sample
    if classes:
        count = INT8_IMAGES if precision == "int8" else PARITY_IMAGES
        sample = draw_sample(classes, network.preprocessing, count)
    graph, cost = _convert(network, precision, folded, sample, progress)
    embed = OnnxRuntimeBackend(graph).embed
    pixels, expected, images = _expectation(network, sample)
    error = largest_error(embed, pixels, expected, precision)
    reference = "the source bundle" if network.bundle else "torch"
    statistics = _fit(network, embed, classes, progress) if classes else network.base
    # The probes hold the source's own answers, so that errors cannot add up from step to step.
    probes = pixels[:PROBES], expected[:PROBES]
    kept = network.bundle.strangers if network.bundle else None
    fitted = fit_reference(embed, network.preprocessing, others, progress) if others else kept
    return Export(
        Bundle(graph, network.preprocessing, precision, network.name, *probes, statistics, strangers=fitted),
        Parity(error, TOLERANCE[precision], reference, f"{len(pixels)} {images}"),
        cost,
    )


def _check_for_detector(precision: str | None, base: Path | None, size: int | None, strangers: Path | None) -> None:
    if strangers:
        raise FbnError("A detector learnt what is no object from the background of its photos. Leave out --strangers.")
    if precision not in (None, "fp32"):
        raise FbnError("A detector's bundle is FP32, and only its TensorRT engine may be FP16. Leave out --precision.")
    if base or size:
        option = "--base" if base else "--size"
        raise FbnError(f"A detector keeps the size and the base classes of its training. Leave out {option}.")


def _needs_images() -> FbnError:
    return FbnError("INT8 is calibrated and measured on real images, and there are none. Add --base DIR.")


def _convert(
    network: Source, precision: str, folded: bool, sample: Sample | None, progress: Progress
) -> tuple[bytes, "Cost | None"]:
    if precision == network.precision and not folded:
        return network.graph, None
    if network.precision not in ("fp32", precision):
        raise FbnError(
            f"The bundle is {network.precision.upper()}, and only FP32 converts to another precision. "
            f"Export {network.name} again."
        )
    import onnx

    from fbn_runtime.graphs.bank import fold
    from fbn_runtime.graphs.half import to_half

    model = onnx.load_from_string(network.graph)
    if folded or precision == "int8":
        model = fold(model)
    if precision == network.precision:
        return model.SerializeToString(), None
    if precision == "fp16":
        return to_half(model).SerializeToString(), None
    if sample is None:
        raise _needs_images()
    from fbn_export.int8.search import quantise

    return quantise(model, sample, progress)


def _expectation(network: Source, sample: Sample | None) -> tuple[np.ndarray, np.ndarray, str]:
    """Images, the embeddings that they should get, and what kind of images they are."""
    if sample and network.precision == "fp32":
        pixels, kind = sample.pixels[:PARITY_IMAGES], "real images"
    elif network.bundle:
        return network.bundle.probe_pixels, network.bundle.probe_embeddings, "probes"
    else:
        pixels = generated_images(network.preprocessing.size, PARITY_IMAGES // 2)
        kind = "generated images, as there is no --base"
    return pixels, network.reference(pixels), kind


def _fit(network: Source, embed: Embed, classes: Mapping[str, Sequence[Path]], progress: Progress) -> BaseStatistics:
    """Base statistics through the graph that will be deployed. Trained-on images must not set thresholds."""
    if network.recipe:
        from fbn_training.data.photos import Photos

        photos = Photos.read(classes, network.preprocessing, progress)
        return photos.fit_base(embed, network.preprocessing, network.recipe, progress)
    if network.base and network.base.names == tuple(classes) and not network.name.startswith(TIMM):
        logging.getLogger("fbn").info(
            "Kept the base statistics from training: a bundle does not say which photos it was trained on."
        )
        return network.base
    return fit_base(embed, network.preprocessing, classes, progress=progress)
