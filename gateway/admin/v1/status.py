"""`GET /v1/status`, acknowledging problems, pausing and resuming a link, and forgetting a site."""

import asyncio
import fnmatch
import logging
from contextlib import suppress
from typing import Annotated, Any, Final

from fastapi import APIRouter, Depends, Request, Response
from msgspec import Struct, to_builtins

from adapters.http.errors import Failure, json_response, shown
from broker.inspect.scope import Scope
from broker.model.identity import Identity
from gateway.admin.auth import AdminAuth
from gateway.admin.openapi import body_like
from gateway.admin.site import Site
from gateway.admin.v1.limited_status import within
from gateway.observe.health.links import link_view
from gateway.observe.health.problem import Problem
from gateway.routes.problems import did_you_mean

log = logging.getLogger("crossdock.links")

_COMMIT_SECONDS: Final = 10.0
_MOST_BYTES: Final = 64 << 10


class _Acknowledging(Struct, forbid_unknown_fields=True):
    ids: list[str]
    undo: bool = False


def routes(site: Site, gate: AdminAuth) -> APIRouter:
    router, health = APIRouter(tags=["status"]), site.health

    @router.get("/v1/status", summary="What is wrong, and all else of note")
    async def status(scope: Annotated[Scope, Depends(gate.monitor_scope)]) -> Response:
        verdict, known = health.judge(), health.acknowledgements.by_id
        content = to_builtins(verdict.seen, enc_hook=str)
        content["links"] = list(map(_with_from, content["links"]))
        problems = [problem.described() for problem in verdict.problems]
        acknowledged = [p.described() | {"by": known[p.id].user, "at": known[p.id].at} for p in verdict.acknowledged]
        first = {"site": verdict.seen.site, "healthy": verdict.is_healthy, "problems": problems}
        return json_response(within(scope, first | {"acknowledged": acknowledged} | content))

    @router.post(
        "/v1/problems/acknowledge",
        summary="Stop counting problems, until they get worse or come anew",
        description="Each of `ids` is a problem's `id`, or a glob. With `undo` they count again.",
        openapi_extra=body_like({"ids": ["link-down:NAME"], "undo": False}),
    )
    async def acknowledge(request: Request, who: Annotated[Identity, Depends(gate.admin)]) -> Response:
        wish = await site.traffic.read(request, _Acknowledging, _MOST_BYTES)
        verdict = health.judge()
        chosen = _chosen(wish.ids, verdict.acknowledged if wish.undo else verdict.problems + verdict.acknowledged)
        action = "counts again" if wish.undo else "is acknowledged"
        for problem in chosen:
            if wish.undo:
                health.acknowledgements.remove(problem.id)
            else:
                health.acknowledge(problem, who.user)
            by = f", at the word of the user {who.user!r}" if who.user else ""
            log.info("the problem %r %s%s: %r", problem.id, action, by, problem.text, extra={"user": who.user})
        return json_response({"problems": [problem.described() for problem in chosen], "stored": await _stored(site)})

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


async def _set_paused(site: Site, name: str, on: bool, scope: Scope) -> Response:
    who = scope.who
    if name not in site.links.by_name or not scope.has_all_of(site.links.by_name[name][0].shovel.vhost):
        scope.check_site()
        raise Failure(404, "not_found", f"this site has no link {shown(name)}{did_you_mean(name, site.links.by_name)}")
    site.links.set_paused(name, on)
    view, action = link_view(site.broker, site.links, name), "paused" if on else "resumed"
    fields = {"link": name, "event": f"link_{action}", "user": who.user}
    log.info("link %s was %s%s", name, action, f" by the user {who.user!r}" if who.user else "", extra=fields)
    return json_response(_with_from(to_builtins(view)) | {"stored": await _stored(site)})


async def _stored(site: Site) -> bool:
    """A store that takes no commit may be the very reason for the command, which holds without one."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_COMMIT_SECONDS):
            await site.broker.stored()
            return True
    return False


def _chosen(ids: list[str], problems: list[Problem]) -> list[Problem]:
    by_id = {problem.id: problem for problem in problems}
    chosen: dict[str, Problem] = {}
    for wanted in ids:
        found = [wanted] if wanted in by_id else fnmatch.filter(by_id, wanted)
        if not found:
            raise Failure(404, "not_found", f"there is no such problem as {shown(wanted)}{did_you_mean(wanted, by_id)}")
        chosen |= {id: by_id[id] for id in found}
    return list(chosen.values())


def _with_from(link: dict[str, Any]) -> dict[str, Any]:
    return {name.rstrip("_"): value for name, value in link.items()}
