"""The routes of the dashboard. Most of its data comes from `/v1` and `/api`, as a script's would."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Response

from adapters.http.errors import json_response
from broker.inspect.scope import Scope
from gateway.admin.auth import AdminAuth
from gateway.admin.dashboard.files import file_routes
from gateway.admin.dashboard.login import login_routes
from gateway.admin.dashboard.peek import peek_queue, peek_stream
from gateway.admin.site import Site
from gateway.observe.history import COARSE_SECONDS, POINTS


def routes(site: Site, gate: AdminAuth) -> APIRouter:
    router = APIRouter(include_in_schema=False)
    router.include_router(file_routes())
    router.include_router(login_routes(site, gate))

    @router.get("/dashboard/history", dependencies=[Depends(gate.monitor)])
    async def history(seconds: Annotated[int, Query(ge=1, le=COARSE_SECONDS * POINTS)]) -> Response:
        return json_response(site.history.past(seconds))

    @router.get("/dashboard/peek")
    async def peek_at_queue(
        scope: Annotated[Scope, Depends(gate.admin_scope)],
        queue: str,
        vhost: str = "/",
        offset: Annotated[int, Query(ge=0, le=1 << 53)] = 0,
        count: Annotated[int, Query(ge=1, le=100)] = 10,
    ) -> Response:
        return json_response(await peek_queue(site.broker, scope.who, vhost, queue, offset, count))

    @router.get("/dashboard/peek-stream")
    async def peek_at_stream(
        scope: Annotated[Scope, Depends(gate.admin_scope)],
        stream: str,
        vhost: str = "/",
        before: Annotated[int | None, Query(ge=1, le=1 << 53)] = None,
        count: Annotated[int, Query(ge=1, le=100)] = 10,
    ) -> Response:
        return json_response(await peek_stream(site.broker, scope.who, vhost, stream, before, count))

    return router
