"""New classes as tuned rows of the cosine classifier, which a checkpoint keeps among its base classes."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch.nn import functional

from fbn_runtime.head.base import BaseStatistics
from fbn_runtime.head.prototypes import Prototype
from fbn_training.compressing.session import STEPS
from fbn_training.detection.fitting import BOXES_A_CLASS
from fbn_training.detection.session import RegionSession

RATE = 0.001


@torch.no_grad()
def enrolled(session: RegionSession, base: BaseStatistics) -> dict[str, Prototype]:
    """The session's classes as a device would make them from its shots."""
    whitened, names = base.calibration.whitening(session.shots().cpu().numpy()), np.array(session.names)
    return {name: Prototype.of(whitened[names == name]) for name in dict.fromkeys(session.names)}


def with_rows(base: BaseStatistics, session: RegionSession, known: Mapping[str, Prototype]) -> BaseStatistics:
    """`base` with each of the session's classes that is not `known`. A mean knows nothing of what a class is not.

    So each row starts as the mean of its shots, and is tuned against the other regions of their photos.
    """
    shown = enrolled(session, base)
    starts = {name: start for name, start in shown.items() if name not in {*known, *base.names}}
    if not starts:
        return base
    task, tensor = session.task(base.calibration, known), session.detector.tensor
    classes = shown | dict(known)
    fixed = functional.normalize(tensor(np.stack([classes[name].mean for name in task.classes])), dim=1)
    places = tensor(np.array([task.classes.index(name) for name in starts]))
    queries, taught = task.whitened(tensor(session.probes())), fixed[places].requires_grad_()
    optimiser = torch.optim.Adam([taught], RATE)
    for step in range(STEPS):
        rows = session.rows(step)
        scores = queries[rows] @ fixed.index_copy(0, places, functional.normalize(taught, dim=1)).T
        task(scores, session.objectness[rows], session.shot_of[rows]).losses.mean().backward()
        optimiser.step()
        optimiser.zero_grad()

    # With a base class's weight, so that the same shots in a gallery hardly draw a row back to their mean.
    lengths = np.linalg.norm([start.mean for start in starts.values()], axis=1, keepdims=True)
    means = np.vstack([base.means, lengths * functional.normalize(taught.detach(), dim=1).cpu().numpy()])
    photos = np.append(base.photos, [BOXES_A_CLASS] * len(starts))
    return replace(base, names=(*base.names, *starts), means=means, photos=photos)
