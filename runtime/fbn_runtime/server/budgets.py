"""Shares of memory, for which requests wait their turn."""

import asyncio
import ctypes
import platform
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager

SHARED_BYTES = 32 * 10**6
SMALL_BYTES = 2 * 10**6  # a quarter of the shared bytes is kept for requests up to this size
RETURNED_BYTES = 12 * 10**6  # above a 1080p frame, and below the blocks in which Pillow keeps a large picture
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def return_freed_memory() -> None:
    """glibc otherwise learns to keep large blocks for each thread that freed them, which no budget would bound."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, RETURNED_BYTES)
        mallopt(_M_TRIM_THRESHOLD, RETURNED_BYTES)


class Budget:
    """Threads take their shares in the order that they asked, so a large one is not starved."""

    def __init__(self, total: int) -> None:
        self.total = self._free = total
        self._queue, self._changed = threading.Lock(), threading.Condition()

    def take(self, share: int) -> None:
        with self._queue, self._changed:
            self._changed.wait_for(lambda: self._free >= min(share, self.total))
            self._free -= share

    def give(self, share: int) -> None:
        with self._changed:
            self._free += share
            self._changed.notify()

    @contextmanager
    def holding(self, share: int) -> Iterator[None]:
        self.take(share)
        try:
            yield
        finally:
            self.give(share)


class Bodies:
    """Requests share `SHARED_BYTES`, and one at a time may go beyond. Only what has arrived counts, so a client that
    announces much and sends little holds nothing.
    """

    def __init__(self) -> None:
        self._shared, self._beyond = 0, asyncio.Lock()

    @asynccontextmanager
    async def account(self) -> AsyncIterator[Callable[[int], Awaitable[None]]]:
        """For one request. Yields a function that waits until it may hold so many more bytes."""
        held, is_beyond = 0, False

        async def charge(size: int) -> None:
            nonlocal held, is_beyond
            if is_beyond or not size:
                return
            if self._shared + size <= (SHARED_BYTES if held + size <= SMALL_BYTES else SHARED_BYTES * 3 // 4):
                self._shared, held = self._shared + size, held + size
            else:
                await stack.enter_async_context(self._beyond)
                self._shared, held, is_beyond = self._shared - held, 0, True

        async with AsyncExitStack() as stack:
            try:
                yield charge
            finally:
                self._shared -= held
