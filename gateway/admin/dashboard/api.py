"""The routes of the dashboard. Most of its data comes from `/v1` and `/api`, as a script's would."""

import hashlib
from functools import cache
from pathlib import Path
from typing import Annotated, Final

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response

from adapters.http.errors import json_response
from broker.inspect.scope import Scope
from gateway.admin.auth import AdminAuth
from gateway.admin.dashboard.login import login_routes
from gateway.admin.dashboard.peek import peek_queue, peek_stream
from gateway.admin.site import Site
from gateway.observe.history import COARSE_SECONDS, POINTS

_FOLDER: Final = Path(__file__).with_name("static")
_TYPES: Final = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_POLICY: Final = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS: Final = {"Content-Security-Policy": _POLICY, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}


def routes(site: Site, auth: AdminAuth) -> APIRouter:
    router = APIRouter(include_in_schema=False)
    router.include_router(_file_routes())
    router.include_router(login_routes(site, auth))

    @router.get("/dashboard/history", dependencies=[Depends(auth.monitor)])
    async def history(seconds: Annotated[int, Query(ge=1, le=COARSE_SECONDS * POINTS)]) -> Response:
        return json_response(site.sampler.past(seconds))

    @router.get("/dashboard/peek")
    async def peek_at_queue(
        scope: Annotated[Scope, Depends(auth.admin_scope)],
        queue: str,
        vhost: str = "/",
        offset: Annotated[int, Query(ge=0, le=1 << 53)] = 0,
        count: Annotated[int, Query(ge=1, le=100)] = 10,
    ) -> Response:
        return json_response(await peek_queue(site.broker, scope.who, vhost, queue, offset, count))

    @router.get("/dashboard/peek-stream")
    async def peek_at_stream(
        scope: Annotated[Scope, Depends(auth.admin_scope)],
        stream: str,
        vhost: str = "/",
        before: Annotated[int | None, Query(ge=1, le=1 << 53)] = None,
        count: Annotated[int, Query(ge=1, le=100)] = 10,
    ) -> Response:
        return json_response(await peek_stream(site.broker, scope.who, vhost, stream, before, count))

    return router


def _file_routes() -> APIRouter:
    """The dashboard's page, scripts and styles."""
    router = APIRouter()

    @router.api_route("/", methods=["GET", "HEAD"])
    async def page(request: Request) -> Response:
        return _serve(request, "index.html")

    @router.get("/dashboard/static/{name:path}")
    async def asset(request: Request, name: str) -> Response:
        return _serve(request, name)

    return router


def _serve(request: Request, name: str) -> Response:
    if name not in _files():
        raise HTTPException(404)
    content, tag = _files()[name]
    headers = {**_HEADERS, "ETag": tag}
    if tag in request.headers.get("if-none-match", ""):
        return Response(None, 304, headers)
    return Response(content, 200, headers, _TYPES[Path(name).suffix])


@cache
def _files() -> dict[str, tuple[bytes, str]]:
    """Read together, so that an upgrade on disk cannot mix two versions, and no request names a path on disk."""
    paths = [path for path in _FOLDER.rglob("*") if path.suffix in _TYPES]
    contents = {path.relative_to(_FOLDER).as_posix(): path.read_bytes() for path in paths}
    return {name: (content, f'"{hashlib.sha256(content).hexdigest()[:16]}"') for name, content in contents.items()}
