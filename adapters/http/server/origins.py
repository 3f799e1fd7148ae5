"""Which web pages may use a listener. A browser lets any page send requests to loopback, so the site must refuse."""

from collections.abc import Callable, Collection, Iterable
from ipaddress import ip_address
from typing import Final
from urllib.parse import urlsplit

from starlette.types import ASGIApp, Receive, Scope, Send

from adapters.http.errors import Failure

_SHOWN: Final = 100
# Probes and other sites arrive under any name. `/link` has its own login, and refuses browsers itself.
_OPEN_PATHS: Final = frozenset({"/healthz", "/readyz", "/link"})


class OriginMiddleware:
    """Answers 403 to a request that a web page may not make, judged by its Host and Origin. Open paths take any."""

    def __init__(self, app: ASGIApp, origins: Collection[str], is_loopback: bool, is_open: Callable[[], bool]) -> None:
        self._app = app
        self._origins = frozenset(origins)
        self._names = frozenset(_name_in(origin) for origin in origins)
        self._admits_loopback_sockets = is_loopback and not origins
        # Where a login is needed, a page gains nothing by pointing its own name at us, and a proxy may send any Host.
        self._checks_host = is_open

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_socket = scope["type"] == "websocket"
        cause = "" if scope["path"] in _OPEN_PATHS else self._refusal(scope["headers"], is_socket)
        if not cause:
            await self._app(scope, receive, send)
        elif is_socket:
            await send({"type": "websocket.close"})  # before the handshake, this is a 403
        else:
            await Failure(403, "origin", cause).response()(scope, receive, send)

    def _refusal(self, headers: Iterable[tuple[bytes, bytes]], websocket: bool) -> str:
        """Why the request with these headers, their names in lower case, must get 403. "" if it may go on."""
        found = dict(headers)
        host = found.get(b"host", b"").decode("latin-1").lower()
        if host and self._checks_host() and not self._knows(_name_in("//" + host)):
            return (
                f"a site that needs no login answers only to loopback names, not to the Host {host[:_SHOWN]!r}; "
                "use localhost, or list that name under the listener's `origins`"
            )
        if b"origin" not in found:
            is_foreign = found.get(b"sec-fetch-site") in (b"cross-site", b"same-site")
            is_link = found.get(b"sec-fetch-dest") == b"document"  # a form's POST always names its origin
            return "a page from another origin may not embed this site" if is_foreign and not is_link else ""
        origin = found[b"origin"].decode("latin-1").lower()
        if origin in self._origins or origin in (f"http://{host}", f"https://{host}"):
            return ""
        if websocket and self._admits_loopback_sockets and _is_loopback(_name_in(origin)):
            return ""
        return f"a page from {origin[:_SHOWN]!r} may not use this site; list it under the listener's `origins`"

    def _knows(self, name: str) -> bool:
        return _is_loopback(name) or (bool(name) and name in self._names)


def _name_in(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_loopback(name: str) -> bool:
    if name in ("127.0.0.1", "localhost") or name.endswith(".localhost"):
        return True
    try:
        return ip_address(name).is_loopback
    except ValueError:
        return False
