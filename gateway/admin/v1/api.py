"""The operator's HTTP routes, and the probes."""

from typing import Annotated

from fastapi import APIRouter, Depends, Response

from broker.api import Broker
from broker.inspect.scope import Scope
from gateway.admin.auth import AdminAuth
from gateway.admin.site import Site
from gateway.links.peer_status import SiteStatus
from gateway.links.status import LinkStatus


def routes(site: Site, gate: AdminAuth) -> APIRouter:
    router = APIRouter(tags=["status"])
    broker, links, monitor = site.broker, site.links, [Depends(gate.monitor)]

    @router.get("/v1/links", summary="The state of each link in the route file")
    async def list_links(scope: Annotated[Scope, Depends(gate.monitor_scope)]) -> list[LinkStatus]:
        return [each for each in links.statuses() if scope.has_all_of(links.by_name[each.name][0].shovel.vhost)]

    @router.get("/v1/sites", summary="Every site that has linked in", dependencies=monitor)
    async def list_sites() -> list[SiteStatus]:
        return links.sites()

    @router.get("/v1/drops", summary="Messages let go of since the start, by cause", dependencies=monitor)
    async def count_drops() -> dict[str, int]:
        return dict(broker.drops.by_cause)

    return router


def probe_routes(broker: Broker) -> APIRouter:
    router = APIRouter(tags=["probes"])

    # With a response model, FastAPI would load the whole of pydantic.v1 at every start.
    @router.get("/healthz", summary="200 while the process runs", response_model=None)
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @router.get("/readyz", summary="200 while the site serves, 503 once its store has failed", response_model=None)
    async def readiness(response: Response) -> dict[str, str]:
        if broker.failure.done():
            response.status_code = 503
            return {"status": "stopping"}
        # A blocked site stays ready: taking it out of service would also cut off the consumers that can unblock it.
        return {"status": "ready", "blocked": broker.backpressure.blocked}

    return router
