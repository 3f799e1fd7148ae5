"""Logging in to the dashboard and out of it."""

from typing import Final

import msgspec
from fastapi import APIRouter, Request, Response

from adapters.http.errors import Failure, invalid, json_response
from broker.model.errors import Reason, Refused
from broker.model.identity import Credentials, Identity
from gateway.admin.auth import AdminAuth, NoLogin, check_monitor
from gateway.admin.site import Site
from gateway.auth.dashboard_sessions import LIFETIME_SECONDS, PROOF_HEADER

_ROUTE: Final = "/dashboard/session"
_MOST_BYTES: Final = 64 << 10
_TOO_LARGE: Final = f"a login may have at most {_MOST_BYTES} bytes"
_MALFORMED: Final = 'a login must be JSON: {"user": "…", "password": "…"}'
_PRIVATE: Final = {"Cache-Control": "no-store"}


class _Credentials(msgspec.Struct):
    user: str
    password: str


def login_routes(site: Site, auth: AdminAuth) -> APIRouter:
    router = APIRouter()
    sessions = site.sessions

    @router.get(_ROUTE)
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

    @router.post(_ROUTE)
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

    @router.delete(_ROUTE)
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
    try:
        return await site.broker.identify(Credentials(given.user or None, given.password.encode(), f"{host}:{port}"))
    except Refused as refused:
        if refused.reason is Reason.LOGIN:
            raise NoLogin(refused.text) from None
        raise
