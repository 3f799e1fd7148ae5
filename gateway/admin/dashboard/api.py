"""The routes of the dashboard. Most of its data comes from `/v1` and `/api`, as a script's would."""

import hashlib
from functools import cache
from pathlib import Path
from typing import Annotated, Final

import msgspec
from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response

from adapters.http.errors import Failure, invalid, json_response
from broker.inspect.scope import Scope
from broker.model.identity import Credentials, Identity
from gateway.admin.auth import AdminAuth, check_monitor, without_password_prompt
from gateway.admin.dashboard.peek import peek_queue, peek_stream
from gateway.admin.site import Site
from gateway.auth.dashboard_sessions import LIFETIME_SECONDS, PROOF_HEADER
from gateway.observe.history import COARSE_SECONDS, POINTS

_FOLDER: Final = Path(__file__).with_name("static")
_TYPES: Final = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_POLICY: Final = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS: Final = {"Content-Security-Policy": _POLICY, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}
_SESSION_ROUTE: Final = "/dashboard/session"
_MOST_BYTES: Final = 64 << 10
_TOO_LARGE: Final = f"a login may have at most {_MOST_BYTES} bytes"
_MALFORMED: Final = 'a login must be JSON: {"user": "…", "password": "…"}'
_PRIVATE: Final = {"Cache-Control": "no-store"}


def routes(site: Site, auth: AdminAuth) -> APIRouter:
    router = APIRouter(include_in_schema=False)
    router.include_router(_file_routes())
    router.include_router(_login_routes(site, auth))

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


class _Credentials(msgspec.Struct):
    user: str
    password: str


def _login_routes(site: Site, auth: AdminAuth) -> APIRouter:
    """Logging in to the dashboard and out of it."""
    router = APIRouter()
    sessions = site.sessions

    @router.get(_SESSION_ROUTE)
    async def describe(request: Request) -> Response:
        try:
            scope = await auth.monitor_scope(request)
        except Failure:
            scope = None
        who = scope.who if scope else None
        description = {
            "user": who and who.user,
            "role": who and ("admin" if who.may_administer else "monitor"),
            "is_limited": scope is not None and not scope.is_site_wide,
            "is_open": site.authenticator.is_open,
            "has_logged_in": sessions.find(request) is not None,
        }
        return json_response(description, headers=_PRIVATE)

    @router.post(_SESSION_ROUTE)
    async def log_in(request: Request) -> Response:
        _check_sender(request)
        if site.authenticator.is_open:
            raise invalid("this site needs no login")
        who = check_monitor(await _identify(site, request))
        sessions.end(request)
        cookie, proof = sessions.open(who)
        response = json_response({"proof": proof}, headers=_PRIVATE)
        # Behind a proxy that ends TLS, only the origin tells that the browser speaks it.
        is_secure = request.url.scheme == "https" or request.headers.get("origin", "").startswith("https:")
        response.set_cookie(
            sessions.cookie_name(request), cookie, LIFETIME_SECONDS, secure=is_secure, httponly=True, samesite="strict"
        )
        return response

    @router.delete(_SESSION_ROUTE)
    async def log_out(request: Request) -> Response:
        _check_sender(request)
        sessions.end(request)
        response = json_response({}, headers=_PRIVATE)
        response.delete_cookie(sessions.cookie_name(request))
        return response

    return router


def _check_sender(request: Request) -> None:
    if PROOF_HEADER not in request.headers:
        raise Failure(403, "denied", f"this is for the dashboard, which sends the header {PROOF_HEADER}")


async def _identify(site: Site, request: Request) -> Identity:
    try:
        given = await site.request_limits.read(request, _Credentials, _MOST_BYTES)
    except Failure as failure:  # its own text could quote the password
        raise Failure(failure.status, failure.code, _TOO_LARGE if failure.status == 413 else _MALFORMED) from None
    host, port = request.client or ("unknown", 0)
    with without_password_prompt():
        return await site.broker.identify(Credentials(given.user or None, given.password.encode(), f"{host}:{port}"))
