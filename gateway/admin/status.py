"""`GET /v1/status`, pausing and resuming a link, and forgetting a site."""

import asyncio
import logging
from contextlib import suppress
from typing import Annotated, Any, Final

from fastapi import APIRouter, Depends, Response
from msgspec import to_builtins

from adapters.http.errors import Failure, json_response, shown
from broker.access import Identity
from broker.scope import Scope
from gateway.admin.gate import Gate
from gateway.admin.limited_status import within
from gateway.health.links import link_view
from gateway.health.overview import overview
from gateway.health.problems import ERROR, problems_in
from gateway.routes.problems import did_you_mean
from gateway.running import Running

log = logging.getLogger("crossdock.links")

_COMMIT_SECONDS: Final = 10.0


def routes(site: Running, gate: Gate) -> APIRouter:
    router = APIRouter(tags=["status"])

    @router.get(
        "/v1/status",
        summary="What is wrong, and all else of note",
    )
    async def status(scope: Annotated[Scope, Depends(gate.monitor_scope)]) -> Response:
        seen = overview(site)
        problems = problems_in(seen, site.broker.clock.wall() / 1000)
        content = to_builtins(seen, enc_hook=str)
        content["links"] = list(map(_with_from, content["links"]))
        is_healthy = all(problem.severity != ERROR for problem in problems)
        return json_response(within(scope, {"site": seen.site, "healthy": is_healthy, "problems": problems} | content))

    @router.post("/v1/links/{name:path}/pause", summary="Stop a link's messages. Its backlog goes on collecting.")
    async def pause(name: str, scope: Annotated[Scope, Depends(gate.admin_scope)]) -> Response:
        return await _set_paused(site, name, True, scope)

    @router.post("/v1/links/{name:path}/resume", summary="Let a paused link go on")
    async def resume(name: str, scope: Annotated[Scope, Depends(gate.admin_scope)]) -> Response:
        return await _set_paused(site, name, False, scope)

    @router.post("/v1/sites/{name:path}/forget", summary="Stop waiting for a site that is gone for good")
    async def forget(name: str, who: Annotated[Identity, Depends(gate.admin)]) -> Response:
        known = {other.name: other for other in site.links.sites()}
        if name not in known:
            raise Failure(404, "not_found", f"no site {shown(name)} has linked in{did_you_mean(name, known)}")
        if known[name].connected:
            raise Failure(409, "precondition", f"site {name} is connected; stop it, or remove its user")
        site.links.forget(name)
        log.info("site %s was forgotten%s", name, f" by the user {who.user!r}" if who.user else "")
        await site.broker.stored()
        return json_response({"name": name})

    return router


async def _set_paused(site: Running, name: str, on: bool, scope: Scope) -> Response:
    who = scope.who
    if name not in site.links.by_name or not scope.has_all_of(site.links.by_name[name][0].shovel.vhost):
        scope.check_site()
        raise Failure(404, "not_found", f"this site has no link {shown(name)}{did_you_mean(name, site.links.by_name)}")
    site.links.set_paused(name, on)
    view, action = link_view(site, name), "paused" if on else "resumed"
    fields = {"link": name, "event": f"link_{action}", "user": who.user}
    log.info("link %s was %s%s", name, action, f" by the user {who.user!r}" if who.user else "", extra=fields)
    # A store that takes no commit may be the very reason to pause, and the pause holds without one.
    is_stored = False
    with suppress(TimeoutError):
        async with asyncio.timeout(_COMMIT_SECONDS):
            await site.broker.stored()
            is_stored = True
    return json_response(_with_from(to_builtins(view)) | {"stored": is_stored})


def _with_from(link: dict[str, Any]) -> dict[str, Any]:
    return {name.rstrip("_"): value for name, value in link.items()}
