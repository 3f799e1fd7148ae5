"""`GET /v1/trace/ID`."""

from datetime import UTC, datetime
from heapq import merge
from typing import Annotated, Any, Final
from urllib.parse import unquote_to_bytes

from fastapi import APIRouter, Depends, Request, Response
from msgspec import structs, to_builtins

from adapters.http.errors import invalid, json_response
from adapters.http.urls import QueryOptions
from adapters.site.frames import LONGEST_PATIENCE_MS
from adapters.transport.text import bytes_text, id_bytes, id_text
from broker.api import TraceScope
from broker.inspect import views
from broker.inspect.scope import OutOfScope, Scope
from broker.model.trace import ANSWERED, Event, SiteTrace
from gateway.admin.auth import AdminAuth
from gateway.admin.docs import options
from gateway.admin.site import Site

_LONGEST_ID: Final = 4096


def routes(site: Site, auth: AdminAuth) -> APIRouter:
    router = APIRouter(tags=["trace"])

    @router.get(
        "/v1/trace/{id:path}",
        summary="What happened to a recent message, here and at linked sites",
        openapi_extra=options(timeout="Seconds to wait for other sites; 5 by default"),
    )
    async def trace(id: str, request: Request, scope: Annotated[Scope, Depends(auth.monitor_scope)]) -> Response:
        seconds = QueryOptions(request, ("timeout",)).seconds("timeout", 5, 0.1, LONGEST_PATIENCE_MS / 1000)
        # As it was sent: `id` is decoded already, and has lost bytes that are not UTF-8.
        wanted = id_bytes(bytes_text(unquote_to_bytes(request.scope["raw_path"].removeprefix(b"/v1/trace/"))))
        if not 0 < len(wanted) <= _LONGEST_ID:
            raise invalid(f"an id has from 1 to {_LONGEST_ID} bytes")
        trace_queries = site.links.server.known_peers.trace_queries
        if scope.is_site_wide:
            own, *others = await trace_queries.trace(wanted, TraceScope(), seconds)
        elif vhosts := frozenset(filter(scope.has_all_of, views.vhosts(site.broker))):
            own, others = await trace_queries.trace_here(wanted, TraceScope(vhosts), scope.who.user), []
        else:
            raise OutOfScope(f"a trace needs every right in a vhost, and the admin {scope.who.user!r} has fewer")
        parts = [own, *sorted(others, key=lambda part: (len(part.via), part.site))]
        return json_response(
            {
                "id": id_text(wanted),
                "found": any(part.events for part in parts),
                "complete": all(part.state == ANSWERED for part in parts),
                "events": [_event(name, event) for name, event in _in_order(parts)],
                "sites": list(map(_site, parts)),
            }
        )

    return router


def _in_order(parts: list[SiteTrace]) -> list[tuple[str, Event]]:
    """By time, keeping each site's own order. Within a millisecond, the site that had the message first goes first."""

    def start(part: SiteTrace) -> tuple[int, bool]:
        return part.events[0].at, bool(part.events[0].peer)

    told = sorted([part for part in parts if part.events], key=start)
    return list(merge(*([(each.site, event) for event in each.events] for each in told), key=lambda item: item[1].at))


def _event(site: str, event: Event) -> dict[str, Any]:
    fields: dict[str, Any] = to_builtins(event)
    return {"at": None, "site": site} | fields | {"at": _time(event.at)}


def _site(part: SiteTrace) -> dict[str, Any]:
    fields = structs.asdict(part) | {"since": None if part.since is None else _time(part.since)}
    del fields["events"]
    return fields


def _time(ms: int) -> str:
    return f"{datetime.fromtimestamp(ms // 1000, UTC):%Y-%m-%dT%H:%M:%S}.{ms % 1000:03}Z"
