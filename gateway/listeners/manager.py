"""A site's open listeners, which a reload can add, change and take away."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from socket import socket
from typing import Final

from starlette.types import ASGIApp

from adapters.http.server.limits import Traffic
from adapters.http.server.server import HttpServer
from adapters.nats.server.server import NatsServer
from adapters.rabbit_stream.server import StreamServer
from adapters.transport import tcp
from adapters.transport.connection import Connection, Handler
from adapters.transport.connections import CloseReason, Connections
from adapters.transport.tls import TlsAcceptor
from gateway.listeners.run_file import RunFile, first_certificate
from gateway.listeners.sockets import bind, name_field, open_door, reload_certificate
from gateway.routes.model import Listener, Protocol, Routes

_FAREWELL: Final = "a reload has changed or removed this listener"

MakeApp = Callable[[Listener, Mapping[Protocol, tcp.Accept], Traffic], ASGIApp]  # builds what an HTTP listener serves


@dataclass(slots=True)
class PendingListeners:
    """New listeners, bound but not yet served."""

    routes: Routes
    sockets: dict[Listener, socket] = field(default_factory=dict)
    doors: dict[Listener, TlsAcceptor] = field(default_factory=dict)

    def bind_all(self) -> None:
        for listener in self.routes.listeners:
            self.sockets[listener] = bind(listener)

    def abandon(self) -> None:
        while self.sockets:
            self.sockets.popitem()[1].close()


class _Open:
    def __init__(
        self, connections: Connections, listener: Listener, listening: socket, door: TlsAcceptor | None
    ) -> None:
        self.listener = listener
        self.socket = listening
        self.door = door
        self._connections = connections
        self._plain: asyncio.Server | None = None
        self._web: tuple[HttpServer, Traffic] | None = None
        self.certificate = ""
        self._note_certificate()

    def reload_certificate(self) -> str:
        """Returns what was wrong, if anything."""
        fault = "" if self.door is None else reload_certificate(self.listener, self.door)
        if not fault:
            self._note_certificate()
        return fault

    async def start(self, servers: Mapping[Protocol, tcp.Server], make_app: MakeApp) -> None:
        listener, door = self.listener, self.door
        if listener.protocol is Protocol.HTTP:
            traffic = Traffic(self._connections)
            accepts = {protocol: partial(self._mark, server.accept) for protocol, server in servers.items()}
            self._web = HttpServer(make_app(listener, accepts, traffic), door), traffic
            await self._web[0].start(self.socket.dup())
            return
        server, greet = servers[listener.protocol], None
        accept: tcp.Accept = server.accept
        if door is not None and isinstance(server, NatsServer):
            greet = partial(server.greeting, tls_required=True, tls_verify=door.needs_certificate)
            accept = server.accept_greeted
        if isinstance(server, StreamServer):
            accept = partial(server.accept, advertised=listener.advertise)
        marking = partial(self._mark, accept, vhost=listener.vhost)
        self._plain = await tcp.serve(self.socket.dup(), self._connections, marking, door, greet)

    def stop_accepting(self) -> None:
        if self._plain is not None:
            self._plain.close()
        if self._web is not None:
            self._web[0].stop_accepting()
        if self.door is not None:
            self.door.close()
        self.socket.close()

    async def dismiss_clients(self) -> None:
        """What they have sent is confirmed first, or they would send it again."""
        connections = [
            connection
            for connection in self._connections.all
            if isinstance(connection, Connection) and connection.listener is self
        ]
        dismissed = asyncio.Event()
        for connection in connections:
            if not connection.is_closed:
                connection.wind_down()
                connection.hold(dismissed.wait())
        if self._web is not None:
            self._web[1].expel(CloseReason.DISMISSED)
        try:
            await self._connections.wait_for_last_commit()
            for connection in connections:
                connection.expel(CloseReason.DISMISSED, _FAREWELL)
        finally:
            dismissed.set()
        await self.close()

    async def close(self) -> None:
        if self._web is not None:
            await self._web[0].close()

    def _note_certificate(self) -> None:
        if self.listener.tls is not None:
            with suppress(OSError):
                self.certificate = first_certificate(self.listener.tls.cert)

    def _mark(self, accept: tcp.Accept, connection: Connection, vhost: str) -> Handler:
        connection.listener = self
        return accept(connection, vhost)


class Listeners:
    def __init__(
        self, connections: Connections, servers: Mapping[Protocol, tcp.Server], make_app: MakeApp, route_file: Path
    ) -> None:
        self._connections = connections
        self._servers = servers
        self._make_app = make_app
        self._open: dict[Listener, _Open] = {}
        self._former: list[_Open] = []
        self._dismissing: set[asyncio.Task[None]] = set()
        self._run_file = RunFile(route_file)

    def prepare(self, routes: Routes) -> PendingListeners:
        """Raises BadCertificate or CannotListen, and then changes nothing."""
        pending = PendingListeners(routes)
        leaving = [each for each in self._open.values() if each.listener not in routes.listeners]
        try:
            for listener in routes.listeners:
                if listener not in self._open:
                    if listener.tls is not None:
                        pending.doors[listener] = open_door(listener, routes)
                    pending.sockets[listener] = _take_over(listener, leaving)
        except BaseException:
            pending.abandon()
            raise
        return pending

    async def switch(self, pending: PendingListeners) -> None:
        """The clients of those that go stay until `dismiss_former`."""
        leaving = self._open.keys() - pending.routes.listeners
        for listener in leaving:
            self._former.append(self._open.pop(listener))
            self._former[-1].stop_accepting()
        for each in self._open.values():
            if each.door is not None:
                each.door.name_field = name_field(pending.routes)
        while pending.sockets:
            listener, listening = pending.sockets.popitem()
            self._open[listener] = _Open(self._connections, listener, listening, pending.doors.get(listener))
            await self._open[listener].start(self._servers, self._make_app)
        self._open = {listener: self._open[listener] for listener in pending.routes.listeners}
        self._announce()

    def dismiss_former(self) -> None:
        """It does not wait, since the request for the reload may be among them."""
        while self._former:
            task = asyncio.create_task(self._former.pop().dismiss_clients())
            self._dismissing.add(task)
            task.add_done_callback(self._dismissing.discard)

    def reload_certificates(self, routes: Routes) -> list[str]:
        """Returns what was wrong with any."""
        faults = [self._open[listener].reload_certificate() for listener in routes.listeners if listener in self._open]
        self._announce()
        return list(filter(None, faults))

    def stop_accepting(self) -> None:
        """HTTP goes on, so that other sites can finish and requests get an answer."""
        self._run_file.close()
        for each in self._open.values():
            if each.listener.protocol is not Protocol.HTTP:
                each.stop_accepting()

    async def close(self) -> None:
        for each in self._open.values():
            each.stop_accepting()
        await asyncio.gather(*(each.close() for each in [*self._open.values(), *self._former]), *self._dismissing)

    def _announce(self) -> None:
        self._run_file.announce({listener: each.certificate for listener, each in self._open.items()})


def _take_over(listener: Listener, leaving: list[_Open]) -> socket:
    """A port that the site holds already is never let go of, so no client is refused and no other program gets it."""
    on_port = [each for each in leaving if each.listener.port == listener.port]
    same = next((each for each in on_port if each.listener.host == listener.host), None)
    return bind(listener, [each.socket for each in on_port]) if same is None else same.socket.dup()
