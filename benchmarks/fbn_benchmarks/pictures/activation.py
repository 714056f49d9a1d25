"""Class activation maps: which places of a photo speak for the class that it is given."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fbn_runtime.head.classifier import Head
from fbn_runtime.head.whitening import unit
from fbn_training.checkpoint import Checkpoint
from fbn_training.models.resnet import POOLED_STAGES


def activation_maps(checkpoint: Checkpoint, pixels: np.ndarray) -> tuple[list[str], np.ndarray]:
    """For `uint8` (N, size, size, 3), the base class that ranks first, and the evidence for it, (N, size, size).

    But for an offset and a scale, the head's score is a sum over the embedding's entries. Each entry's term is shared
    out among the places of its stage's map, in proportion to their activations.
    """
    network: Any = checkpoint.embedder.backbone
    stages: list[Tensor] = []
    hooks = [stage.register_forward_hook(lambda _, __, maps: stages.append(maps)) for stage in network.stages]
    embeddings = checkpoint.embedder.embed(pixels)
    for hook in hooks:
        hook.remove()
    head = Head.from_base(checkpoint.base)
    names, whitening = [decision.top[0].label for decision in head.decide(embeddings)], head.calibration.whitening
    rows = np.stack([head.table.row(name) for name in names])
    terms = torch.from_numpy(rows @ whitening.matrix * unit(embeddings**whitening.power))

    stages = [maps.clone().requires_grad_() for maps in stages[-POOLED_STAGES:]]
    means = [maps.mean((2, 3)) for maps in stages]
    entries = torch.cat([pool(mean) for mean in means for pool in network.pools or [torch.clone]], 1)
    # An activation times the gradient of an entry's logarithm is its share of that entry.
    gradients = torch.autograd.grad((terms * entries.clamp_min(1e-12).log()).sum(), stages)
    evidence = torch.zeros(pixels.shape[:3])
    for maps, gradient in zip(stages, gradients, strict=True):
        density = (maps.detach() * gradient).sum(1, keepdim=True) * maps[0, 0].numel()
        evidence += functional.interpolate(density, pixels.shape[1:3], mode="bilinear")[:, 0]
    return names, evidence.numpy()
