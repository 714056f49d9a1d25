"""A trained network, with all that export needs beside it, in one safetensors file."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fbn_runtime.errors import FbnError
from fbn_runtime.head.base import BaseStatistics
from fbn_runtime.outputs import CHECKPOINT, check_output
from fbn_training.embedder import Embedder
from fbn_training.models.resnet import Architecture
from fbn_training.tensor_file import prefixed, read_tensors, section, write_tensors

if TYPE_CHECKING:
    from fbn_training.models.detector import Detector, DetectorArchitecture

KIND = "checkpoint"


@dataclass(frozen=True)
class Checkpoint:
    """A classifier or a detector. `run` records the recipe and the data that gave it.

    `importance` says how much all sessions so far rest on each weight that tuning changes.
    `sample` is uint8 (N, size, size, 3): real base photos, on which export checks and calibrates. A compact
    checkpoint has none. A classifier's have `sample_labels` (N,), which index `base.names`.
    """

    architecture: "Architecture | DetectorArchitecture"
    network: "Embedder | Detector"
    base: BaseStatistics
    run: dict[str, Any]
    importance: Sequence[Tensor]
    sample: np.ndarray
    sample_labels: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))

    @property
    def is_detector(self) -> bool:
        return not isinstance(self.network, Embedder)

    @property
    def embedder(self) -> Embedder:
        if not isinstance(self.network, Embedder):
            raise FbnError("The checkpoint holds a detector, and this needs a network that names whole photos.")
        return self.network

    @property
    def detector(self) -> "Detector":
        if isinstance(self.network, Embedder):
            raise FbnError("The checkpoint holds a network that names whole photos, and this needs a detector.")
        return self.network

    def save(self, path: Path, compact: bool | None = None) -> None:
        """`compact` leaves the photos out, rounds filters and whitening to FP16, and averages importance over taps.

        By default the recipe decides.
        """
        compact = self.run["recipe"].get("compact") if compact is None else compact
        tensors = prefixed("network", self.network.state_dict())
        tensors |= prefixed("base", {name: torch.tensor(array) for name, array in self.base.arrays().items()})
        for layer, shares in enumerate(self.importance):
            tensors[f"importance.{layer}"] = (shares.mean((2, 3), keepdim=True) if compact else shares).half()
        if compact:
            tensors |= {name: each.half() for name, each in tensors.items() if each.ndim == 4 or name == "base.matrix"}
        photos = slice(0 if compact else None)
        tensors["sample"] = torch.tensor(self.sample[photos])
        if not self.is_detector:
            tensors["sample_labels"] = torch.tensor(self.sample_labels[photos])
        record = {"detector" if self.is_detector else "architecture": asdict(self.architecture)}
        check_output(Path(path), CHECKPOINT)
        write_tensors(path, KIND, record | {"classes": self.base.names, "run": self.run}, tensors)

    @classmethod
    def load(cls, path: Path | str) -> "Checkpoint":
        """The network comes on the CPU, in eval mode."""
        record, stored = read_tensors(Path(path), KIND)
        tensors = {name: each.float() if each.dtype == torch.half else each for name, each in stored.items()}
        try:
            architecture = _architecture(record)
            network = architecture.build().eval()
            network.load_state_dict(section("network", tensors))
            arrays = {name: tensor.numpy() for name, tensor in section("base", tensors).items()}
            base = BaseStatistics.from_arrays(record["classes"], arrays)
            importance = [shares for _, shares in sorted(section("importance", tensors).items())]
            sample = {name: tensors[name].numpy() for name in ("sample", "sample_labels") if name in tensors}
            return cls(architecture, network, base, record["run"], importance, **sample)
        except (KeyError, RuntimeError, TypeError) as error:
            raise FbnError(f"{path} holds a network that this fbn cannot build. Upgrade fbn.") from error


def _architecture(record: dict[str, Any]) -> "Architecture | DetectorArchitecture":
    if "detector" not in record:
        return Architecture(**record["architecture"])
    from fbn_training.models.detector import DetectorArchitecture  # timm and torchvision take seconds to import

    return DetectorArchitecture(**record["detector"])
