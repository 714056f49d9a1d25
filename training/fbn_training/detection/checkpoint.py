"""A trained detector, with all that export needs beside it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fbn_runtime.head.base import BaseStatistics
from fbn_training.checkpoint import KIND, building, head_tensors, read_head
from fbn_training.detection.network import Design, Detector
from fbn_training.tensor_file import prefixed, read_tensors, section, write_tensors


@dataclass(frozen=True)
class DetectorCheckpoint:
    """As `Checkpoint`. `sample` is uint8 (N, size, size, 3): a few base photos, on which export checks its graphs."""

    detector: Detector
    base: BaseStatistics
    sample: np.ndarray
    run: dict[str, Any]
    importance: Sequence[Tensor]

    def save(self, path: Path) -> None:
        tensors = prefixed("network", self.detector.state_dict()) | head_tensors(self.base, self.importance)
        record = {"detector": asdict(self.detector.design), "classes": self.base.names, "run": self.run}
        write_tensors(path, KIND, record, tensors | {"sample": torch.tensor(self.sample)})

    @classmethod
    def load(cls, path: Path) -> "DetectorCheckpoint":
        """The detector comes on the CPU, in eval mode."""
        record, tensors = read_tensors(path, KIND)
        with building(path):
            detector = Detector(Design(**record["detector"])).eval()
            detector.load_state_dict(section("network", tensors))
            base, importance = read_head(record, tensors)
            return cls(detector, base, tensors["sample"].numpy(), record["run"], importance)
