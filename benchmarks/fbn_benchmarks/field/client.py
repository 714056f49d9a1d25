"""The least client of `fbn-edge serve`, for its benchmark and its tests."""

import http.client
import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

_BOUNDARY = "7d1f0c5ab3e94c6e"


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self) -> Any:
        return json.loads(self.body)


class Client:
    """One connection to a port on loopback, which it keeps open. `headers` go with every request."""

    def __init__(self, port: int, headers: Mapping[str, str] | None = None) -> None:
        self.port, self._headers = port, dict(headers or {})
        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout=600)

    def get(self, path: str) -> Reply:
        return self.send("GET", path)

    def post(self, path: str, **fields: Any) -> Reply:
        return self.send("POST", path, json.dumps(fields).encode(), "application/json")

    def upload(self, path: str, images: Iterable[bytes], **fields: str | list[str]) -> Reply:
        lists = {name: [value] if isinstance(value, str) else value for name, value in fields.items()}
        parts = [(f'name="{name}"', value.encode()) for name, values in lists.items() for value in values]
        parts += [(f'name="images"; filename="{number}.jpg"', image) for number, image in enumerate(images)]
        head = f"--{_BOUNDARY}\r\nContent-Disposition: form-data; {{}}\r\n\r\n"
        pieces = [piece for names, content in parts for piece in (head.format(names).encode(), content, b"\r\n")]
        body = b"".join([*pieces, f"--{_BOUNDARY}--\r\n".encode()])
        return self.send("POST", path, body, f"multipart/form-data; boundary={_BOUNDARY}")

    def send(self, method: str, path: str, body: bytes | Iterable[bytes] | None = None, kind: str = "") -> Reply:
        self._connection.request(method, path, body, self._headers | ({"Content-Type": kind} if kind else {}))
        response = self._connection.getresponse()
        return Reply(response.status, response.headers, response.read())
