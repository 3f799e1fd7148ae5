"""A site's status and metrics, acknowledging problems, pausing and resuming a link, and forgetting a site."""

import asyncio
import fnmatch
import logging
import sys
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from typing import Annotated, Any, Final

from fastapi import APIRouter, Depends, Request, Response
from msgspec import Struct, to_builtins

from adapters.http.errors import Failure, json_response, shown
from broker.api import Broker
from broker.inspect.scope import Scope
from broker.inspect.turns import VIEWED, gathered
from broker.model.identity import Identity
from gateway.admin.auth import AdminAuth
from gateway.admin.docs import body_like
from gateway.admin.site import Site
from gateway.links.status import LinkStatus, SiteStatus
from gateway.observe.health.overview import link_view, site_totals
from gateway.observe.health.problem import ERROR, Problem, Subject
from gateway.routes.problems import did_you_mean

log = logging.getLogger("crossdock.links")

_COMMIT_SECONDS: Final = 10.0
_METRICS_TYPE: Final = "text/plain; version=0.0.4; charset=utf-8"
_MOST_BYTES: Final = 64 << 10
# Fields of the status that tell whether the site works, and name nothing in a vhost. A limited admin sees these.
_OF_THE_MACHINE: Final = ("site", "version", "uptime_seconds", "healthy", "store")


class _Acknowledging(Struct, forbid_unknown_fields=True):
    ids: list[str]
    undo: bool = False


def routes(site: Site, auth: AdminAuth) -> APIRouter:
    router, health = APIRouter(tags=["status"]), site.health
    broker, links, monitor = site.broker, site.links, [Depends(auth.monitor)]

    @router.get("/v1/links", summary="The state of each link in the route file")
    async def list_links(scope: Annotated[Scope, Depends(auth.monitor_scope)]) -> list[LinkStatus]:
        seen = {name for name, flows in links.by_name.items() if scope.has_all_of(flows[0].shovel.vhost)}
        return [each for each in await gathered(links.statuses(), VIEWED) if each.name in seen]

    @router.get("/v1/sites", summary="Every site that has linked in", dependencies=monitor)
    async def list_sites() -> list[SiteStatus]:
        return links.sites()

    @router.get("/v1/drops", summary="Messages let go of since the start, by cause", dependencies=monitor)
    async def count_drops() -> dict[str, int]:
        return dict(broker.drops.by_cause)

    @router.get("/v1/status", summary="What is wrong, and all else of note")
    async def status(scope: Annotated[Scope, Depends(auth.monitor_scope)]) -> Response:
        report = await health.judge()
        known = health.acknowledgements.by_id
        acknowledged = [p.described() | {"by": known[p.id].user, "at": known[p.id].at} for p in report.acknowledged]
        problems = await gathered(map(Problem.described, report.problems), VIEWED)
        content = to_builtins(replace(report.seen, links=[]), enc_hook=str)
        content["links"] = await gathered((_with_from(to_builtins(link)) for link in report.seen.links), VIEWED)
        first = {"site": report.seen.site, "healthy": report.is_healthy, "problems": problems}
        return json_response(await _within(broker, scope, first | {"acknowledged": acknowledged} | content))

    @router.post(
        "/v1/problems/acknowledge",
        summary="Stop counting problems, until they get worse or come anew",
        description="Each of `ids` is a problem's `id`, or a glob. With `undo` they count again.",
        openapi_extra=body_like({"ids": ["link-down:NAME"], "undo": False}),
    )
    async def acknowledge(request: Request, who: Annotated[Identity, Depends(auth.admin)]) -> Response:
        asked = await site.request_limits.read(request, _Acknowledging, _MOST_BYTES)
        report = await health.judge()
        chosen = _chosen(asked.ids, report.acknowledged if asked.undo else report.problems + report.acknowledged)
        action = "counts again" if asked.undo else "is acknowledged"
        for problem in chosen:
            if asked.undo:
                health.acknowledgements.remove(problem.id)
            else:
                health.acknowledge(problem, who.user)
            by = f", at the word of the user {who.user!r}" if who.user else ""
            log.info("the problem %r %s%s: %r", problem.id, action, by, problem.text, extra={"user": who.user})
        return json_response({"problems": [problem.described() for problem in chosen], "stored": await _stored(site)})

    @router.post("/v1/links/{name:path}/pause", summary="Stop a link's messages. Its backlog goes on collecting.")
    async def pause(name: str, scope: Annotated[Scope, Depends(auth.admin_scope)]) -> Response:
        return await _set_paused(site, name, True, scope)

    @router.post("/v1/links/{name:path}/resume", summary="Let a paused link go on")
    async def resume(name: str, scope: Annotated[Scope, Depends(auth.admin_scope)]) -> Response:
        return await _set_paused(site, name, False, scope)

    @router.post("/v1/sites/{name:path}/forget", summary="Stop waiting for a site that is gone for good")
    async def forget(name: str, who: Annotated[Identity, Depends(auth.admin)]) -> Response:
        known = {other.name: other for other in site.links.sites()}
        if name not in known:
            raise Failure(404, "not_found", f"no site {shown(name)} has linked in{did_you_mean(name, known)}")
        if known[name].connected:
            raise Failure(409, "precondition", f"site {name} is connected; stop it, or remove its user")
        site.links.forget(name)
        log.info("site %s was forgotten%s", name, f" by the user {who.user!r}" if who.user else "")
        await site.broker.stored()
        return json_response({"name": name})

    @router.get("/metrics", summary="Metrics in Prometheus's text format", dependencies=monitor)
    async def metrics() -> Response:
        # Only a site that is scraped loads Prometheus's client, and in a thread, so that no client waits for that.
        if "gateway.observe.metrics" not in sys.modules:
            await asyncio.to_thread(import_module, "gateway.observe.metrics")
        from gateway.observe.metrics import scrape

        return Response(await scrape(broker, health, site.queue_counts, site.last_backup_at), media_type=_METRICS_TYPE)

    return router


async def _set_paused(site: Site, name: str, on: bool, scope: Scope) -> Response:
    who = scope.who
    if name not in site.links.by_name or not scope.has_all_of(site.links.by_name[name][0].shovel.vhost):
        scope.check_site()
        raise Failure(404, "not_found", f"this site has no link {shown(name)}{did_you_mean(name, site.links.by_name)}")
    site.links.set_paused(name, on)
    view, action = link_view(site.broker, site.links, name, site.links.by_name[name]), "paused" if on else "resumed"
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


async def _within(broker: Broker, scope: Scope, status: dict[str, Any]) -> dict[str, Any]:
    """A site's status, cut down to what a limited admin may see."""
    if scope.is_site_wide:
        return status
    links = [link for link in status["links"] if scope.has_all_of(link["vhost"])]
    # A field that is not named below is emptied, so that a new one shows nothing by mistake.
    emptied = {name: type(value)() if isinstance(value, list | dict) else None for name, value in status.items()}
    return emptied | {
        **{name: status[name] for name in _OF_THE_MACHINE},
        "problems": _problems(scope, status["problems"], {link["name"] for link in links}),
        "flow": status["flow"] | {"held_back": {}},
        "links": links,
        "streams": [each for each in status["streams"] if scope.has_queue(each["vhost"], each["name"])],
        "dead_letters": [each for each in status["dead_letters"] if scope.has_queue(each["vhost"], each["queue"])],
        "route_file": status["route_file"] | {"errors": []},
        "totals": site_totals(broker, await scope.totals()),
    }


def _problems(scope: Scope, every: list[dict[str, Any]], links: set[str]) -> list[dict[str, Any]]:
    """The others are only counted, so that the site does not look healthy while something is wrong."""
    own: list[dict[str, Any]] = []
    others: list[dict[str, Any]] = []
    for problem in every:
        kind, name = problem["kind"], problem["name"]
        is_own_queue = kind in ("parked", "stream") and scope.has_queue(problem["vhost"], name)
        (own if is_own_queue or (kind == "link" and name in links) else others).append(problem)
    if others:
        text, advice = f"further problems: {len(others)}", "a monitor or an admin of the whole site can see them"
        own.append(Problem(others[0]["severity"], "elsewhere", Subject("elsewhere"), text, advice).described())
    return sorted(own, key=lambda problem: problem["severity"] != ERROR)
