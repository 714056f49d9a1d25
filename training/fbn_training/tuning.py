"""A tuning run: from a checkpoint and the shots of new classes to a new checkpoint."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fbn_runtime.console import Progress, quietly
from fbn_runtime.data.folders import class_folders
from fbn_runtime.errors import FbnError
from fbn_runtime.outputs import CHECKPOINT, check_output
from fbn_training.checkpoint import Checkpoint
from fbn_training.classification.session import base_importance, open_session
from fbn_training.classification.training import top1
from fbn_training.compressing.carrying import carry
from fbn_training.compressing.session import Compressor, Session
from fbn_training.data.photos import Photos
from fbn_training.distributed import ONE_PROCESS
from fbn_training.recipe import DEFAULT_FUSION, DETECTOR_RATE, FUSION_RATES, Recipe

log = logging.getLogger("fbn")


@dataclass(frozen=True)
class Tuned:
    """`drift` is the larger change of the two layers, as a share of its norm.

    `base_accuracy` is before and after, from 0 to 1, on the base photos that the checkpoint holds, if it does.
    """

    shots: int
    classes: int
    drift: float
    base_accuracy: tuple[float, float] | None


def tune(
    source: Path,
    shots: Path,
    out: Path,
    fusion: str = DEFAULT_FUSION,
    rate: float | None = None,
    seed: int = 0,
    base_data: Path | None = None,
    progress: Progress = quietly,
) -> Tuned:
    """Tune the checkpoint `source` on `shots`, class folders or a gallery, and write the checkpoint `out`.

    The base classes' statistics are carried over without any base photo. A classifier's may be fitted again instead,
    to the class folders `base_data`, which are never tuned on. A detector's `shots` may also be COCO or YOLO boxes,
    and its new classes join its base classes.
    """
    _check(source, shots, out, rate)
    old = Checkpoint.load(source)
    old.network.to(ONE_PROCESS.device)
    session: Session
    if old.is_detector:
        from fbn_training.detection.rows import with_rows  # timm and torchvision take seconds to import
        from fbn_training.detection.session import open_session as open_region_session

        if base_data:
            raise FbnError("A detector's base classes are carried through its shots, not refitted. Leave out --data.")
        session, known = open_region_session(old, shots, seed, progress)
        base, rate, importance = with_rows(old.base, session, known), rate or DETECTOR_RATE, old.importance
        known |= {name: row for name, row in base.prototypes().items() if name not in old.base.names}
    else:
        recipe = replace(Recipe.from_mapping(old.run["recipe"]), seed=seed)
        session, known = open_session(old, shots, recipe)
        base, rate, importance = old.base, rate or FUSION_RATES[fusion], _importance(old, session, recipe, fusion)
    base_photos = _read_base(base_data, old, progress) if base_data else None
    accuracy_before = _base_accuracy(old) if len(old.sample_labels) else None

    originals, before = [weight.detach().clone() for weight in session.weights], session.probes()
    compressor = Compressor(fusion, rate, importance)
    compressor.learn(session, session.task(base.calibration, known))
    if base_photos:
        base = base_photos.fit_base(old.embedder.embed, old.embedder.preprocessing, recipe, progress)
    else:
        base = carry(base, before, session.probes())

    classes, count = list(dict.fromkeys(session.names)), len(session.names)
    record = {"classes": classes, "shots": count, "fusion": fusion, "rate": rate, "seed": seed}
    run = old.run | {"sessions": [*old.run.get("sessions", ()), record]}
    new = replace(old, base=base, run=run, importance=compressor.importance)
    new.save(out)
    changes = [(now - then).norm() / then.norm() for now, then in zip(session.weights, originals, strict=True)]
    accuracies = None if accuracy_before is None else (accuracy_before, _base_accuracy(new))
    return Tuned(count, len(classes), max(change.item() for change in changes), accuracies)


def _check(source: Path, shots: Path, out: Path, rate: float | None) -> None:
    if rate is not None and not 0 < rate <= 1:
        raise FbnError(f"The rate is {rate}; expected a share above 0, and up to 1.")
    for given in (source, shots):
        if out.exists() and given.exists() and out.samefile(given):
            raise FbnError(f"The new checkpoint would overwrite {given}. Give --out another name.")
    check_output(out, CHECKPOINT)
    if not shots.exists():
        raise FbnError(f"There are no shots at {shots}; expected a folder of class folders, or a gallery.")


def _importance(checkpoint: Checkpoint, session: Session, recipe: Recipe, fusion: str) -> Sequence[Tensor]:
    if checkpoint.importance:
        return checkpoint.importance
    if len(checkpoint.sample):
        return base_importance(checkpoint, recipe)
    if fusion != "plain":
        log.warning("This checkpoint records no importance and holds no photo, so all weights count as important.")
    return [torch.ones_like(weight) for weight in session.weights]


def _read_base(data: Path, checkpoint: Checkpoint, progress: Progress) -> Photos:
    found = class_folders(data)
    in_order = {name: found[name] for name in checkpoint.base.names if name in found} | found
    photos = Photos.read(in_order, checkpoint.embedder.preprocessing, progress)
    if odd := sorted(set(photos.names) ^ set(checkpoint.base.names)):
        raise FbnError(
            f"The classes of {data} are not the checkpoint's base classes: only one of them has {odd[0]!r}. "
            "Name the folder that it was trained on, or leave out --data."
        )
    return photos


def _base_accuracy(checkpoint: Checkpoint) -> float:
    truth = np.array(checkpoint.base.names)[checkpoint.sample_labels]
    return float(np.mean(top1(checkpoint, checkpoint.sample) == truth))
