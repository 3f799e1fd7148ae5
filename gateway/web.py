"""Puts together what one HTTP listener serves."""

from collections.abc import Mapping

from fastapi import FastAPI
from starlette.types import ASGIApp

from adapters.transport.tcp import Server
from adapters.transport.wires import Wires
from broker.core import Broker
from gateway.admin.api import admin_routes, probe_routes
from gateway.links.manager import Links
from gateway.routes.model import Listener, Protocol, Routes, Serve


def make_app(
    listener: Listener, routes: Routes, broker: Broker, wires: Wires, servers: Mapping[Protocol, Server], links: Links
) -> ASGIApp:
    app = FastAPI(title="crossdock", docs_url=None, redoc_url=None)
    app.include_router(probe_routes(broker))
    if Serve.ADMIN in listener.serve:
        app.include_router(admin_routes(broker, links))
    if Serve.LINKS in listener.serve:
        app.add_api_websocket_route("/link", links.accept)
    return app
