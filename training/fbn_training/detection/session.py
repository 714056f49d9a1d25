"""A detector's tuning session: the two layers that embed a region, on the shots' boxes."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fbn_runtime.console import Progress, quietly
from fbn_runtime.data.boxes import WHOLE, box_iou
from fbn_runtime.data.crops import Boxed
from fbn_runtime.data.datasets import boxes_for, has_boxes, read_scenes
from fbn_runtime.data.images import read_image
from fbn_runtime.data.scenes import Label, Scene
from fbn_runtime.finders.detector import sheet
from fbn_runtime.gallery.photos import box_of, cut_out
from fbn_runtime.head.base import BaseStatistics
from fbn_runtime.head.fitting import spread
from fbn_runtime.head.open_set import OBJECTNESS_WEIGHT
from fbn_runtime.head.prototypes import Prototype
from fbn_training.checkpoint import Checkpoint
from fbn_training.compressing.session import STEPS, Outcome, Session, Task
from fbn_training.compressing.shots import Photo, balanced, read_shots
from fbn_training.data.scenes import LabelledScenes, scenes_by_class
from fbn_training.detection.fitting import BACKGROUND, boxes_of, in_crowd
from fbn_training.models.activations import Activations
from fbn_training.models.detector import Detector

MOST_SCENES = 100  # all their regions are held in memory
FOREGROUND = 0.5  # the IoU from which a region is its object
OTHERS_A_VIEW, A_STEP = 64, 384  # regions that are none of the session's objects
GIVEN_OBJECTNESS = 0.7  # of a labelled box: about that of a good proposal
BASE_SCENES = 8  # on which the base session's importance is found


class Shot(NamedTuple):
    """As a `Scene`, but of a photo that need not be a file."""

    path: Photo
    labels: tuple[Label, ...]
    crowds: tuple[Label, ...] = ()


class RegionTask(Task):
    """To tell the shots' objects from the known classes, and from all other regions."""

    shots_first = True

    def scores(self, embeddings: Tensor, shots: Tensor, shot_of: Tensor) -> Tensor:
        """(regions, classes). An object's own shot is left out of its class, or it would be its own best evidence."""
        queries, means = self.whitened(embeddings), self.whitened(shots).mean(1)
        sums = self._sums.index_add(0, self.labels, means)
        rest = functional.normalize(sums[self.labels] - means * self._has_others[:, None], dim=1)
        scores, own = queries @ functional.normalize(sums, dim=1).T, (queries * rest[shot_of]).sum(1, keepdim=True)
        return torch.where(shot_of[:, None] < 0, scores, scores.scatter(1, self.labels[shot_of, None], own))

    def __call__(self, scores: Tensor, objectness: Tensor, shot_of: Tensor) -> Outcome:
        """A last column stands for no object. The error is that of the foreground regions."""
        even, temperature = self.calibration.threshold(1, 0.5), self.calibration.temperature(1)
        nothing = even - OBJECTNESS_WEIGHT * objectness
        log_probs = (temperature * torch.column_stack([scores, nothing])).log_softmax(1)
        labels, is_object = self.labels[shot_of], shot_of >= 0
        others = log_probs[:, len(self.labels.unique()) :].logsumexp(1)  # all but the session's classes
        right = torch.where(is_object, log_probs.gather(1, labels[:, None])[:, 0], others)
        return Outcome(-right, (log_probs.argmax(1) != labels)[is_object].float().mean().item())


class RegionSession(Session[RegionTask]):
    """The regions of some `scenes` and of their mirror images, kept as the tuned layers read them.

    Scenes may hold objects that have no label, of base classes too. So a region that is none of the labelled
    objects is never taught to be background: only to be none of this session's classes.
    """

    task_type = RegionTask

    def __init__(
        self, detector: Detector, scenes: Sequence[Scene | Shot], seed: int = 0, progress: Progress = quietly
    ) -> None:
        self.detector, self.weights = detector, detector.tuned_weights
        self.names = [label.name for scene in scenes for label in scene.labels]
        self._seed, random = seed, np.random.default_rng(seed)
        regions, objectness, shot_of = [], [], []
        sheets: list[Activations] = []
        with torch.no_grad():
            for scene in progress(scenes, "Reading the shots", len(scenes)):
                image, truth = detector.read(scene.path), boxes_of((*scene.labels, *scene.crowds))
                mirrored = np.column_stack([1 - truth[:, 2], truth[:, 1], 1 - truth[:, 0], truth[:, 3]])
                for pixels, both in ((image, truth), (image.flip(2), mirrored)):
                    boxes, crowds = np.split(both, [len(scene.labels)])
                    proposals, likely, features = detector.propose(pixels)
                    proposals = torch.cat([proposals.new_tensor(boxes), proposals])
                    covered = box_iou(proposals.cpu().numpy(), boxes)
                    clear = (covered.max(1) < BACKGROUND) & ~in_crowd(proposals.cpu().numpy(), crowds)
                    others = random.permutation(np.flatnonzero(clear))[:OTHERS_A_VIEW]
                    objects = np.flatnonzero(covered.max(1) > FOREGROUND)
                    rows = np.concatenate([objects, others])
                    regions.append(detector.describe(features, proposals[rows]))
                    objectness.append(functional.pad(likely, (len(boxes), 0), value=GIVEN_OBJECTNESS)[rows])
                    shot_of += [*(len(sheets) + covered[objects].argmax(1)), *[-1] * len(others)]
                sheets += [self._enrolled(Boxed(scene.path, label.box, shares=True)) for label in scene.labels]
        self.regions, self._sheets = Activations.cat(regions), Activations.cat(sheets)
        self.objectness = torch.cat(objectness)
        self.shot_of = torch.tensor(shot_of, device=self.objectness.device)  # an index into `names`, or −1

    def shots(self) -> Tensor:
        """(shots, views, D): what the device would enrol, with the weights as they are now."""
        return self.detector.embed(self._sheets).unflatten(0, (len(self.names), -1))

    @torch.no_grad()
    def probes(self) -> np.ndarray:
        return self.detector.embed(self.regions).cpu().numpy()

    def rows(self, turn: int) -> Tensor:
        """The regions of one step: foreground ones, and as many others."""
        generator = torch.Generator().manual_seed(self._seed * STEPS + turn)
        groups = [each.nonzero()[:, 0] for each in (self.shot_of >= 0, self.shot_of < 0)]
        return torch.cat([rows[torch.randperm(len(rows), generator=generator)[:A_STEP]] for rows in groups])

    def outcome(self, task: RegionTask, turn: int) -> Outcome:
        rows = self.rows(turn)
        embeddings = self.detector.embed(self.regions.take(rows))
        return task(
            task.scores(embeddings, self.shots(), self.shot_of[rows]), self.objectness[rows], self.shot_of[rows]
        )

    def _enrolled(self, shot: Boxed) -> Activations:
        copy = cut_out(shot)
        pixels, boxes = sheet(copy, box_of(copy) or WHOLE, self.detector.architecture.size)
        _, _, features = self.detector.propose(self.detector.tensor(pixels)[None])
        return self.detector.describe(features, self.detector.tensor(boxes))


def open_session(
    checkpoint: Checkpoint, path: Path, seed: int, progress: Progress
) -> tuple[RegionSession, dict[str, Prototype]]:
    """On boxes, class folders or a gallery. With it come the base classes, as the device names them."""
    detector = checkpoint.detector
    if has_boxes(path):
        data = LabelledScenes.read(read_scenes(path))
        chosen = balanced(scenes_by_class(data.names, data.scenes), MOST_SCENES)
        scenes = list(dict.fromkeys(scene for group in chosen.values() for scene in group))
        return RegionSession(detector, scenes, seed, progress), checkpoint.base.prototypes()
    shots, known = read_shots(path, checkpoint.base, MOST_SCENES)
    return RegionSession(detector, [_boxed(*shot, detector) for shot in shots], seed, progress), known


def _boxed(name: str, photo: Photo, detector: Detector) -> Shot:
    """With the boxes that the shot was given, or else its main object's."""
    if not (boxes := boxes_for(photo) if isinstance(photo, Path) else []):
        copy = read_image(photo, detector.architecture.size)
        boxes = [box_of(copy) or detector.look(detector.preprocessing.pixels(copy), None).main_box()]
    return Shot(photo, tuple(Label(name, box) for box in boxes))


def base_importance(detector: Detector, base: BaseStatistics, scenes: Sequence[Scene]) -> list[Tensor]:
    """On a few scenes of each class, with one box each."""
    most = -(-BASE_SCENES // len(base.names))
    groups = scenes_by_class(base.names, scenes).items()
    few = [Scene(each.path, each.only([name]).labels[:1]) for name, group in groups for each in spread(group, most)]
    session = RegionSession(detector, few)
    return session.importance(session.task(base.calibration, base.prototypes()))
