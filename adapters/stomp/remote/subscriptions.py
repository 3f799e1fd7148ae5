"""A source's subscriptions, and how much they let the broker send ahead.

STOMP cannot change a subscription's prefetch, so more is asked for by a further subscription to the same queue.
"""

from typing import Final

from adapters.stomp.codec import Frame
from adapters.stomp.remote.connection import StompClient
from adapters.stomp.remote.dialects import Dialect

SUBSCRIBED: Final = "subscribed"

FIRST_FEW: Final = 4
_ARTEMIS_UNIT: Final = 512  # its prefetch counts bytes, and so many stand for one message


class Subscriptions:
    def __init__(
        self, connection: StompClient, dialect: Dialect, destination: str, name: str, headers: dict[str, str]
    ) -> None:
        self.ids: list[str] = []
        self.prefetch = 0  # for readable messages
        self._connection = connection
        self._dialect = dialect
        self.destination = destination
        self._name = name
        self._headers = headers
        self._window = 0
        self._acknowledged = 0
        self._spares = 0

    def start(self, window: int, room: int, first: int) -> None:
        """`room` comes on top of the window. The prefetch starts at `first` and doubles, so that a cut catches few."""
        self._window, self.prefetch = window, min(window, first)
        self._add(self.prefetch + room, {"receipt": SUBSCRIBED})

    def cost(self, frame: Frame) -> int:
        """How much of the prefetch a message takes."""
        if not self._dialect.is_artemis:
            return 1
        size = len(frame.body) + sum([len(name) + len(value) + 4 for name, value in frame.headers.items()])
        return size // _ARTEMIS_UNIT + 1

    def acknowledged(self, count: int) -> None:
        self._acknowledged += count
        if self._acknowledged >= self.prefetch and self.prefetch < self._window:
            more = min(self.prefetch, self._window - self.prefetch)
            self.prefetch += more
            self._add(more, {})

    def make_way(self, size: int) -> None:
        """A large message takes all of a prefetch in bytes. If it is poison, only one behind it can show that."""
        if size * FIRST_FEW > self.prefetch * _ARTEMIS_UNIT and self._spares + 1 < min(self._window, FIRST_FEW):
            self._spares += 1
            self._add(1, {})

    def end(self) -> None:
        """ActiveMQ then does not count what is unacknowledged as delivered."""
        if self._dialect.is_activemq:
            for id in self.ids:
                self._connection.unsubscribe(id)
        self.ids = []

    def _add(self, prefetch: int, more: dict[str, str]) -> None:
        if self._dialect.is_artemis:
            limit = {"consumer-window-size": str(min(prefetch, 65_535) * _ARTEMIS_UNIT)}
        else:  # each broker ignores the other's
            limit = {"prefetch-count": str(min(prefetch, 65_535)), "activemq.prefetchSize": str(min(prefetch, 32_766))}
        self.ids.append(f"{self._name}.{len(self.ids)}" if self.ids else self._name)
        self._connection.subscribe(self.destination, self.ids[-1], self._headers | limit | more)
        self._connection.flush()


def durable_headers(name: str) -> dict[str, str]:
    """For a topic, so that an outage loses nothing. Each broker ignores the others'."""
    for_rabbitmq = {"durable": "true", "auto-delete": "false", "x-queue-name": name}
    return for_rabbitmq | {"activemq.subscriptionName": name, "durable-subscription-name": name}
