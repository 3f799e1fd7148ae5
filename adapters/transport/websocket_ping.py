"""A connection over a WebSocket, kept alive by pings."""

from typing import Final, Protocol

from adapters.transport.connection import Connection, Transport
from adapters.transport.connections import Connections

_LONGEST_PING_SECONDS: Final = 25.0  # proxies cut a connection that has been idle for 30 s or a minute


class PingingTransport(Transport, Protocol):
    """A WebSocket, as its connection sees it."""

    def allow_messages(self) -> None: ...
    def ping(self) -> None: ...


class PingingConnection(Connection):
    """A connection that pings a quiet peer.

    A browser slows the timers of a background tab, and so its heartbeats, but still answers pings at once.
    """

    def __init__(self, connections: Connections, transport: PingingTransport, address: str) -> None:
        super().__init__(connections, transport, address)
        self._socket = transport
        self.is_websocket = True
        self._ping_every = self._pinged_at = 0.0

    def established(self, beat_every: float = 0, dead_after: float = 0, beat_is_question: bool = False) -> None:
        super().established(beat_every, dead_after, beat_is_question)
        self._ping_every = min(dead_after / 3 or _LONGEST_PING_SECONDS, _LONGEST_PING_SECONDS)
        self._socket.allow_messages()

    def sweep(self, now: float) -> None:
        super().sweep(now)
        if 0 < self._ping_every <= min(self._silence.seconds, now - self._pinged_at):
            self._pinged_at = now
            self._socket.ping()
