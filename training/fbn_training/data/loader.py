"""Batches for a device, from arrays that it holds if they fit and that are streamed to it if not."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from fbn_training.data.pixels import Pixels

GPU_SHARE = 0.25  # of its memory, the most that one array may take


class Loader:
    def __init__(self, source: Pixels | np.ndarray, device: torch.device) -> None:
        self._source, self._device, self._held = source, device, None
        if device.type == "cuda" and source.nbytes < GPU_SHARE * torch.cuda.get_device_properties(device).total_memory:
            chunks = np.array_split(np.arange(len(source)), -(-source.nbytes // 2**28))
            self._held = torch.cat([torch.from_numpy(source[rows]).to(device) for rows in chunks])

    def __len__(self) -> int:
        return len(self._source)

    def batches(self, order: Tensor) -> Iterator[Tensor]:
        """For each row of `order`, (steps, batch) on the CPU, those rows of the source on the device."""
        if self._held is not None:
            yield from (self._held[rows] for rows in order.to(self._device))
            return
        with ThreadPoolExecutor(1) as reader:  # the disk works on the next batch during this one
            ahead = reader.submit(self._read, order[0])
            for rows in order[1:]:
                ready, ahead = ahead.result(), reader.submit(self._read, rows)
                yield ready.to(self._device, non_blocking=True)
            yield ahead.result().to(self._device, non_blocking=True)

    def _read(self, rows: Tensor) -> Tensor:
        batch = torch.from_numpy(self._source[rows.numpy()])
        return batch.pin_memory() if self._device.type == "cuda" else batch
