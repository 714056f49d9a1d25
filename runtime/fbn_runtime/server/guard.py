"""Who may ask, and for how much. Every request passes here before its body is read."""

import ipaddress
import secrets
from collections.abc import Collection
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fbn_runtime.server.budgets import Bodies

UPLOAD_BYTES = 128 * 10**6
JSON_BYTES = 10**6
UPLOAD_PATHS = ("/api/predict", "/api/enroll")
PART_BYTES, JSON_GROWTH = 4096, 32  # what parsing adds to each part of a form, and makes of a byte of JSON

# The browser then loads nothing from elsewhere, parses no string as HTML, and lets no other page frame this one.
_POLICY = (
    "default-src 'self'; img-src 'self' blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
_HEADERS = [
    (b"content-security-policy", _POLICY.encode()),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
]


@dataclass(frozen=True)
class Access:
    """Without a `token`, the server answers only to loopback's names. With one, also to any address and to `names`."""

    token: str | None = None
    names: Collection[str] = ()

    def knows(self, host: str) -> bool:
        """Whether a Host header means us. A page elsewhere can point a name of its own here, but not an address."""
        try:
            name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
            if name == "localhost" or name in self.names:
                return True
            return ipaddress.ip_address(name).is_loopback or self.token is not None
        except ValueError:
            return False

    def admits(self, authorization: str) -> bool:
        scheme, _, token = authorization.partition(" ")
        return self.token is None or (
            scheme.lower() == "bearer" and secrets.compare_digest(token.encode(), self.token.encode())
        )


class Guard:
    """ASGI middleware. The page's own files and `/health` hold no data, so they need no token."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access, self._bodies = app, access, Bodies()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        is_upload = scope["path"] in UPLOAD_PATHS
        limit = UPLOAD_BYTES if is_upload else JSON_BYTES
        received = 0

        async def receive_within_limit() -> Message:  # a chunked body has no length to check beforehand
            nonlocal received
            message = await receive()
            received += len(body := message.get("body", b""))
            _check_size(received, limit)
            await charge(len(body) + PART_BYTES * body.count(b"\r\n--") if is_upload else JSON_GROWTH * len(body))
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                cached = any(name == b"cache-control" for name, _ in message["headers"])
                message["headers"] = [*message["headers"], *_HEADERS, *[(b"cache-control", b"no-cache")] * (not cached)]
            await send(message)

        try:
            self._check(scope["path"], Headers(scope=scope), limit)
        except HTTPException as error:
            return await refusal(error)(scope, receive, send_with_headers)
        async with self._bodies.account() as charge:
            await self._app(scope, receive_within_limit, send_with_headers)

    def _check(self, path: str, headers: Headers, limit: int) -> None:
        host = headers.get("host", "")
        if not self._access.knows(host):
            raise HTTPException(403, f"This server does not go by {host!r}. If it should, start it with --allow-host.")
        is_public = path in ("/", "/health") or path.startswith("/page/")
        origin = headers.get("origin")
        # A browser sends no Origin when it fetches a picture for another page, but it does say that it is doing so.
        if (origin is not None and origin.partition("://")[2].lower() != host.lower()) or (
            not is_public and headers.get("sec-fetch-site") in ("cross-site", "same-site")
        ):
            raise HTTPException(403, "Other web pages may not use this server.")
        if not is_public and not self._access.admits(headers.get("authorization", "")):
            message = "The token is missing or wrong. Send it as `Authorization: Bearer TOKEN`."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        _check_size(int(headers.get("content-length", 0)), limit)


def refusal(error: HTTPException) -> JSONResponse:
    """Every failure has this one form."""
    return JSONResponse({"error": error.detail}, error.status_code, error.headers)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise HTTPException(413, f"The request is larger than the limit of {limit // 10**6} MB.")
