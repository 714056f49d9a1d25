"""Timing out clients that are idle or stalled, and bounding their number. uvicorn does neither."""

import time
from collections import Counter
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MOST_CONNECTIONS = 128
CHECK_SECONDS = 10.0  # a client that has kept us waiting at two checks in a row is dropped
LEAST_BYTES = 10_000  # of a request's body, from one check to the next
UPLOAD_GRACE = 5.0  # when there is no room, an upload counts as heard from so many seconds later
HEAD_BYTES, MOST_HEADERS, MOST_PIPELINED = 2**16, 100, 16

_BODY = b'{"error":"The server is busy. Try again."}'
_BUSY = (
    b"HTTP/1.1 503 Service Unavailable\r\nConnection: close\r\nRetry-After: 1\r\nContent-Type: application/json\r\n"
    b"Content-Length: %d\r\n\r\n%s" % (len(_BODY), _BODY)
)


class Connection(HttpToolsProtocol):
    """Nothing is logged, since anyone who can reach the port could then fill the disk."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._heard = time.monotonic()
        self._head_bytes = self._body_bytes = self._unsent = self._strikes = 0
        self._timer = self.loop.call_later(CHECK_SECONDS, self._check)
        if len(self.connections) > MOST_CONNECTIONS:
            self._make_room()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: Any) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > HEAD_BYTES:
            self._drop()

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) >= MOST_HEADERS or len(self.pipeline) >= MOST_PIPELINED:
            raise ValueError("too many headers or requests")  # which the parser turns into a 400
        super().on_header(name, value)

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        if self._has_request:  # the rest of one that was refused keeps nothing alive
            self._body_bytes, self._heard = self._body_bytes + len(body), time.monotonic()
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._strikes, self._heard = 0, time.monotonic()
        self._timer.cancel()
        self._timer = self.loop.call_later(CHECK_SECONDS, self._check)
        super().on_response_complete()

    @property
    def _has_request(self) -> bool:
        return bool(self.pipeline) or (self.cycle is not None and not self.cycle.response_complete)

    @property
    def _waits_for_us(self) -> bool:
        has_sent = self._has_request and (not self.cycle.more_body or self.flow.read_paused)
        return has_sent and not self.transport.get_write_buffer_size()

    def _check(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        is_moving = self._waits_for_us or self._body_bytes >= LEAST_BYTES or unsent < self._unsent
        self._strikes, self._body_bytes, self._unsent = 0 if is_moving else self._strikes + 1, 0, unsent
        self._timer = self.loop.call_later(CHECK_SECONDS, self._check)
        if self._strikes >= 2:
            self._drop()

    def _make_room(self) -> None:
        """Drop the longest silent of the address that has the most. Refusing the newcomer would let a flood win."""
        others = [each for each in self.connections if isinstance(each, Connection) and each is not self]
        waiting = {each: each.client and each.client[0] for each in others if not each._waits_for_us}
        if waiting:
            counts = Counter(waiting.values())
            min(
                waiting, key=lambda each: (-counts[waiting[each]], each._heard + UPLOAD_GRACE * each._has_request)
            )._drop()
        else:
            self.transport.write(_BUSY)
            self._drop()

    def _drop(self) -> None:
        self.connections.discard(self)
        self.transport.abort()
