"""From a detector's checkpoint to a bundle of two graphs."""

from pathlib import Path

import torch
from torch import Tensor, nn

from fbn_export.parity import Parity, largest_error
from fbn_export.tracing import trace_module
from fbn_runtime.backends.detector import DetectorBackend, open_detector
from fbn_runtime.bundle import TOLERANCE, Bundle
from fbn_training.checkpoint import Checkpoint
from fbn_training.models.detector import FEATURES, Detector


class SceneGraph(nn.Module):
    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        proposals, objectness, features = self.detector.propose(images)
        return proposals, objectness, *features


class RegionGraph(SceneGraph):
    def forward(self, boxes: Tensor, pyramid: Tensor, middle: Tensor, coarse: Tensor) -> Tensor:  # type: ignore[override]
        return self.detector.embed(self.detector.describe([pyramid, middle, coarse], boxes))


def bundle_detector(path: Path) -> tuple[Bundle, Parity]:
    """The main object's embedding rests on the proposals and on both graphs, so one check covers them all."""
    checkpoint = Checkpoint.load(path)
    detector, pixels = checkpoint.detector, checkpoint.sample
    images = torch.tensor(pixels[:1])
    with torch.no_grad():
        proposals, _, features = detector.propose(images)
    scenes = trace_module(SceneGraph(detector), {"images": images}, ["proposals", "objectness", *FEATURES])
    inputs = {"boxes": proposals} | dict(zip(FEATURES, features, strict=True))
    regions = trace_module(RegionGraph(detector), inputs, ["embeddings"], counted="boxes")
    graph, region_graph = scenes.SerializeToString(), regions.SerializeToString()

    expected = DetectorBackend("torch", detector.look).embed(pixels)
    error = largest_error(open_detector(graph, region_graph).embed, pixels, expected, "fp32")
    bundle = Bundle(graph, detector.preprocessing, "fp32", path.name, pixels, expected, checkpoint.base, region_graph)
    return bundle, Parity(error, TOLERANCE["fp32"], "torch", f"{len(pixels)} real images")
