"""From a checkpoint and the shots of new classes to a new checkpoint."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fbn_runtime.console import Progress, quietly
from fbn_runtime.data.folders import class_folders
from fbn_runtime.errors import FbnError
from fbn_training.checkpoint import Checkpoint
from fbn_training.classification.tail import Tail
from fbn_training.compressing.carrying import carry
from fbn_training.compressing.session import Compressor, Session, base_importance
from fbn_training.compressing.shots import read_shots
from fbn_training.data.photos import Photos
from fbn_training.distributed import ALONE
from fbn_training.recipe import DEFAULT_FUSION, FUSION_RATES, Recipe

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

    Its base classes stay the same. Their statistics are fitted again to the class folders `base_data`, which are
    never tuned on, or else carried over without any base photo.
    """
    check_tuning(source, shots, out, rate)
    old, rate = Checkpoint.load(source), rate or FUSION_RATES[fusion]
    recipe = replace(Recipe.from_mapping(old.run["recipe"]), seed=seed)
    embedder, base = old.embedder.to(ALONE.device), old.base
    pixels, names, known = read_shots(shots, base, embedder.preprocessing)
    base_photos = _read_base(base_data, old, progress) if base_data else None
    accuracy_before = _base_accuracy(old) if len(old.sample) else None

    tail = Tail(embedder)
    session, originals = Session(tail, pixels, names, recipe), [weight.detach().clone() for weight in tail.weights]
    compressor = Compressor(fusion, rate, _importance(old, tail, recipe, fusion))
    before = tail.embed(session.probes)
    compressor.learn(session, session.task(base.calibration.whitening, known))
    if base_photos:
        base = base_photos.fit_base(embedder.embed, embedder.preprocessing, recipe, progress)
    else:
        base = carry(base, before, tail.embed(session.probes))

    run = with_session(old.run, names, fusion, rate, seed)
    new = replace(old, base=base, run=run, importance=compressor.importance)
    new.save(out, recipe.compact)
    accuracies = None if accuracy_before is None else (accuracy_before, _base_accuracy(new))
    return Tuned(len(names), len(set(names)), drift(tail.weights, originals), accuracies)


def check_tuning(source: Path, shots: Path, out: Path, rate: float | None) -> None:
    if rate is not None and not 0 < rate <= 1:
        raise FbnError(f"The rate is {rate}; expected a share above 0, and up to 1.")
    for given in (source, shots):
        if out.exists() and given.exists() and out.samefile(given):
            raise FbnError(f"The new checkpoint would overwrite {given}. Give --out another name.")
    if not shots.exists():
        raise FbnError(f"There are no shots at {shots}; expected a folder of class folders, or a gallery.")


def with_session(run: dict[str, Any], names: Sequence[str], fusion: str, rate: float, seed: int) -> dict[str, Any]:
    """A checkpoint's record of its run, with one more session, whose shots are of the classes `names`."""
    record = {"classes": list(dict.fromkeys(names)), "shots": len(names), "fusion": fusion, "rate": rate, "seed": seed}
    return run | {"sessions": [*run.get("sessions", ()), record]}


def drift(weights: Sequence[Tensor], originals: Sequence[Tensor]) -> float:
    return max(((now - then).norm() / then.norm()).item() for now, then in zip(weights, originals, strict=True))


def _importance(checkpoint: Checkpoint, tail: Tail, recipe: Recipe, fusion: str) -> list[Tensor]:
    if checkpoint.importance:
        return list(checkpoint.importance)
    if len(checkpoint.sample):
        return base_importance(tail.embedder, checkpoint.base, checkpoint.sample, checkpoint.sample_labels, recipe)
    if fusion != "plain":
        log.warning("This checkpoint records no importance and holds no photo, so all weights count as important.")
    return [torch.ones_like(weight) for weight in tail.weights]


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
    return float(np.mean(checkpoint.first_choices(checkpoint.sample) == truth))
