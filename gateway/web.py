"""Puts together what one HTTP listener serves."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Final

from fastapi import Depends, FastAPI, Request
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import WebSocketRoute
from starlette.types import ASGIApp

from adapters.http.api import client_routes
from adapters.http.dispatch import Dispatcher
from adapters.http.docs import add_docs
from adapters.http.errors import Failure, answer_errors_as_json
from adapters.http.guard import OriginGuard
from adapters.http.logins import Logins
from adapters.http.origins import OriginPolicy
from adapters.http.traffic import Traffic
from adapters.transport.tcp import Server
from adapters.transport.websocket import WebSocketDoor
from adapters.transport.wires import Wires
from broker.core import Broker
from gateway.admin.api import admin_routes, probe_routes
from gateway.links.manager import Links
from gateway.routes.model import Listener, Protocol, Routes, Serve

# Probes and other sites arrive under any name. `/link` has its own login, and refuses browsers itself.
_UNGUARDED: Final = frozenset({"/healthz", "/readyz", "/link"})


def make_app(
    listener: Listener, routes: Routes, broker: Broker, wires: Wires, servers: Mapping[Protocol, Server], links: Links
) -> ASGIApp:
    app = FastAPI(title="crossdock", docs_url=None, redoc_url=None, openapi_url=None, redirect_slashes=False)
    answer_errors_as_json(app)
    logins = Logins(broker, listener.vhost, routes.vhosts.keys() - routes.users.keys(), routes.is_open)
    front: ASGIApp = app
    if Serve.CLIENTS in listener.serve:
        door = WebSocketDoor(wires, listener.vhost, servers.get(Protocol.STOMP), servers.get(Protocol.MQTT))
        app.router.routes.append(WebSocketRoute("/ws", door))
        clients = client_routes(Traffic(wires), logins)
        app.include_router(clients)
        front = Dispatcher(app, clients)
    if Serve.ADMIN in listener.serve:
        app.include_router(admin_routes(broker, links), dependencies=[Depends(_monitors_only(logins))])
    if Serve.LINKS in listener.serve:
        app.add_api_websocket_route("/link", links.accept)
    app.include_router(probe_routes(broker))
    if listener.serve & {Serve.CLIENTS, Serve.ADMIN}:
        add_docs(app)
    needs_no_login = routes.is_open or routes.auth.anonymous is not None
    policy = OriginPolicy(listener.origins, listener.is_loopback, needs_no_login)
    return OriginGuard(_with_cors(front, listener.origins), policy, _UNGUARDED)


def _monitors_only(logins: Logins) -> Callable[[Request], Awaitable[None]]:
    async def check(request: Request) -> None:
        who = await logins.identify(request)
        if not who.may_monitor:
            raise Failure(403, "denied", f"the user {who.user!r} needs the role `admin` or `monitor` for this")

    return check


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
