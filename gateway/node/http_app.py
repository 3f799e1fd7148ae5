"""Puts together what one HTTP listener serves."""

import asyncio
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from typing import Final

from fastapi import APIRouter, FastAPI, Response
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import WebSocketRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from adapters.http.api.routes import Dispatcher, client_routes
from adapters.http.errors import answer_errors_as_json
from adapters.http.server.limits import RequestLimits
from adapters.http.server.logins import HttpLogins
from adapters.http.server.origins import OriginMiddleware
from adapters.http.server.server import HttpServer
from adapters.site.server.websocket import accept
from adapters.transport.tcp import Accept
from adapters.transport.tls import TlsAcceptor
from adapters.transport.websocket import WebSocketApp
from broker.api import Broker
from gateway.admin.auth import AdminAuth
from gateway.admin.docs import add_docs
from gateway.admin.site import Site
from gateway.routes.model import Listener, Protocol, Serve

# By module of `gateway.admin`, the paths under which its `routes(site, auth)` serves.
_ADMIN_PATHS: Final = {
    "v1.status": ("/v1/status", "/v1/problems", "/v1/links", "/v1/sites", "/v1/drops", "/metrics"),
    "v1.reloading": ("/v1/routes", "/v1/reload", "/v1/plan", "/v1/prune"),
    "v1.trace": ("/v1/trace",),
    "v1.parked": ("/v1/parked",),
    "v1.backup": ("/v1/backup",),
    "rabbitmq_api.api": ("/api",),
    "dashboard.api": ("/dashboard",),
}
_DESCRIPTIONS: Final = ("/docs", "/openapi.json")


def make_web(
    site: Site, listener: Listener, accepts: Mapping[Protocol, Accept], tls: TlsAcceptor | None
) -> tuple[HttpServer, RequestLimits]:
    request_limits = RequestLimits(site.request_limits.connections)
    app = make_app(site, listener, accepts, request_limits)
    return HttpServer(app, tls, request_limits.connections), request_limits


def make_app(
    site: Site, listener: Listener, accepts: Mapping[Protocol, Accept], request_limits: RequestLimits
) -> ASGIApp:
    app = FastAPI(title="crossdock", docs_url=None, redoc_url=None, openapi_url=None, redirect_slashes=False)
    answer_errors_as_json(app)
    logins = HttpLogins(site.broker, listener.vhost, site.authenticator.names_vhost, lambda: site.routes.is_open)
    front: ASGIApp = app
    if Serve.ADMIN in listener.serve:
        front = _with_admin_routes(app, site, AdminAuth(site.broker, site.sessions, logins))
    if Serve.CLIENTS in listener.serve:
        websockets = WebSocketApp(
            request_limits.connections, listener.vhost, accepts[Protocol.STOMP], accepts[Protocol.MQTT]
        )
        app.router.routes.append(WebSocketRoute("/ws", websockets))
        clients = client_routes(request_limits, logins)
        app.include_router(clients)
        front = Dispatcher(front, clients)
    if Serve.LINKS in listener.serve:
        app.router.routes.append(WebSocketRoute("/link", partial(accept, site.links.server)))
    app.include_router(_probe_routes(site.broker))
    if listener.serve & {Serve.CLIENTS, Serve.ADMIN}:
        add_docs(app)

    def needs_no_login() -> bool:
        return site.routes.is_open or site.routes.auth.anonymous is not None

    return OriginMiddleware(_with_cors(front, listener.origins), listener.origins, listener.is_loopback, needs_no_login)


def _probe_routes(broker: Broker) -> APIRouter:
    router = APIRouter(tags=["probes"])

    # With a response model, FastAPI would load the whole of pydantic.v1 at every start.
    @router.get("/healthz", summary="200 while the process runs", response_model=None)
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @router.get("/readyz", summary="200 while the site serves, 503 once its store has failed", response_model=None)
    async def readiness(response: Response) -> dict[str, str]:
        if broker.failure.done():
            response.status_code = 503
            return {"status": "stopping"}
        # A blocked site stays ready: taking it out of service would also cut off the consumers that can unblock it.
        return {"status": "ready", "blocked": broker.backpressure.blocked}

    return router


def _with_cors(app: ASGIApp, origins: tuple[str, ...]) -> ASGIApp:
    if not origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=origins,
        allow_methods=["*"],
        allow_headers=["*"],
        allow_credentials=True,
        allow_private_network=True,
        expose_headers=["Retry-After"],
    )


def _with_admin_routes(app: FastAPI, site: Site, auth: AdminAuth) -> ASGIApp:
    """Gives `app` each group of admin routes at its first request, since building them all would slow every start."""
    missing = dict(_ADMIN_PATHS)

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        path = "/dashboard" if scope["path"] == "/" else scope["path"]
        for name, prefixes in list(missing.items()):
            if path.startswith(prefixes) or path in _DESCRIPTIONS:
                module = await asyncio.to_thread(import_module, f"gateway.admin.{name}")  # so that no client waits
                if missing.pop(name, None):  # unless another request was quicker
                    app.include_router(module.routes(site, auth))
        await app(scope, receive, send)

    return serve
