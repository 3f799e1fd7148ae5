"""Applies the origin policy before any route sees a request."""

from collections.abc import Collection

from starlette.types import ASGIApp, Receive, Scope, Send

from adapters.http.errors import Failure
from adapters.http.origins import OriginPolicy


class OriginGuard:
    def __init__(self, app: ASGIApp, policy: OriginPolicy, unguarded: Collection[str]) -> None:
        self._app = app
        self._policy = policy
        self._unguarded = unguarded

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_socket = scope["type"] == "websocket"
        cause = "" if scope["path"] in self._unguarded else self._policy.refusal(scope["headers"], is_socket)
        if not cause:
            await self._app(scope, receive, send)
        elif is_socket:
            await send({"type": "websocket.close"})  # before the handshake, this is a 403
        else:
            await Failure(403, "origin", cause).response()(scope, receive, send)
