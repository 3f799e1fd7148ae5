"""`GET /v1/backup`: the store as it was at one moment, streamed while the site goes on."""

import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Depends
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from adapters.http.errors import Failure
from broker.model.identity import Identity
from broker.store import StoreError
from gateway.admin.auth import AdminAuth
from gateway.admin.site import Site
from gateway.backups import formats

log = logging.getLogger("crossdock.backup")


async def _stream(site: Site, user: str) -> AsyncGenerator[bytes]:
    writer, error = formats.Writer(), ""
    yield formats.OPENING
    snapshot = site.broker.snapshot()
    try:
        async with aclosing(snapshot.slices()) as slices:
            async for changes in slices:
                yield writer.rows(changes)
    except StoreError as failure:
        error = str(failure)
        log.warning("a backup failed: %s", error, extra={"user": user})
    now = datetime.now(UTC)
    if not error:
        site.last_backup_at = now.timestamp()
        log.info("a backup was sent%s", f" to the user {user!r}" if user else "", extra={"user": user})
    yield writer.close(site.broker.site, now.strftime("%Y-%m-%dT%H:%M:%SZ"), error)


class _Download(StreamingResponse):
    def __init__(self, site: Site, user: str) -> None:
        self._site = site
        self._stream = _stream(site, user)
        super().__init__(self._stream, media_type=formats.MEDIA_TYPE, headers={"Cache-Control": "no-store"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._site.is_backing_up:
            busy = Failure(409, "busy", "another backup of this site is under way; wait for it to end")
            return await busy.response()(scope, receive, send)
        self._site.is_backing_up = True
        try:
            async with aclosing(self._stream):  # starlette leaves it open when the client goes
                await super().__call__(scope, receive, send)
        finally:
            self._site.is_backing_up = False


def routes(site: Site, auth: AdminAuth) -> APIRouter:
    router = APIRouter(tags=["backup"])

    @router.get("/v1/backup", summary="A snapshot of the store, in the form that `crossdock backup` reads")
    async def back_up(who: Annotated[Identity, Depends(auth.admin)]) -> StreamingResponse:
        return _Download(site, who.user)

    return router
