"""The routes by which an operator plans and applies a route file, and prunes what it left behind."""

import asyncio
import logging
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Final

from fastapi import APIRouter, Depends, Request
from msgspec import Struct

from adapters.http.errors import Failure, decode_json
from broker.model.identity import Identity
from gateway.admin.auth import AdminAuth
from gateway.admin.docs import body_like
from gateway.admin.site import Site
from gateway.reload.declare import Leftover
from gateway.reload.plan import Plan
from gateway.reload.snapshot import Outline

log = logging.getLogger("crossdock.reload")

_MOST_BYTES: Final = 64 << 20


@dataclass(frozen=True, slots=True)
class RouteFileState:
    file: str
    applied_at: datetime
    errors: list[str]
    warnings: list[str]
    leftovers: list[Leftover]


@dataclass(frozen=True, slots=True)
class Pruned:
    deleted: list[Leftover]
    kept: list[Leftover]


class _Agreed(Struct):
    """A leftover as the operator was shown it."""

    vhost: str
    kind: str
    name: str
    messages: int


def routes(site: Site, auth: AdminAuth) -> APIRouter:
    router, admins = APIRouter(tags=["route file"]), [Depends(auth.admin)]

    @router.get(
        "/v1/routes", summary="The route file's errors, and what has left it", dependencies=[Depends(auth.monitor)]
    )
    async def route_file() -> RouteFileState:
        file, warnings = site.applied.file, list(map(str, site.routes.warnings))
        applied_at = datetime.fromtimestamp(file.applied_at, UTC)
        leftovers = await site.leftovers.find()
        return RouteFileState(str(file.path.absolute()), applied_at, list(file.errors), warnings, leftovers)

    @router.post("/v1/reload", summary="Apply the route file, or answer 422 with `errors`", dependencies=admins)
    async def reload() -> Plan:
        outcome = await asyncio.shield(site.reloader.request())
        if outcome.errors:
            text = "the route file is refused, and the routes from before go on"
            raise Failure(422, "route_file", text, errors=outcome.errors, warnings=outcome.warnings)
        return outcome

    @router.post(
        "/v1/plan",
        summary="What a reload would do",
        description="With no body it is about the site's own file. `crossdock plan FILE` sends an outline of another.",
        dependencies=admins,
    )
    async def preview(request: Request) -> Plan:
        async with site.request_limits.body(request, _MOST_BYTES) as body:
            other = decode_json(body, Outline) if body else None
        return await site.reloader.preview(other)

    @router.post(
        "/v1/prune",
        summary="Delete leftovers",
        description="The body lists them as /v1/routes gave them. One that has gained messages since is kept.",
        openapi_extra=body_like([{"vhost": "/", "kind": "queue", "name": "NAME", "messages": 0}]),
    )
    async def prune(request: Request, who: Annotated[Identity, Depends(auth.admin)]) -> Pruned:
        listed = await site.request_limits.read(request, list[_Agreed], _MOST_BYTES)
        agreed = {(each.vhost, each.kind, each.name): each.messages for each in listed}
        leftovers, deleted = site.leftovers, []
        # Deleting a queue can free the exchange that it was bound to.
        while doomed := [
            each
            for each in filter(None, map(leftovers.as_it_is, await leftovers.find()))
            if not each.in_use and each.messages <= agreed.get((each.vhost, each.kind, each.name), -1)
        ]:
            leftovers.delete(doomed)
            deleted += doomed
        by = f"the user {who.user!r}" if who.user else "an operator"
        for each in deleted:
            what = f"{each.kind} {each.name!r} in vhost {each.vhost!r}"
            log.warning("%s pruned %s; messages in it: %d", by, what, each.messages, extra={"user": who.user})
        await site.broker.stored()
        return Pruned(deleted, await leftovers.find())

    return router
