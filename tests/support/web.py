"""One HTTP request to a loopback port."""

import base64
import http.client
import json
from collections.abc import Mapping
from typing import Any, NamedTuple


class Response(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self) -> Any:
        return json.loads(self.body)


def request(
    port: int,
    method: str,
    path: str,
    body: bytes | str | dict[str, Any] | list[Any] | None = None,
    headers: Mapping[str, str] | None = None,
    auth: tuple[str, str] | None = None,
    timeout: float = 30,
) -> Response:
    """Any status is returned, not raised. A dict or a list is sent as JSON."""
    defaults = {}
    if isinstance(body, dict | list):
        body = json.dumps(body)
        defaults["Content-Type"] = "application/json"
    if auth:
        defaults["Authorization"] = "Basic " + base64.b64encode(":".join(auth).encode()).decode()
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=timeout)
    try:
        connection.request(
            method, path, body.encode() if isinstance(body, str) else body, {**defaults, **(headers or {})}
        )
        response = connection.getresponse()
        return Response(response.status, response.headers, response.read())
    finally:
        connection.close()
