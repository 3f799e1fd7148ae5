"""`GET /metrics`, for Prometheus."""

from typing import Final

from fastapi import APIRouter, Depends, Response

from gateway.admin.auth import AdminAuth
from gateway.admin.site import Site
from gateway.observe.metrics import scrape

_TEXT_FORMAT: Final = "text/plain; version=0.0.4; charset=utf-8"


def routes(site: Site, auth: AdminAuth) -> APIRouter:
    router = APIRouter(tags=["status"])

    @router.get("/metrics", summary="Metrics in Prometheus's text format", dependencies=[Depends(auth.monitor)])
    async def metrics() -> Response:
        sheet, sent_at = await scrape(site.broker, site.health, site.queue_counts), site.backups.last_sent_at
        sheet.add("backup_timestamp_seconds", "When a whole backup was last sent, if one was since the start.", sent_at)
        return Response(sheet.text(), media_type=_TEXT_FORMAT)

    return router
