"""What the links of one connection, and of one session, share."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Final

from adapters.amqp10 import frames
from adapters.amqp10.frames import SERIAL, AmqpError, ahead, encode_error, frame
from adapters.amqp10_format.decode import number
from adapters.amqp10_format.encode import NULL, boolean, composite, uint
from adapters.transport.connection import Connection
from adapters.transport.outbox import Piece, apart
from broker.api import LARGE_BODY, Broker, Session, SharedBody
from broker.model.errors import Refused

WINDOW: Final = 4096  # frames; link credit, not this, holds a publisher back
_TRANSFER_BYTES: Final = 48  # the most that a frame takes beside its payload


class ConnectionContext:
    """What the sessions of an open connection share."""

    def __init__(self, broker: Broker, connection: Connection, session: Session, frame_max: int) -> None:
        self.connection = connection
        self.session = session
        self.drops = broker.drops
        self.backpressure = broker.backpressure
        self.frame_max = frame_max
        self.links = 0
        self.unwritten = 0  # bytes of deliveries that wait for a session's window
        self.written = 0  # transfer frames
        self._most_held = max(broker.backpressure.transaction_room, 2 * broker.limits.message_size)
        self._held = 0

    def hold(self, size: int) -> None:
        """Count the bytes of unfinished messages. A negative size gives them back."""
        if size > 0 and self._held + size > self._most_held:
            raise AmqpError("resource-limit-exceeded", f"unfinished messages take more than {self._most_held} bytes")
        self._held += size
        self.connection.unfinished += size


class AmqpLink:
    """A link of a session. Without a subclass it is one that was refused, and waits for the client's detach."""

    def __init__(self, context: "SessionContext", handle: int) -> None:
        self.context = context
        self.handle = handle
        self.is_open = True
        self.own_queue = ""  # made for this link, and deleted with it
        self.count = 0
        self.credit = 0

    def take_flow(self, fields: list[Any]) -> None:
        """A flow frame that names this link."""

    def refresh(self) -> None:
        """The socket, the session's window or the site has become full, or has room again."""

    def written(self, delivery_id: int, serial: int) -> None:
        """The last frame of a delivery has gone out."""

    def release(self) -> None:
        self.is_open = False
        session = self.context.client.session
        if self.own_queue and not session.is_closed:
            with suppress(Refused):  # it still ends with the connection
                session.delete_queue(self.own_queue)

    def detach(self, error: Exception | None = None, closed: bool = True) -> None:
        if self.is_open:
            self.release()
            self.context.send(frames.DETACH, uint(self.handle), boolean(closed), encode_error(error))

    def send_flow(self, drain: bool = False) -> None:
        self.context.send_flow(uint(self.handle), uint(self.count), uint(self.credit), NULL, boolean(drain))


class SessionContext:
    """What a session's links share: its windows, and the deliveries that wait for room in the client's."""

    def __init__(self, client: ConnectionContext, channel: int, begin: list[Any]) -> None:
        self.client = client
        self.channel = channel
        self.is_open = True
        self.unsettled: dict[int, tuple[AmqpLink, int]] = {}  # by delivery id, the link and its serial for the message
        self._next_in = number(begin, 1)
        self.room = number(begin, 2)  # the frames that the client's window still takes
        self._unannounced = 0
        self._next_out = 0
        self._next_delivery = 0
        self._waiting: deque[tuple[AmqpLink, int, bytes, bool, SharedBody | None]] = deque()
        self._offset = 0  # into the first that waits

    @property
    def is_full(self) -> bool:
        return self.room <= 0 or self.client.connection.is_congested

    def send(self, code: int, *fields: bytes) -> None:
        if self.is_open:
            self.client.connection.send(frame(self.channel, composite(code, *fields)))

    def send_flow(self, *of_link: bytes) -> None:
        self._unannounced = 0
        self.send(frames.FLOW, uint(self._next_in), uint(WINDOW), uint(self._next_out), uint(SERIAL >> 1), *of_link)

    def count_transfer(self) -> None:
        self._next_in = (self._next_in + 1) & SERIAL
        self._unannounced += 1
        if self._unannounced >= WINDOW // 2:
            self.send_flow()

    def take_flow(self, fields: list[Any]) -> None:
        self.room = number(fields, 1) - ahead(self._next_out, number(fields, 0, 0))

    def add(self, link: AmqpLink, serial: int, payload: bytes, is_settled: bool, body: bytes) -> None:
        """Of a payload with a large `body`, only what precedes that is kept."""
        room, shared = self.client.connection.output_room, None
        self.client.unwritten += len(payload)
        if len(body) >= LARGE_BODY:
            payload, body = apart(payload, body)
            shared = room.share(body)
        room.used += len(payload)
        self._waiting.append((link, serial, payload, is_settled, shared))

    def write(self) -> None:
        """As much of what waits as the client's window takes."""
        parts: list[bytes] = []
        connection, most = self.client.connection, self.client.frame_max - _TRANSFER_BYTES
        while self._waiting and self.room > 0:
            link, serial, payload, is_settled, shared = self._waiting[0]
            delivery, size = self._next_delivery, len(payload) + (0 if shared is None else len(shared.body))
            if shared is None:
                count, end = 1, self._offset + most
                part = payload[self._offset : end]
                parts.append(
                    frames.transfer_start(self.channel, link.handle, delivery, len(part), is_settled, end < size)
                )
                parts.append(part)
            else:
                count = min(-((self._offset - size) // most), self.room)
                end = self._offset + count * most
                start = partial(frames.transfer_start, self.channel, link.handle, delivery)
                cut = partial(_transfers, start, is_settled, payload, self._offset, end, most)
                connection.send_large(b"".join(parts), shared.body, b"", cut)
                parts = []
            self.client.written += count
            self.room, self._next_out, self._offset = self.room - count, (self._next_out + count) & SERIAL, end
            if end >= size:
                self._waiting.popleft()
                self._offset, self._next_delivery = 0, (delivery + 1) & SERIAL
                self._let_go(payload, shared)
                link.written(delivery, serial)
        if parts:
            connection.send(b"".join(parts))
        connection.set_withheld(self.client.unwritten, self.client.written)

    def _let_go(self, payload: bytes, shared: SharedBody | None) -> None:
        room = self.client.connection.output_room
        self.client.unwritten -= len(payload)
        room.give_back(len(payload))
        if shared is not None:
            self.client.unwritten -= len(shared.body)
            room.release(shared)

    def forget(self, link: AmqpLink) -> None:
        if self._offset and self._waiting[0][0] is link:
            self._offset, self._next_delivery = 0, (self._next_delivery + 1) & SERIAL
        for owner, _, payload, _, shared in self._waiting:
            if owner is link:
                self._let_go(payload, shared)
        self._waiting = deque([each for each in self._waiting if each[0] is not link])
        self.client.connection.set_withheld(self.client.unwritten, self.client.written)
        self.unsettled = {delivery: held for delivery, held in self.unsettled.items() if held[0] is not link}


def _transfers(
    begin: Callable[[int, bool, bool], bytes],
    is_settled: bool,
    head: bytes,
    first: int,
    stop: int,
    step: int,
    body: memoryview,
) -> Iterator[Piece]:
    """The frames for a stretch of the payload, which is `head` and then `body`."""
    size, start = len(head) + len(body), first
    while start < stop:
        end = min(start + step, size)
        yield begin(end - start, is_settled, end < size) + head[start:end]
        yield body[max(start - len(head), 0) : max(end - len(head), 0)]
        start += step
