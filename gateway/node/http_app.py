"""Puts together what one HTTP listener serves."""

from collections.abc import Mapping
from typing import Final

from fastapi import APIRouter, FastAPI, Response
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import WebSocketRoute
from starlette.types import ASGIApp

from adapters.http.api.routes import client_routes
from adapters.http.errors import answer_errors_as_json
from adapters.http.server.dispatch import Dispatcher
from adapters.http.server.limits import RequestLimits
from adapters.http.server.logins import HttpLogins
from adapters.http.server.origins import OriginMiddleware, OriginPolicy
from adapters.transport.tcp import Accept
from adapters.transport.websocket import WebSocketApp
from broker.api import Broker
from gateway.admin.auth import AdminAuth
from gateway.admin.docs import add_docs
from gateway.admin.lazy_routes import LazyRoutes
from gateway.admin.site import Site
from gateway.routes.model import Listener, Protocol, Serve

# Probes and other sites arrive under any name. `/link` has its own login, and refuses browsers itself.
_OPEN_PATHS: Final = frozenset({"/healthz", "/readyz", "/link"})


def make_app(
    site: Site, listener: Listener, accepts: Mapping[Protocol, Accept], request_limits: RequestLimits
) -> ASGIApp:
    app = FastAPI(title="crossdock", docs_url=None, redoc_url=None, openapi_url=None, redirect_slashes=False)
    answer_errors_as_json(app)
    logins = HttpLogins(
        site.broker,
        listener.vhost,
        site.authenticator.names_vhost,
        lambda: site.routes.is_open,
    )
    front: ASGIApp = (
        LazyRoutes(app, site, AdminAuth(site.broker, site.sessions, logins)) if Serve.ADMIN in listener.serve else app
    )
    if Serve.CLIENTS in listener.serve:
        websockets = WebSocketApp(
            request_limits.connections, listener.vhost, accepts[Protocol.STOMP], accepts[Protocol.MQTT]
        )
        app.router.routes.append(WebSocketRoute("/ws", websockets))
        clients = client_routes(request_limits, logins)
        app.include_router(clients)
        front = Dispatcher(front, clients)
    if Serve.LINKS in listener.serve:
        app.add_api_websocket_route("/link", site.links.accept)
    app.include_router(_probe_routes(site.broker))
    if listener.serve & {Serve.CLIENTS, Serve.ADMIN}:
        add_docs(app)

    def needs_no_login() -> bool:
        return site.routes.is_open or site.routes.auth.anonymous is not None

    policy = OriginPolicy(listener.origins, listener.is_loopback, needs_no_login)
    return OriginMiddleware(_with_cors(front, listener.origins), policy, _OPEN_PATHS)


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
