"""Runs the protocol by each method, and scores all that they learnt in one pass over the test photos."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from statistics import fmean, pstdev
from typing import Any, TypeVar

import torch

from fbn_benchmarks.detection.methods import METHODS, Model, learn
from fbn_benchmarks.detection.protocol import Protocol
from fbn_runtime.console import Progress
from fbn_runtime.data.scenes import Scene
from fbn_runtime.evaluation.average_precision import Precision, average_precision
from fbn_runtime.head.classifier import Head
from fbn_runtime.head.detections import Detection
from fbn_runtime.head.regions import Regions
from fbn_training.checkpoint import Checkpoint
from fbn_training.detection.session import RegionSession
from fbn_training.models.detector import Detector

K = TypeVar("K", bound=Hashable)


def measure(
    protocol: Protocol,
    checkpoint: Checkpoint,
    shots: Sequence[int],
    draws: int,
    rate: float,
    progress: Progress,
) -> list[dict[str, Any]]:
    """A row for each method and number of shots, in per cent, as a mean over classes and draws."""
    detector, start = checkpoint.detector, ("", 0, 0)
    models = {start: Model(detector.embedder, Head.from_base(checkpoint.base))}
    for count, draw in progress([(count, draw) for count in shots for draw in range(draws)], "Learning"):
        sessions = [RegionSession(detector, scenes, draw) for scenes in protocol.draw(count, draw)]
        models |= {(method, count, draw): learn(method, checkpoint, sessions, rate) for method in METHODS}
    scores = score(detector, models, protocol.test, progress)

    def mean(key: tuple[str, int, int], names: Sequence[str], field: str = "ap50") -> float:
        return 100 * fmean([getattr(each, field) for name, each in scores[key].items() if name in names] or [0])

    rows = []
    for count, method in ((count, method) for count in shots for method in METHODS):
        keys, row = [(method, count, draw) for draw in range(draws)], dict[str, Any](method=method, shots=count)
        for kind, names in (("base", protocol.base.names), ("new", protocol.new)):
            by_draw = [mean(key, names) for key in keys]
            row |= {f"{kind}_ap50": fmean(by_draw), f"{kind}_ap50_deviation": pstdev(by_draw)}
            row[f"{kind}_ap"] = fmean(mean(key, names, "ap") for key in keys)
        row["base_ap50_at_first"] = mean(start, protocol.base.names)
        row = {key: round(value, 2) if isinstance(value, float) else value for key, value in row.items()}
        classes = {name: round(fmean(mean(key, [name]) for key in keys), 2) for name in sorted(scores[start])}
        rows.append(row | {"ap50_by_class": classes})
    return rows


@torch.inference_mode()
def score(
    detector: Detector, models: Mapping[K, Model], scenes: Sequence[Scene], progress: Progress
) -> dict[K, dict[str, Precision]]:
    """No method moves a box, so the first graph runs once a photo."""
    by_path, read, own = {scene.path: scene for scene in scenes}, [], detector.embedder
    found: defaultdict[K, list[list[Detection]]] = defaultdict(list)
    for path, pixels in detector.preprocessing.read_each(list(by_path), progress):
        read.append(by_path[path])
        proposals, objectness, features = detector.propose(detector.tensor(pixels)[None])
        described = detector.describe(features, proposals)
        for key, (detector.embedder, head) in models.items():
            regions = Regions(
                proposals.cpu().numpy(), objectness.cpu().numpy(), detector.embed(described).cpu().numpy()
            )
            found[key].append([each._replace(top=()) for each in head.detect([regions], keep=1)[0]])
    detector.embedder = own
    return {key: average_precision(read, guesses) for key, guesses in found.items()}
