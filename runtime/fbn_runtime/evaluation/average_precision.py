"""Average precision, by COCO's rules."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from fbn_runtime.data.boxes import Box
from fbn_runtime.data.scenes import Scene
from fbn_runtime.head.detections import Detection


class Precision(NamedTuple):
    """From 0 to 1: at an IoU of 0.5, and as a mean over 0.5 to 0.95."""

    ap50: float
    ap: float
    boxes: int


def average_precision(scenes: Sequence[Scene], guesses: Iterable[Iterable[Detection]]) -> dict[str, Precision]:
    """For each class that has a box in `scenes`. Each scene has its `guesses`, with boxes as shares like its own."""
    names = [label.name for scene in scenes for label in scene.labels]
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names), 1)}
    truth = [
        (image, label.name, label.box, {"iscrowd": crowd})
        for image, scene in enumerate(scenes, 1)
        for crowd, labels in enumerate((scene.labels, scene.crowds))
        for label in labels
    ]
    found = [
        (image, each.label, each.box, {"iscrowd": 0, "score": each.confidence})
        for image, guessed in enumerate(guesses, 1)
        for each in guessed
        if each.label and each.box
    ]
    if not numbers:
        return {}
    evaluation = COCOeval_faster(*(_coco(rows, len(scenes), numbers) for rows in (truth, found)), "bbox")
    evaluation.params.areaRng, evaluation.params.areaRngLbl, evaluation.params.maxDets = [[0, 1]], ["all"], [100]
    evaluation.evaluate()
    evaluation.accumulate()
    by_overlap = np.asarray(evaluation.eval["precision"])[..., 0, 0].mean(1)
    return {
        name: Precision(float(each[0]), float(each.mean()), names.count(name))
        for name, each in zip(numbers, by_overlap.T, strict=True)
    }


def _coco(rows: list[tuple[int, str, Box, dict[str, Any]]], images: int, numbers: dict[str, int]) -> COCO:
    """Stretching an image changes no IoU, so all are taken as one unit square."""
    annotations = [
        {"id": number, "image_id": image, "category_id": numbers[name], **more}
        | {"bbox": [left, top, right - left, bottom - top], "area": (right - left) * (bottom - top)}
        for number, (image, name, (left, top, right, bottom), more) in enumerate(rows, 1)
        if name in numbers
    ]
    return COCO(
        {
            "images": [{"id": image} for image in range(1, images + 1)],
            "categories": [{"id": number, "name": name} for name, number in numbers.items()],
            "annotations": annotations,
        }
    )
