"""Packets that must not leave before a commit."""

from adapters.transport.connection import Connection
from broker.api import Broker


class PendingAcks:
    """Packets that wait for a commit, and those behind them, in order. It asks for one callback a batch."""

    __slots__ = ("_broker", "_connection", "_open", "_sealed", "size")

    def __init__(self, connection: Connection, broker: Broker) -> None:
        self.size = 0  # of all that waits
        self._connection = connection
        self._broker = broker
        self._open: list[bytes] = []
        self._sealed: list[list[bytes]] = []

    def add(self, packet: bytes) -> None:
        """Send once all that is done before the next `seal` is durable."""
        self._open.append(packet)
        self.size += len(packet)

    def follow(self, packet: bytes) -> None:
        """Send as soon as the earlier packets have gone."""
        if self.size:
            (self._open or self._sealed[-1]).append(packet)
            self.size += len(packet)
        else:
            self._connection.send(packet)

    def seal(self) -> None:
        if self._open:
            self._sealed.append(self._open)
            self._open = []
            self._broker.after_commit(self._release)

    def _release(self) -> None:
        data = b"".join(self._sealed.pop(0))
        self.size -= len(data)
        self._connection.send(data)
