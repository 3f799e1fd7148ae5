"""`GET /metrics`, for Prometheus."""

from typing import Final

from fastapi import APIRouter, Depends, Response

from gateway.admin.auth import AdminAuth
from gateway.admin.v1.backup import Backups
from gateway.node.site import Running
from gateway.observe.metrics.scrape import Scraper

_TEXT_FORMAT: Final = "text/plain; version=0.0.4; charset=utf-8"


def routes(site: Running, gate: AdminAuth) -> APIRouter:
    router = APIRouter(tags=["status"])

    @router.get("/metrics", summary="Metrics in Prometheus's text format", dependencies=[Depends(gate.monitor)])
    async def metrics() -> Response:
        sheet, sent_at = await site.shared(Scraper).scrape(), site.shared(Backups).last_sent_at
        sheet.add("backup_timestamp_seconds", "When a whole backup was last sent, if one was since the start.", sent_at)
        return Response(sheet.text(), media_type=_TEXT_FORMAT)

    return router
