"""Adds each group of the operator's routes at its first request, since building them all would slow every start."""

from importlib import import_module
from typing import Final

from fastapi import FastAPI
from starlette.types import Receive, Scope, Send

from gateway.admin.auth import AdminAuth
from gateway.admin.site import Site

# By module, the paths under which its `routes(site, auth)` serves.
_PARTS: Final = {
    "v1.status": ("/v1/status", "/v1/problems", "/v1/links", "/v1/sites", "/v1/drops"),
    "v1.reloading": ("/v1/routes", "/v1/reload", "/v1/plan", "/v1/prune"),
    "v1.trace": ("/v1/trace",),
    "v1.parked": ("/v1/parked",),
    "v1.backup": ("/v1/backup",),
    "v1.metrics": ("/metrics",),
    "rabbitmq_api.api": ("/api",),
    "dashboard.api": ("/dashboard",),
}
_DESCRIPTIONS: Final = ("/docs", "/openapi.json")


class LazyRoutes:
    """An ASGI app that gives `app` the routes for a path before it passes the request on."""

    def __init__(self, app: FastAPI, site: Site, auth: AdminAuth) -> None:
        self._app = app
        self._site = site
        self._auth = auth
        self._missing = dict(_PARTS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = "/dashboard" if scope["path"] == "/" else scope["path"]
        for name, prefixes in list(self._missing.items()):
            if path.startswith(prefixes) or path in _DESCRIPTIONS:
                self._app.include_router(import_module(f"gateway.admin.{name}").routes(self._site, self._auth))
                del self._missing[name]
        await self._app(scope, receive, send)
