"""What JetStream sends to one connection, in order, and only once the store has what it tells of."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Final, Protocol

from adapters.nats import codec
from adapters.nats.subscriptions import Subscription, Subscriptions
from adapters.transport.connection import Connection
from broker.api import Session
from broker.model.errors import Refused

# Past this, deliveries wait and the connection is not read. It is about 10,000 acknowledgements of publishes.
MAX_WAITING_BYTES: Final = 1 << 20


class Receiver(Protocol):
    """A pull request or a push member, which ends with the subscriptions that it delivers to."""

    def lost(self, subscription: Subscription) -> None: ...


class ReplyWriter:
    """Sends JetStream's answers and deliveries to one connection."""

    def __init__(self, connection: Connection, session: Session, subscriptions: Subscriptions) -> None:
        self.session = session
        self.waiting_bytes = 0
        self.pulls = 0  # that are open
        self.receivers: dict[Subscription, dict[Receiver, None]] = {}
        self._connection = connection
        self.subscriptions = subscriptions
        self._gathered: list[bytes] = []
        self._wakes: dict[Callable[[], None], None] = {}

    def answer(self, reply: bytes, body: bytes, headers: bytes = b"") -> None:
        """Only the connection that asked hears it, so a reply subject cannot be used to write anywhere."""
        for subscription in self.subscriptions.matching(reply) if reply else ():
            self.send(subscription, reply, b"", headers, body, True)

    def send(self, to: Subscription, subject: bytes, reply: bytes, headers: bytes, body: bytes, waits: bool) -> None:
        """`waits` for the commit of all that was done in this turn of the loop."""
        frame = self.subscriptions.encode_for(to, subject, reply, headers, body)
        if not (waits or self.waiting_bytes):
            self._connection.send(frame)
        elif frame:
            if not self._gathered:
                asyncio.get_running_loop().call_soon(self._seal)
            self._gathered.append(frame)
            self.waiting_bytes += len(frame)

    def has_room(self, wake: Callable[[], None]) -> bool:
        """If not, `wake` is called when that may have changed."""
        connection, bucket = self._connection, self.session.login.delivery
        if connection.is_overflowing() or connection.is_congested or self.waiting_bytes > MAX_WAITING_BYTES:
            self._wakes[wake] = None
            return False
        return bucket is None or bucket.share(wake) > 0

    @property
    def is_congested(self) -> bool:
        return self._connection.is_congested or self.waiting_bytes > MAX_WAITING_BYTES

    def spend(self, size: int) -> None:
        if (bucket := self.session.login.delivery) is not None:
            bucket.spend(1, size)

    def may_read(self, stream: str) -> bool:
        try:
            self.session.streams.open(stream)
        except Refused:
            return False
        return True

    def depend(self, subscription: Subscription, receiver: Receiver) -> None:
        self.receivers.setdefault(subscription, {})[receiver] = None

    def release(self, subscription: Subscription, receiver: Receiver) -> None:
        self.receivers.get(subscription, {}).pop(receiver, None)

    def wake(self) -> None:
        wakes, self._wakes = self._wakes, {}
        for wake in wakes:
            wake()

    def _seal(self) -> None:
        frames, self._gathered = self._gathered, []
        self.session.after_commit(partial(self._flush, b"".join(frames)))

    def _flush(self, frames: bytes) -> None:
        self.waiting_bytes -= len(frames)
        self._connection.send(frames)
        self.wake()


def status(text: str, *headers: tuple[bytes, object]) -> bytes:
    lines = [b"%b %b" % (codec.HEADER_VERSION, " ".join(text.split()).encode(errors="replace"))]
    lines += [b"%b: %b" % (name, value if isinstance(value, bytes) else str(value).encode()) for name, value in headers]
    return b"\r\n".join([*lines, b"", b""])
