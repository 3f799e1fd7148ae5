"""Calls the handlers of the clients' routes directly. FastAPI's own layers would be a third of a publish."""

from fastapi import APIRouter, Request
from fastapi.routing import APIRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from adapters.http.errors import Failure, answer
from adapters.http.urls import EXCHANGES, QUEUES, STREAMS, TOPICS
from broker.model.errors import Refused


class Dispatcher:
    """Serves the clients' routes itself. `app` has them too, for OpenAPI and wrong methods, and serves the rest."""

    def __init__(self, app: ASGIApp, router: APIRouter) -> None:
        self._app = app
        self._routes = [route for route in router.routes if isinstance(route, APIRoute)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"].startswith((TOPICS, EXCHANGES, QUEUES, STREAMS)):
            # The path as it was sent, or publishing to the queue `a%2Fpull` would pull from the queue `a`.
            scope["path"] = scope["raw_path"].decode("latin-1")
            for route in self._routes:
                if scope["method"] in (route.methods or ()) and (match := route.path_regex.match(scope["path"])):
                    scope["path_params"] = match.groupdict()
                    await _serve(route, Request(scope, receive), send)
                    return
        await self._app(scope, receive, send)


async def _serve(route: APIRoute, request: Request, send: Send) -> None:
    try:
        response = await route.endpoint(request)
    except Exception as error:
        response = await answer(request, error)
        if not isinstance(error, Failure | Refused):
            await response(request.scope, request.receive, send)
            raise  # for the log
    await response(request.scope, request.receive, send)
