"""From photos with boxes to a detector's checkpoint."""

import logging
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from fbn_runtime.console import Progress, quietly
from fbn_runtime.data.datasets import held_out_split, read_scenes
from fbn_runtime.data.scenes import Scene, Scenes, labelled
from fbn_runtime.errors import FbnError
from fbn_runtime.evaluation.average_precision import average_precision
from fbn_runtime.head.classifier import Head
from fbn_runtime.head.fitting import spread
from fbn_runtime.preprocessing import Preprocessing
from fbn_training.detection.checkpoint import DetectorCheckpoint
from fbn_training.detection.compressing import base_importance
from fbn_training.detection.fitting import fit_head
from fbn_training.detection.trainer import DetectorTrainer
from fbn_training.distributed import ALONE, Team
from fbn_training.loop import resume
from fbn_training.recipe import DetectorRecipe
from fbn_training.tensor_file import digest
from fbn_training.training import Accuracy

SAMPLE = 3
MOST_HELD_OUT = 200

log = logging.getLogger("fbn")


@dataclass(frozen=True)
class Labelled:
    """The scenes that can be read, and the classes that have a box in them."""

    names: list[str]
    scenes: list[Scene]

    @classmethod
    def read(cls, data: Scenes, progress: Progress = quietly) -> "Labelled":
        readable = {path for path, _ in Preprocessing(8).read_each([scene.path for scene in data.scenes], progress)}
        scenes = [scene for scene in data.scenes if scene.path in readable]
        if not (names := labelled(data.names, scenes)):
            raise FbnError(f"None of the {len(scenes)} readable images has a box, so there is nothing to learn.")
        return cls(names, scenes)

    def __len__(self) -> int:
        return len(self.scenes)

    def fingerprint(self) -> str:
        return digest([self.names, [(scene.path.stat().st_size, scene.labels) for scene in self.scenes]], {})

    def split(self, share: float) -> tuple[list[Scene], list[Scene]]:
        """The scenes to train on, and evenly spaced ones to hold out. No class is held out altogether."""
        count = min(int(share * len(self)), MOST_HELD_OUT)
        held = set(self.scenes[len(self) // count - 1 :: len(self) // count]) if count else set()
        trained = set(labelled(self.names, (scene for scene in self.scenes if scene not in held)))
        held = {scene for scene in held if trained.issuperset(label.name for label in scene.labels)}
        return [scene for scene in self.scenes if scene not in held], [scene for scene in self.scenes if scene in held]


def train_and_score(
    data: Path, recipe: DetectorRecipe, out: Path, earlier: resume.EarlierRun | None, progress: Progress, team: Team
) -> Accuracy | None:
    """`train_detector` on the training split, and the AP50 on the test or validation split, if there is one."""
    split = held_out_split(data)
    tests = read_scenes(data, split).scenes if split else []  # a malformed label is reported before the training
    if not (checkpoint := train_detector(read_scenes(data), recipe, out, earlier, progress, team)) or not split:
        return None
    detector, head = checkpoint.detector.to(team.device), Head.from_base(checkpoint.base)
    by_path = {scene.path: scene.only(head.names) for scene in tests}
    found = {
        path: head.detect([detector.look(pixels, None)], keep=1)[0]
        for path, pixels in detector.preprocessing.read_each(list(by_path), progress)
    }
    if not (scores := average_precision([by_path[path] for path in found], found.values())):
        return None
    return Accuracy(fmean(each.ap50 for each in scores.values()), len(found), len(scores), split, "AP50")


def train_detector(
    data: Scenes,
    recipe: DetectorRecipe,
    out: Path,
    earlier: resume.EarlierRun | None = None,
    progress: Progress = quietly,
    team: Team = ALONE,
) -> DetectorCheckpoint | None:
    """As `train`. The leader of the `team` writes the checkpoint `out`, and returns it."""
    if earlier:
        earlier.check_recipe(recipe)
    photos = Labelled.read(data, progress)
    if earlier:
        earlier.check_photos(photos, ())
        if earlier.state is None:
            log.info("This run had already finished.")
            return DetectorCheckpoint.load(out) if team.leads else None
    trained, held_out = photos.split(recipe.hold_out)
    trainer, run = DetectorTrainer(recipe, trained, photos.names, team), resume.describe(recipe, photos, ())
    log.info(
        "Training a detector on %d boxes of %d classes in %d photos (%d more held out) for %d epochs, on the %s.",
        *(sum(len(scene.labels) for scene in trained), len(photos.names), len(trained), len(held_out)),
        *(trainer.epochs, team.describe()),
    )
    resume.run_epochs(trainer, out, run, earlier, progress)
    if not team.leads:
        return None

    detector = trainer.detector.eval()
    base = fit_head(detector, photos.names, trained, held_out, progress)
    sample, _ = detector.preprocessing.read_all(
        [scene.path for scene in spread([each for each in trained if each.labels], SAMPLE)]
    )
    checkpoint = DetectorCheckpoint(detector, base, sample, run, base_importance(detector, base, trained))
    checkpoint.save(out)
    resume.snapshot_path(out).unlink(missing_ok=True)
    return checkpoint
