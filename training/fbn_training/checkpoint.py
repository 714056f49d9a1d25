"""A trained network, with all that export needs beside it, in one safetensors file."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fbn_runtime.errors import FbnError
from fbn_runtime.head.base import BaseStatistics
from fbn_runtime.head.classifier import Head
from fbn_training.data.pixels import Pixels
from fbn_training.embedder import Embedder
from fbn_training.models.resnet import Architecture
from fbn_training.tensor_file import prefixed, read_record, read_tensors, section, write_tensors

KIND = "checkpoint"
EMBED_BATCH = 64


@dataclass(frozen=True)
class Checkpoint:
    """`sample` is uint8 (N, size, size, 3): real base photos, on which export checks and calibrates.

    A compact checkpoint has none. `sample_labels` (N,) indexes `base.names`, and `run` records the recipe and the
    data that gave all this. `importance` says how much all sessions so far rest on each weight that tuning changes.
    """

    architecture: Architecture
    embedder: Embedder
    base: BaseStatistics
    sample: np.ndarray
    sample_labels: np.ndarray
    run: dict[str, Any]
    importance: Sequence[Tensor] = ()

    def save(self, path: Path, compact: bool = False) -> None:
        """`compact` leaves the photos out, rounds filters and whitening to FP16, and averages importance over taps."""
        importance = [shares.mean((2, 3), keepdim=True) for shares in self.importance] if compact else self.importance
        tensors = prefixed("network", self.embedder.state_dict()) | head_tensors(self.base, importance)
        photos = slice(0 if compact else None)
        if compact:
            tensors |= {name: each.half() for name, each in tensors.items() if each.ndim == 4 or name == "base.matrix"}
        tensors |= {
            "sample": torch.tensor(self.sample[photos]),
            "sample_labels": torch.tensor(self.sample_labels[photos]),
        }
        record = {"architecture": asdict(self.architecture), "classes": self.base.names, "run": self.run}
        write_tensors(path, KIND, record, tensors)

    def first_choices(self, pixels: Pixels | np.ndarray) -> np.ndarray:
        """The name of the base class that each image is most like."""
        head, starts = Head.from_base(self.base), range(0, len(pixels), EMBED_BATCH)
        batches = (self.embedder.embed(pixels[start : start + EMBED_BATCH]) for start in starts)
        return np.array([decision.top[0].label for batch in batches for decision in head.decide(batch)])

    @classmethod
    def load(cls, path: Path | str) -> "Checkpoint":
        """The embedder comes on the CPU, in eval mode."""
        record, tensors = read_tensors(Path(path), KIND)
        if "detector" in record:
            raise FbnError(f"{path} holds a detector, and this needs a network that names whole photos.")
        with building(path):
            architecture = Architecture(**record["architecture"])
            embedder = architecture.build().eval()
            embedder.load_state_dict(section("network", tensors))
            base, importance = read_head(record, tensors)
            sample, labels = tensors["sample"].numpy(), tensors["sample_labels"].numpy()
            return cls(architecture, embedder, base, sample, labels, record["run"], importance)


def holds_detector(path: Path) -> bool:
    return "detector" in read_record(path, KIND)


def head_tensors(base: BaseStatistics, importance: Sequence[Tensor]) -> dict[str, Tensor]:
    """What every kind of checkpoint holds beside its network."""
    tensors = prefixed("base", {name: torch.tensor(array) for name, array in base.arrays().items()})
    return tensors | {f"importance.{layer}": shares.half() for layer, shares in enumerate(importance)}


def read_head(record: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> tuple[BaseStatistics, list[Tensor]]:
    """The inverse of `head_tensors`."""
    whole = {name: tensor.float() if tensor.dtype == torch.half else tensor for name, tensor in tensors.items()}
    arrays = {name: tensor.numpy() for name, tensor in section("base", whole).items()}
    importance = [shares for _, shares in sorted(section("importance", whole).items())]
    return BaseStatistics.from_arrays(record["classes"], arrays), importance


@contextmanager
def building(path: Path | str) -> Iterator[None]:
    try:
        yield
    except (KeyError, RuntimeError, TypeError) as error:
        raise FbnError(f"{path} holds a network that this fbn cannot build. Upgrade fbn.") from error
