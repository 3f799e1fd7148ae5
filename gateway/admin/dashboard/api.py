"""The routes of the dashboard. Most of its data comes from `/v1` and `/api`, as a script's would."""

import hashlib
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Annotated, Final

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from msgspec import Struct
from msgspec.structs import replace

from adapters.http.convert import to_delivery
from adapters.http.errors import Failure, invalid, json_response, shown
from adapters.http.messages import Delivery
from adapters.transport.text import id_text
from broker.inspect import views
from broker.inspect.scope import Scope
from broker.model.identity import Credentials, Identity, Right
from broker.model.message import Message
from broker.model.trace import traced_id
from gateway.admin.auth import AdminAuth, check_monitor, without_password_prompt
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
BODY_BYTES: Final = 64 << 10
_LONGEST_CHARACTER: Final = 4


def routes(site: Site, auth: AdminAuth) -> APIRouter:
    router, broker, sessions = APIRouter(include_in_schema=False), site.broker, site.sessions

    @router.api_route("/", methods=["GET", "HEAD"])
    async def page(request: Request) -> Response:
        return _serve(request, "index.html")

    @router.get("/dashboard/static/{name:path}")
    async def asset(request: Request, name: str) -> Response:
        return _serve(request, name)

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
        """Shows messages of a queue. It takes none, and marks none as redelivered."""
        with closing(broker.connect(scope.who, vhost)) as session:
            session.check_queue(Right.READ, queue)
        view = views.queue(broker, vhost, queue)
        if view is None:
            raise Failure(404, "not_found", f"no queue {shown(queue)} in vhost {shown(vhost)}")
        entries = await views.peek(broker, view, offset, count)
        now, store = broker.clock.now(), broker.store_id
        messages = [_describe(e.message, traced_id(e.message, e.serial, store), now - e.stamp) for e in entries]
        return json_response({"waiting": view.ready, "messages": messages})

    @router.get("/dashboard/peek-stream")
    async def peek_at_stream(
        scope: Annotated[Scope, Depends(auth.admin_scope)],
        stream: str,
        vhost: str = "/",
        before: Annotated[int | None, Query(ge=1, le=1 << 53)] = None,
        count: Annotated[int, Query(ge=1, le=100)] = 10,
    ) -> Response:
        """Shows messages of a stream, the newest first."""
        with closing(broker.connect(scope.who, vhost)) as session:
            opened = session.streams.open(stream)
        messages: list[Peeked] = []
        sequence = await opened.newest_before(before or opened.last + 1)
        while sequence and len(messages) < count:
            # One at a time, so that only one whole body is held. Retention may have taken it meanwhile.
            if entry := await opened.get(sequence):
                age_ms = (broker.clock.wall_us() - entry.time_us) // 1000
                messages.append(_describe(entry.message, entry.message.id or entry.message.minted, age_ms))
                messages[-1].message.sequence = sequence
            sequence = await opened.newest_before(sequence)
        return json_response({"held": opened.count, "messages": messages, "has_older": sequence > 0})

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


class _Credentials(Struct):
    user: str
    password: str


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


class Peeked(Struct):
    """A message as the dashboard shows it."""

    id: str  # to trace it by; a stream's message may have none
    size: int
    is_cut: bool  # the message has only the start of its body
    age_seconds: float
    message: Delivery


def _describe(whole: Message, name: bytes, age_ms: int) -> Peeked:
    return Peeked(
        id=id_text(name),
        size=len(whole.body),
        is_cut=len(whole.body) > BODY_BYTES,
        age_seconds=max(age_ms, 0) / 1000,
        message=to_delivery(replace(whole, body=_start_of(whole.body))),
    )


def _start_of(body: bytes) -> bytes:
    """Text is cut between characters, so that it stays text."""
    if len(body) <= BODY_BYTES:
        return body
    ends = range(BODY_BYTES, BODY_BYTES - _LONGEST_CHARACTER, -1)
    return body[: next((end for end in ends if body[end] & 0xC0 != 0x80), BODY_BYTES)]
