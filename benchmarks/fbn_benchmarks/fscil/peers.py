"""The heads that ours is compared with. Each maps the classes' (photos, D) and queries (N, D) to class numbers."""

import logging
from collections.abc import Callable, Sequence
from importlib.util import find_spec

import numpy as np

from fbn_runtime.whitening import unit


def mean_prototypes(classes: Sequence[np.ndarray], base: int, queries: np.ndarray) -> np.ndarray:
    return (queries @ unit(np.stack([vectors.mean(0) for vectors in classes])).T).argmax(1)


def simple_shot(classes: Sequence[np.ndarray], base: int, queries: np.ndarray) -> np.ndarray:
    """In its best form: centred on the first `base` classes, then normalised."""
    import torch
    from easyfsl.methods import SimpleShot

    centre = torch.from_numpy(np.concatenate(classes[:base]).mean(0))
    method = SimpleShot(feature_centering=centre, feature_normalization=2)
    labels = np.repeat(np.arange(len(classes)), [len(vectors) for vectors in classes])
    method.process_support_set(torch.from_numpy(np.concatenate(classes)), torch.from_numpy(labels))
    return method(torch.from_numpy(queries)).argmax(1).numpy()


def installed_peers() -> dict[str, Callable[[Sequence[np.ndarray], int, np.ndarray], np.ndarray]]:
    if find_spec("easyfsl"):
        return {"mean prototypes": mean_prototypes, "SimpleShot": simple_shot}
    logging.getLogger("fbn").info("easyfsl is not installed, so SimpleShot is left out.")
    return {"mean prototypes": mean_prototypes}
