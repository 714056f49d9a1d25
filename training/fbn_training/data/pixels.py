"""Decoded images in a temporary file. The system keeps in memory as much of it as fits, and reads the rest."""

import hashlib
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from fbn_plugins.files import cache_dir
from fbn_training.distributed import ONE_PROCESS, World

CHUNK_BYTES = 16 << 20


@dataclass(frozen=True, eq=False)
class Pixels:
    """The `rows` of `array`, uint8 (M, size, size, 3). Indexing reads them, as it would from an array."""

    array: np.ndarray
    rows: np.ndarray

    @classmethod
    def store(cls, images: Iterable[np.ndarray], size: int, world: World = ONE_PROCESS) -> "Pixels":
        """`images` come singly or in batches. Only one process of each machine goes through them."""
        cache_dir().mkdir(parents=True, exist_ok=True)  # and not the system's temporary folder, which may be memory
        temporary = tempfile.NamedTemporaryFile if world.size > 1 else tempfile.TemporaryFile
        with temporary(dir=cache_dir()) as file:

            def write() -> tuple[str, int]:
                file.writelines(image.tobytes() for image in images)
                file.flush()
                return file.name, file.tell() // (3 * size * size)

            name, count = world.once_per_node(write)
            shape = (count, size, size, 3)
            source = name if world.local_rank else file
            array = np.memmap(source, np.uint8, "r", shape=shape) if count else np.empty(shape, np.uint8)
            world.all_gather(None)  # the file may lose its name once all have mapped it
        return cls(array, np.arange(count))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        return self.array[self.rows[rows]]

    @property
    def nbytes(self) -> int:
        return len(self) * self.array.strides[0]

    def subset(self, rows: np.ndarray) -> "Pixels":
        return Pixels(self.array, self.rows[rows])

    def batches(self, size: int) -> Iterator[np.ndarray]:
        return (self[start : start + size] for start in range(0, len(self), size))

    def digest(self) -> str:
        sha = hashlib.sha256()
        for batch in self.batches(-(-CHUNK_BYTES // max(self.array.strides[0], 1))):
            sha.update(batch.data)
        return sha.hexdigest()
