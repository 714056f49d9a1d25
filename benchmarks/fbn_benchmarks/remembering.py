"""A backend that embeds each distinct image once, since a benchmark's draws share most of their photos."""

import hashlib
from pathlib import Path

import numpy as np

from fbn_plugins.files import atomic_write
from fbn_runtime.backends import Backend


class Remembering:
    """What it has embedded outlasts the run if it is given a `file`, which must be for this model alone."""

    def __init__(self, backend: Backend, file: Path | None = None) -> None:
        self.name, self.precision, self.batch = backend.name, backend.precision, backend.batch
        self._backend, self._file = backend, file
        self._vectors: dict[str, np.ndarray] = {}
        if file and file.exists():
            with np.load(file) as saved:
                self._vectors = dict(zip(saved["keys"].tolist(), saved["vectors"], strict=True))

    def embed(self, pixels: np.ndarray) -> np.ndarray:
        keys = [hashlib.sha256(image.tobytes()).hexdigest() for image in pixels]
        if fresh := [index for index, key in enumerate(keys) if key not in self._vectors]:
            self._vectors.update(zip((keys[index] for index in fresh), self._backend.embed(pixels[fresh]), strict=True))
        return np.stack([self._vectors[key] for key in keys])

    def save(self) -> None:
        if self._file and self._vectors:
            with atomic_write(self._file) as file:
                np.savez(file, keys=list(self._vectors), vectors=np.stack(list(self._vectors.values())))
