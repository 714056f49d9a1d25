"""Fitting the head to a detector. Most regions are background, so that is what classes are measured against."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch

from fbn_runtime.console import Progress, quietly
from fbn_runtime.data.boxes import box_iou, nms
from fbn_runtime.data.scenes import Label, Scene
from fbn_runtime.head.base import BaseStatistics
from fbn_runtime.head.calibration import SHARES, Calibration
from fbn_runtime.head.classifier import Head
from fbn_runtime.head.fitting import noise_of, spread
from fbn_runtime.head.open_set import confidence, contenders
from fbn_runtime.head.prototypes import Prototype
from fbn_runtime.head.whitening import Whitening
from fbn_training.data.scenes import scenes_by_class
from fbn_training.models.detector import Detector

SCENES_A_CLASS, BOXES_A_CLASS = 30, 150
BACKGROUND, BACKGROUND_A_SCENE = 0.3, 24  # the IoU under which a region is no object, and how many of those are taken
CORRECTION = 0.2  # of the shot-count correction; more lets a class of few shots claim the background
LEAST_HELD_OUT = 8  # scenes; fewer are made up from those that were trained on
USUAL_EVEN, USUAL_TEMPERATURE = 0.45, 18


def fit_head(
    detector: Detector,
    names: Sequence[str],
    trained: Sequence[Scene],
    held_out: Sequence[Scene],
    progress: Progress = quietly,
) -> BaseStatistics:
    """Class means and whitening from a bounded sample of the `trained` scenes, and confidence from those `held_out`."""
    showing = (spread(group, SCENES_A_CLASS) for group in scenes_by_class(names, trained).values())
    scenes = list(dict.fromkeys(itertools.chain(*showing)))
    by_class: dict[str, list[np.ndarray]] = {name: [] for name in names}
    background = []
    for scene in progress(scenes, "Embedding the base classes", len(scenes)):
        truth = boxes_of(scene.labels)
        with torch.inference_mode():
            proposals, _, features = detector.propose(detector.read(scene.path))
            objects = np.vstack([truth, boxes_of(scene.crowds)])
            covered = box_iou(proposals.cpu().numpy(), objects).max(1)
            clear = np.flatnonzero(covered <= max(BACKGROUND, covered.min()))  # at least one
            boxes = torch.cat([detector.tensor(truth), proposals[spread(clear.tolist(), BACKGROUND_A_SCENE)]])
            vectors = detector.embed(detector.describe(features, boxes)).cpu().numpy()
        for label, vector in zip(scene.labels, vectors, strict=False):
            by_class[label.name].append(vector)
        background.append(vectors[len(truth) :])

    classes = [np.array(spread(vectors, BOXES_A_CLASS))[:, None] for vectors in by_class.values()]
    whitening = Whitening.fit(classes, classes[0].shape[-1], background=np.concatenate(background)[:, None])
    whitened = [whitening(vectors) for vectors in classes]
    means, boxes_behind = zip(*map(Prototype.of, whitened), strict=True)

    def statistics(even: float, temperature: float) -> BaseStatistics:
        levels = np.array([1]), np.full((1, len(SHARES)), even), np.array([temperature])
        calibration = Calibration(whitening, CORRECTION * noise_of(whitened), *levels)
        return BaseStatistics(tuple(names), np.stack(means), np.array(boxes_behind), calibration)

    queries = [*held_out, *spread(trained, max(LEAST_HELD_OUT - len(held_out), 0))]
    head = Head.from_base(statistics(USUAL_EVEN, USUAL_TEMPERATURE))
    trials = [_trial(detector, head, scene) for scene in progress(queries, "Fitting the confidence", len(queries))]
    return statistics(*_curve(*map(np.concatenate, zip(*trials, strict=True))))


def boxes_of(labels: Sequence[Label]) -> np.ndarray:
    return np.array([label.box for label in labels], np.float32).reshape(-1, 4)


def in_crowd(boxes: np.ndarray, crowds: np.ndarray) -> np.ndarray:
    """Which of `boxes` may well be objects that have no label of their own."""
    return box_iou(boxes, crowds, of_smaller=True).max(1, initial=0) > 0.5


def _trial(detector: Detector, head: Head, scene: Scene) -> tuple[np.ndarray, np.ndarray]:
    """The score of each box that could be reported, and whether it would be right."""
    regions = detector.look(detector.preprocessing.pixels(scene.path), None)
    indices, scores = head.rank(regions.vectors)
    score = contenders(scores, regions.objectness)[:, 0]
    rows = nms(regions.boxes, score, indices[:, 0], ~in_crowd(regions.boxes, boxes_of(scene.crowds)))
    same = indices[rows, :1] == np.array([head.names.index(label.name) for label in scene.labels], int)
    return score[rows], (same & (box_iou(regions.boxes[rows], boxes_of(scene.labels)) > 0.5)).any(1)


def _curve(score: np.ndarray, right: np.ndarray) -> tuple[float, float]:
    """The arguments of `confidence` with the least Brier score, under a weak prior."""

    def loss(even: float, temperature: float) -> float:
        prior = np.log(temperature / USUAL_TEMPERATURE) ** 2 + (even - USUAL_EVEN) ** 2
        return np.square(confidence(score[:, None], even, temperature) - right).sum() + prior

    grid = itertools.product(np.linspace(0, 1.5, 151).tolist(), np.geomspace(4, 64, 25).tolist())
    return min(grid, key=lambda pair: loss(*pair))
