"""The network that a protocol is run on: a finished one, or one that is first trained on the base session."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fbn_benchmarks.fscil.protocol import Protocol
from fbn_export.bundling import make_bundle
from fbn_runtime.backends import open_backend
from fbn_runtime.bundle import Bundle
from fbn_runtime.console import Progress
from fbn_runtime.head.fitting import fit_base
from fbn_training.recipe import Recipe


def open_model(source: str | Path) -> Bundle:
    """A bundle as it is. A checkpoint or `timm:NAME` is exported in memory, so it too runs as it would be deployed."""
    return make_bundle(str(source)).bundle


def with_base(bundle: Bundle, protocol: Protocol, backend: str, progress: Progress) -> Bundle:
    """A pretrained network with the head that `fbn-export --base` would fit to the base session."""
    embed = open_backend(backend, bundle).embed
    return replace(bundle, base=fit_base(embed, bundle.preprocessing, protocol.base, progress=progress))


def train_base(protocol: Protocol, recipe: Recipe, checkpoint: Path, progress: Progress) -> dict[str, Any]:
    from fbn_benchmarks.timed_training import timed_training
    from fbn_training.training import train

    return timed_training(partial(train, protocol.base, recipe, checkpoint), recipe, checkpoint, progress)
