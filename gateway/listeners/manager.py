"""A site's open listeners, which a reload can add, change and take away, and the protocols' servers behind them."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from socket import socket
from typing import TYPE_CHECKING, Final

from adapters.amqp.server.server import AmqpServer
from adapters.amqp10.server import Amqp10Server
from adapters.mqtt.server.server import MqttServer
from adapters.nats.server.server import NatsServer
from adapters.rabbit_stream.server import StreamServer
from adapters.stomp.server.server import StompServer
from adapters.transport import tcp
from adapters.transport.certificates import BadCertificate
from adapters.transport.connection import Connection, Handler
from adapters.transport.connections import CloseReason, Connections
from adapters.transport.tls import TlsAcceptor
from broker.api import Broker
from gateway.listeners.run_file import RunFile, first_certificate
from gateway.listeners.sockets import PendingListeners, bind, describe, name_field, tls_acceptor, warn_if_expired
from gateway.routes.model import Listener, Protocol, Routes

if TYPE_CHECKING:
    from adapters.http.server.limits import RequestLimits
    from adapters.http.server.server import HttpServer

log = logging.getLogger("crossdock.tls")

_FAREWELL: Final = "a reload has changed or removed this listener"

# Builds the server of an HTTP listener. It is handed in, so that only a site with such a listener loads FastAPI.
MakeWeb = Callable[[Listener, Mapping[Protocol, tcp.Accept], TlsAcceptor | None], "tuple[HttpServer, RequestLimits]"]


def make_servers(broker: Broker) -> dict[Protocol, tcp.Server]:
    """Every server, listened for or not: each decodes the messages and keeps the sessions that its clients left."""
    return {
        Protocol.AMQP: Amqp10Server(broker, AmqpServer(broker)),
        Protocol.MQTT: MqttServer(broker),
        Protocol.STOMP: StompServer(broker),
        Protocol.NATS: NatsServer(broker),
        Protocol.STREAM: StreamServer(broker),
    }


class _OpenListener:
    """One listener that is being served."""

    def __init__(
        self, connections: Connections, listener: Listener, listening: socket, acceptor: TlsAcceptor | None
    ) -> None:
        self.listener = listener
        self.socket = listening
        self.acceptor = acceptor
        self._connections = connections
        self._plain: asyncio.Server | None = None
        self._web: tuple[HttpServer, RequestLimits] | None = None
        self.certificate = ""
        self._remember_certificate()

    def reload_certificate(self) -> str:
        """Returns what was wrong, if anything."""
        if self.acceptor is None:
            return ""
        try:
            self.acceptor.reload()
        except BadCertificate as error:
            return f"{describe(self.listener)} keeps its old certificate: {error}"
        log.info("%s has read its certificate again", describe(self.listener))
        warn_if_expired(self.listener)
        self._remember_certificate()
        return ""

    async def start(self, servers: Mapping[Protocol, tcp.Server], make_web: MakeWeb) -> None:
        listener, acceptor = self.listener, self.acceptor
        if listener.protocol is Protocol.HTTP:
            accepts = {protocol: partial(self._mark, server.accept) for protocol, server in servers.items()}
            self._web = make_web(listener, accepts, acceptor)
            await self._web[0].start(self.socket.dup())
            return
        server, greet = servers[listener.protocol], None
        accept: tcp.Accept = server.accept
        if acceptor is not None and isinstance(server, NatsServer):
            greet = partial(server.greeting, tls_required=True, tls_verify=acceptor.needs_certificate)
            accept = server.accept_greeted
        if isinstance(server, StreamServer):
            accept = partial(server.accept, advertised=listener.advertise)
        marking = partial(self._mark, accept, vhost=listener.vhost)
        self._plain = await tcp.serve(self.socket.dup(), self._connections, marking, acceptor, greet)

    def stop_accepting(self) -> None:
        if self._plain is not None:
            self._plain.close()
        if self._web is not None:
            self._web[0].stop_accepting()
        if self.acceptor is not None:
            self.acceptor.close()
        self.socket.close()

    async def dismiss_clients(self) -> None:
        """Disconnects the listener's clients. What they have sent is confirmed first, or they would send it again."""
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

    def _remember_certificate(self) -> None:
        if self.listener.tls is not None:
            with suppress(OSError):
                self.certificate = first_certificate(self.listener.tls.cert)

    def _mark(self, accept: tcp.Accept, connection: Connection, vhost: str) -> Handler:
        connection.listener = self
        return accept(connection, vhost)


class Listeners:
    """All the listeners that a site serves."""

    def __init__(
        self, connections: Connections, servers: Mapping[Protocol, tcp.Server], make_web: MakeWeb, route_file: Path
    ) -> None:
        self._connections = connections
        self._servers = servers
        self._make_web = make_web
        self._open: dict[Listener, _OpenListener] = {}
        self._former: list[_OpenListener] = []
        self._dismissing: set[asyncio.Task[None]] = set()
        self._run_file = RunFile(route_file)

    def prepare(self, routes: Routes) -> PendingListeners:
        """Binds the listeners that are new. Raises BadCertificate or CannotListen, and then changes nothing."""
        pending = PendingListeners(routes)
        leaving = [each for each in self._open.values() if each.listener not in routes.listeners]
        try:
            for listener in routes.listeners:
                if listener not in self._open:
                    if listener.tls is not None:
                        pending.acceptors[listener] = tls_acceptor(listener, routes)
                    pending.sockets[listener] = _take_over(listener, leaving)
        except BaseException:
            pending.abandon()
            raise
        return pending

    async def switch(self, pending: PendingListeners) -> None:
        """Serves the new listeners, and closes those that go. Their clients stay until `dismiss_former`."""
        leaving = self._open.keys() - pending.routes.listeners
        for listener in leaving:
            self._former.append(self._open.pop(listener))
            self._former[-1].stop_accepting()
        for each in self._open.values():
            if each.acceptor is not None:
                each.acceptor.name_field = name_field(pending.routes)
        while pending.sockets:
            listener, listening = pending.sockets.popitem()
            self._open[listener] = _OpenListener(
                self._connections, listener, listening, pending.acceptors.get(listener)
            )
            await self._open[listener].start(self._servers, self._make_web)
        self._open = {listener: self._open[listener] for listener in pending.routes.listeners}
        self._announce()

    def dismiss_former(self) -> None:
        """Disconnects the clients of closed listeners. It does not wait, as one may have asked for the reload."""
        while self._former:
            task = asyncio.create_task(self._former.pop().dismiss_clients())
            self._dismissing.add(task)
            task.add_done_callback(self._dismissing.discard)

    def reload_certificates(self, routes: Routes) -> list[str]:
        """Reads each listener's certificate again, and returns what was wrong with any."""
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


def _take_over(listener: Listener, leaving: list[_OpenListener]) -> socket:
    """A port that the site holds already is never let go of, so no client is refused and no other program gets it."""
    on_port = [each for each in leaving if each.listener.port == listener.port]
    same = next((each for each in on_port if each.listener.host == listener.host), None)
    return bind(listener, [each.socket for each in on_port]) if same is None else same.socket.dup()
