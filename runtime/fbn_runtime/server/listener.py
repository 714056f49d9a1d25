"""The socket, what its address means for who may ask, and the links that reach it."""

import io
import ipaddress
import re
import secrets
import socket
from collections.abc import Sequence
from urllib.parse import quote

import ifaddr
import segno
import uvicorn
from starlette.types import ASGIApp

from fbn_runtime.errors import FbnError
from fbn_runtime.server.budgets import return_freed_memory
from fbn_runtime.server.connections import MOST_CONNECTIONS, Connection
from fbn_runtime.server.guard import Access

BACKLOG, ACCEPTED_AT_ONCE = 1024, 16
_INTERNAL = ("docker", "br-", "veth", "virbr", "l4tbr")  # the last is a Jetson's USB port


class Listener:
    """Holds the port from the start, so that a taken one is reported at once. Requests wait until `serve`.

    A token is made if others can reach it: on any address but loopback, or through a proxy under one of `names`.
    """

    def __init__(self, host: str, port: int, token: str | None = None, names: Sequence[str] = ()) -> None:
        if token and not re.fullmatch("[!-~]+", token):
            raise FbnError("The token must be ASCII with no spaces, since it travels in a header.")
        try:
            family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            self._socket = socket.create_server(address, family=family, backlog=BACKLOG)
        except (OSError, UnicodeError) as error:
            reason = (getattr(error, "strerror", None) or str(error)).partition(" (")[0]
            raise FbnError(f"Cannot listen on {host}, port {port}: {reason}. Give another --host or --port.") from error
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or an answer's body waits 40 ms
        bound, self.port = self._socket.getsockname()[:2]
        self._address = ipaddress.ip_address(bound)

        is_private = self._address.is_loopback and not names
        self.made_token = not token and not is_private
        own = [] if is_private else [machine := socket.gethostname(), f"{machine.partition('.')[0]}.local"]
        self.access = Access(
            secrets.token_urlsafe(16) if self.made_token else token or None,
            {re.sub(r":[0-9]+$", "", name).lower() for name in (host, *own, *names)},
        )

    def __enter__(self) -> "Listener":
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    @property
    def is_loopback(self) -> bool:
        return self._address.is_loopback

    def links(self) -> list[str]:
        """The page's addresses, the likeliest for a phone first. A token that the user chose stays out of them."""
        hosts = [str(self._address)]
        if self._address.is_unspecified:
            hosts = _own_addresses(self._address.version) or ["localhost"]
        secret = f"#token={quote(self.access.token or '')}" if self.made_token else ""  # a fragment is never sent
        return [f"http://{f'[{host}]' if ':' in host else host}:{self.port}/{secret}" for host in hosts]

    def serve(self, app: ASGIApp) -> None:
        """Until a signal or `stop`. Requests under way are finished first."""
        return_freed_memory()
        config = uvicorn.Config(
            app,
            http=Connection,
            backlog=ACCEPTED_AT_ONCE,
            limit_concurrency=MOST_CONNECTIONS + 2 * ACCEPTED_AT_ONCE,  # requests outlive clients that leave
            lifespan="on",
            ws="none",
            log_level="error",
            proxy_headers=False,
            timeout_graceful_shutdown=10,
        )
        self._server = _Server(config)
        self._server.run([self._socket])

    def stop(self) -> None:
        """From another thread."""
        self._server.should_exit = True


class _Server(uvicorn.Server):
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """asyncio accepts a whole backlog at once, and would run out of files. So it is told of a short one."""
        await super().startup(sockets)
        for each in sockets or ():
            each.listen(BACKLOG)


def qr_code(link: str) -> str:
    """For a terminal."""
    segno.make(link).terminal(drawing := io.StringIO(), compact=True, border=2)
    return drawing.getvalue().rstrip("\n")


def _own_addresses(version: int) -> list[str]:
    adapters = sorted(ifaddr.get_adapters(), key=lambda adapter: adapter.nice_name.startswith(_INTERNAL))
    texts = (ip.ip if isinstance(ip.ip, str) else ip.ip[0] for adapter in adapters for ip in adapter.ips)
    addresses = map(ipaddress.ip_address, texts)
    return [str(each) for each in addresses if each.version == version and not (each.is_loopback or each.is_link_local)]
