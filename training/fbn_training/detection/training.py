"""A detector's part of a run: its scenes, its head and its AP50."""

from pathlib import Path
from statistics import fmean
from typing import Any

from fbn_runtime.data.datasets import held_out_split, read_scenes
from fbn_runtime.data.scenes import Scenes
from fbn_runtime.evaluation.average_precision import average_precision
from fbn_runtime.head.classifier import Head
from fbn_runtime.head.fitting import spread
from fbn_training.checkpoint import Checkpoint
from fbn_training.data.scenes import LabelledScenes
from fbn_training.detection.fitting import fit_head
from fbn_training.detection.session import base_importance
from fbn_training.detection.trainer import DetectorTrainer
from fbn_training.loop.run import Accuracy, Run
from fbn_training.recipe import DetectorRecipe

SAMPLE = 3


def train_detector(data: Path | Scenes, recipe: DetectorRecipe, run: Run) -> Accuracy | None:
    """On a data set of boxes, or on its training scenes alone, which leave nothing to score."""
    split, tests = None, []
    if isinstance(data, Path) and (split := held_out_split(data)):
        tests = read_scenes(data, split).scenes  # a malformed label is reported before the training
    photos = LabelledScenes.read(read_scenes(data) if isinstance(data, Path) else data, run.progress)
    trained, held_out = photos.split(recipe.hold_out)

    def finish(trainer: DetectorTrainer, record: dict[str, Any]) -> Checkpoint:
        detector = trainer.detector.eval()
        base = fit_head(detector, photos.names, trained, held_out, run.progress)
        sample, _ = detector.preprocessing.read_all(spread([scene.path for scene in trained if scene.labels], SAMPLE))
        importance = base_importance(detector, base, trained)
        return Checkpoint(detector.architecture, detector, base, record, importance, sample)

    summary = (
        f"a detector on {sum(len(scene.labels) for scene in trained)} boxes of {len(photos.names)} classes "
        f"in {len(trained)} photos ({len(held_out)} more held out)"
    )
    checkpoint = run.fit(photos, summary, lambda: DetectorTrainer(recipe, trained, photos.names, run.world), finish)
    if not checkpoint or not split:
        return None
    detector, head = checkpoint.detector.to(run.world.device), Head.from_base(checkpoint.base)
    by_path = {scene.path: scene.only(head.names) for scene in tests}
    found = {
        path: head.detect([detector.look(pixels, None)], keep=1)[0]
        for path, pixels in detector.preprocessing.read_each(list(by_path), run.progress)
    }
    if not (scores := average_precision([by_path[path] for path in found], found.values())):
        return None
    return Accuracy(fmean(each.ap50 for each in scores.values()), len(found), len(scores), split, "AP50")
