"""What a node does with its ports while it waits for the store: it answers the probes, and nothing else."""

import asyncio
import functools
import sys
import typing
from collections.abc import Iterable

from fastapi import FastAPI
from fastapi.responses import JSONResponse

from adapters.http.server.server import HttpServer
from gateway.listeners.sockets import CannotListen, PendingListeners, bind, describe
from gateway.routes.model import Listener, Protocol


class StandbyPorts:
    """The ports of a node that waits for the store.

    It binds into `pending`, from where the site takes the sockets, so that no other node can get a port in between.
    """

    def __init__(self, pending: PendingListeners) -> None:
        self._listeners = pending.routes.listeners
        self._web = [listener for listener in self._listeners if listener.protocol is Protocol.HTTP]
        self._acceptors = pending.acceptors
        self._bound = pending.sockets
        self._servers: list[HttpServer] = []

    def take_all(self) -> str:
        """Which port another process holds, if any."""
        return self._bind(self._listeners)

    async def stand_by(self) -> None:
        """Clients are refused at once, so that they try their next address."""
        self._unbind(listener for listener in self._listeners if listener not in self._web)
        await self.answer_probes()

    async def answer_probes(self) -> None:
        if self._servers or self._bind(self._web):
            return
        for listener in self._web:
            self._servers.append(HttpServer(_probes(), self._acceptors.get(listener)))
            await self._servers[-1].start(self._bound[listener].dup())

    async def stop_answering(self) -> None:
        servers, self._servers = self._servers, []
        await asyncio.gather(*(server.close() for server in servers))

    def _bind(self, listeners: Iterable[Listener]) -> str:
        """All or none, or two nodes on one machine could each keep a port that the other needs."""
        new = [listener for listener in listeners if listener not in self._bound]
        for listener in new:
            try:
                self._bound[listener] = bind(listener)
            except CannotListen as error:
                self._unbind(new)
                if not error.is_taken:  # no wait would help
                    raise
                return describe(listener)
        return ""

    def _unbind(self, listeners: Iterable[Listener]) -> None:
        for listener in listeners:
            if listener in self._bound:
                self._bound.pop(listener).close()


def forget_earlier_routes() -> None:
    """The caches of FastAPI and `typing` hold on to handlers, and so to all the memory of a run that was deposed."""
    cache_type = type(functools.cache(len))
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "fastapi":
            for cache in [each for each in vars(module).values() if type(each) is cache_type]:
                cache.cache_clear()
    for clear in vars(typing)["_cleanups"]:  # it has no public way
        clear()


def _probes() -> FastAPI:
    app = FastAPI(docs_url=None, redoc_url=None, openapi_url=None)

    @app.get("/healthz")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/readyz")
    async def readiness() -> JSONResponse:
        return JSONResponse({"status": "standby"}, 503)

    @app.exception_handler(404)
    async def refuse(*_: object) -> JSONResponse:
        body = {"error": "this node is a standby; the site's active node serves", "code": "standby"}
        return JSONResponse(body, 503, {"Retry-After": "1", "Connection": "close"})

    return app
