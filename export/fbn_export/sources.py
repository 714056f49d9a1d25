"""The three things that can be exported, behind one record. Only a checkpoint or a timm name loads torch."""

import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fbn_export.samples import Sample
from fbn_runtime.backends.onnxruntime import OnnxRuntimeBackend
from fbn_runtime.bundle import Bundle
from fbn_runtime.data.views import Embed
from fbn_runtime.errors import FbnError
from fbn_runtime.head.base import BaseStatistics
from fbn_runtime.head.reference import READY
from fbn_runtime.preprocessing import Preprocessing
from fbn_training.recipe import TIMM, Recipe

if TYPE_CHECKING:
    from fbn_training.embedder import Embedder


@dataclass(frozen=True, eq=False)
class Source:
    """A network as an ONNX `graph`, with the `reference` that computes what the graph should.

    The reference is torch, or for a `bundle` its own graph. A checkpoint has the `recipe` that trained it.
    """

    name: str
    graph: bytes
    precision: str
    preprocessing: Preprocessing
    reference: Embed
    base: BaseStatistics | None = None
    sample: Sample | None = None
    recipe: Recipe | None = None
    bundle: Bundle | None = None


def resolve(source: str) -> str:
    """A ready model's timm name; any other source as it is. A file of that name comes first."""
    return source if Path(source).is_file() else READY.get(source, source)


def is_bundle(source: str) -> bool:
    return not source.startswith(TIMM) and (source.endswith(".fbn") or zipfile.is_zipfile(source))


def is_detector_checkpoint(source: str) -> bool:
    if source.startswith(TIMM) or is_bundle(source) or not Path(source).is_file():
        return False
    from fbn_training.checkpoint import Checkpoint

    return Checkpoint.load(source).is_detector


def open_source(source: "str | Embedder", size: int | None, refit: bool) -> Source:
    """Load a checkpoint, a bundle or `timm:NAME`. `refit` promises the base statistics that a new size needs."""
    if not isinstance(source, str):
        if size not in (None, source.preprocessing.size):
            raise FbnError(f"The embedder takes {source.preprocessing.size} px, not {size}. Leave out the size.")
        return _traced(type(source.backbone).__name__, source)
    if source.startswith(TIMM):
        from fbn_training.models.pretrained import load_pretrained

        return _traced(source, load_pretrained(source.removeprefix(TIMM), size))
    if is_bundle(source):
        return _open_bundle(Path(source), size)
    return _open_checkpoint(Path(source), size, refit)


def _open_bundle(path: Path, size: int | None) -> Source:
    bundle = Bundle.load(path)
    if size not in (None, bundle.preprocessing.size):
        raise FbnError(
            f"{path} takes {bundle.preprocessing.size} px, and a bundle's size is fixed. "
            f"Export {bundle.source} again with --size {size}."
        )

    def embed(pixels: np.ndarray) -> np.ndarray:
        backend = OnnxRuntimeBackend(bundle.graph)  # only now: a Jetson may have TensorRT alone
        bundle.check(backend.embed, bundle.precision)
        return backend.embed(pixels)

    return Source(
        bundle.source, bundle.graph, bundle.precision, bundle.preprocessing, embed, bundle.base, bundle=bundle
    )


def _open_checkpoint(path: Path, size: int | None, refit: bool) -> Source:
    if not path.is_file():
        raise FbnError(
            f"There is no checkpoint at {path}. For a ready model that needs no photos, run fbn-export fast, or "
            "fbn-export accurate. Or make a checkpoint with fbn-train, or name a bundle or timm:NAME."
        )
    from fbn_training.checkpoint import Checkpoint

    checkpoint = Checkpoint.load(path)
    embedder, recipe = checkpoint.embedder, Recipe.from_mapping(checkpoint.run["recipe"])
    if size is None or size == embedder.preprocessing.size:
        sample = Sample(checkpoint.sample, checkpoint.sample_labels).dealt() if len(checkpoint.sample) else None
        return replace(_traced(path.name, embedder), base=checkpoint.base, sample=sample, recipe=recipe)
    if not refit:
        raise FbnError(
            f"{path} was trained at {embedder.preprocessing.size} px, and its base classes would be wrong "
            f"at {size}. Add --base DIR to fit them again."
        )
    embedder.preprocessing = replace(embedder.preprocessing, size=size)
    try:
        embedder.embed(np.zeros((1, size, size, 3), np.uint8))
    except RuntimeError as error:
        raise FbnError(f"{path} cannot take {size} px ({error}). Leave out --size.") from error
    return replace(_traced(path.name, embedder), recipe=recipe)


def _traced(name: str, embedder: "Embedder") -> Source:
    from fbn_export.tracing import trace

    return Source(name, trace(embedder).SerializeToString(), "fp32", embedder.preprocessing, embedder.embed)
