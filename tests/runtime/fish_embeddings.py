"""Real embeddings for the head's tests, in `fish_embeddings.npz` beside this file.

They are MobileNetV4-S's, of reef fish from Fish4Knowledge (Huang, Boom and Fisher) and of everyday objects from
Caltech-101 (Fei-Fei, Fergus and Perona; CC BY 4.0). To be small, they keep two views, one channel in five, and 8 bits.
Twelve kinds of object keep every channel, so that the packaged reference fits them.
To make them again: python -m tests.runtime.fish_embeddings MOBILENET.fbn FISH23 EVERYDAY
"""

import sys
from pathlib import Path

import numpy as np

from fbn_runtime.backends import open_backend
from fbn_runtime.bundle import Bundle
from fbn_runtime.data.folders import class_folders, find_images
from fbn_runtime.data.views import embed_views
from fbn_runtime.head.fitting import spread
from fbn_runtime.head.whitening import unit

FILE = Path(__file__).with_suffix(".npz")
BASE, ENROLLED = 13, 5  # classes, in the protocol's order; the other five species stay unseen


def load():
    """`train` and `test` have (photos, views, D) for each class that is known, or for every class; then `everyday`."""
    with np.load(FILE) as arrays:
        parts = {name: unit(arrays[name].astype(np.float32)) for name in arrays}
    train, test = ([parts[name] for name in sorted(parts) if name.startswith(split)] for split in ("train", "test"))
    return train, test, parts["everyday"]


def load_objects():
    """(kinds, photos, views, D)."""
    with np.load(FILE) as arrays:
        return unit(arrays["objects"].astype(np.float32))


def make(model, fish, everyday):
    bundle = Bundle.load(model)
    embed = open_backend("cpu-exact", bundle).embed

    def small(paths, most, views, step=5):
        vectors = embed_views(embed, bundle.preprocessing.read_all(spread(paths, most))[0], views)[..., ::step]
        return np.rint(255 * vectors / vectors.max(-1, keepdims=True)).astype(np.uint8)

    train, test = (class_folders(fish, split) for split in ("train", "test"))
    parts = {"everyday": small(list(find_images([everyday])), 100, 1)}
    parts["objects"] = np.stack([small(paths, 10, 2, 1) for paths in list(class_folders(everyday).values())[:48:4]])
    for number, name in enumerate(Path(fish, "classes.txt").read_text().splitlines()):
        parts[f"test {number:02}"] = small(test[name], 20, 1)
        if number < BASE + ENROLLED:
            parts[f"train {number:02}"] = small(train[name], 24 if number < BASE else 5, 2)
    np.savez_compressed(FILE, **parts)


if __name__ == "__main__":
    make(*sys.argv[1:])
