"""Fitting a model's reference to a folder of photos that show none of its classes."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fbn_runtime.console import Progress, count
from fbn_runtime.data.folders import require_images
from fbn_runtime.data.views import Embed
from fbn_runtime.errors import FbnError
from fbn_runtime.head.fitting import spread
from fbn_runtime.head.reference import LEAST_PHOTOS, Reference
from fbn_runtime.preprocessing import Preprocessing, is_blank

MOST_PHOTOS = 2000
BATCH = 32


def list_strangers(folder: Path) -> list[Path]:
    """An even sample of the photos under `folder`."""
    photos = spread(list(require_images([folder])), MOST_PHOTOS)
    _need_enough(len(photos))
    return photos


def fit_reference(embed: Embed, preprocessing: Preprocessing, photos: Sequence[Path], progress: Progress) -> Reference:
    usable = (pixels for _, pixels in preprocessing.read_each(photos, progress) if not is_blank(pixels))
    batches = iter(lambda: list(itertools.islice(usable, BATCH)), [])
    vectors = {vector.tobytes(): vector for batch in batches for vector in embed(np.stack(batch))}  # without copies
    _need_enough(len(vectors))
    return Reference.fit(np.stack(list(vectors.values())))


def _need_enough(photos: int) -> None:
    if photos < LEAST_PHOTOS:
        raise FbnError(
            f"--strangers has {count(photos, 'usable photo')}; expected {LEAST_PHOTOS} or more, of as many different "
            "things as you can. Nothing was written."
        )
