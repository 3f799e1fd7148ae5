"""What the channels of one connection, and the parts of one channel, share."""

import struct
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Final

from adapters.amqp import frames
from adapters.amqp.errors import AmqpError, Code, as_amqp_error
from adapters.amqp.methods import Method, encode_method
from adapters.transport.connection import Connection
from adapters.transport.outbox import Piece
from broker.api import LARGE_BODY, Broker, Session
from broker.model.errors import Refused

_LEAST_HELD_MESSAGES: Final = 2
_HEADER_FIELDS: Final = struct.Struct(">HHQ")


class ConnectionContext:
    """What the channels of an open connection share: its session, and what was agreed on for it."""

    def __init__(
        self, broker: Broker, connection: Connection, session: Session, frame_max: int, properties: dict[str, Any]
    ) -> None:
        self.connection = connection
        self.session = session
        self.drops = broker.drops
        self.backpressure = broker.backpressure
        self.site = broker.site
        self.frame_max = frame_max
        self.room_for_properties = frames.room_for_properties(frame_max)
        self.hears_of_cancels = has_capability(properties, "consumer_cancel_notify")
        # kombu takes a prefetch without the global flag to be the channel's, as in the specification. Celery raises
        # it for each task that waits for its countdown, and would stall if running consumers kept their old one.
        self.prefetch_is_channel_wide = properties.get("product") == "py-amqp"
        self._most_held = max(broker.backpressure.transaction_room, _LEAST_HELD_MESSAGES * broker.limits.message_size)
        self._held = 0

    def hold(self, size: int) -> None:
        """Count the bytes of unfinished messages and open transactions. A negative size gives them back."""
        if size > 0 and self._held + size > self._most_held:
            text = f"unfinished messages and open transactions take more than {self._most_held} bytes"
            raise AmqpError(Code.RESOURCE_ERROR, text)
        self._held += size

    def hold_for_commit(self, size: int) -> None:
        """Likewise for a transaction's message. All connections together may hold as much as one."""
        if (
            size > 0
            and self.backpressure.in_transactions > self._held
            and self.backpressure.in_transactions + size > self._most_held
        ):
            raise AmqpError(Code.RESOURCE_ERROR, "the site has no room for more open transactions; try again later")
        self.hold(size)
        self.backpressure.in_transactions += size


class ChannelContext:
    """What the parts of one channel share: how to send on it, and how to fail it."""

    def __init__(self, client: ConnectionContext, number: int, failed: Callable[[AmqpError, int], None]) -> None:
        self.client = client
        self.connection = client.connection
        self.session = client.session
        self.number = number
        self.is_open = True
        self._failed = failed

    def send(self, method: Method, *values: Any) -> None:
        if self.is_open:
            self.connection.send(encode_method(self.number, method, *values))

    def send_content(self, properties: bytes, body: bytes) -> None:
        if self.is_open and len(body) >= LARGE_BODY:
            self.send_large([], properties, body)
        elif self.is_open:
            parts: list[bytes] = []
            frames.add_content(parts, self.number, properties, body, self.client.frame_max)
            self.connection.send(b"".join(parts))

    def send_large(self, parts: list[bytes], properties: bytes, body: bytes) -> None:
        """`parts` go first."""
        fields = _HEADER_FIELDS.pack(frames.BASIC_CLASS, 0, len(body))
        head = b"".join([*parts, frames.frame(frames.HEADER, self.number, fields + properties)])
        self.connection.send_large(head, body, b"", partial(_body_frames, self.number, self.client.frame_max))

    def send_when_stored(self, method: Method, *values: Any) -> None:
        self.connection.hold_until_stored(lambda: self.send(method, *values))

    def fail(self, error: AmqpError | Refused, method: int = 0) -> None:
        """Close the channel or the connection, whichever the error calls for."""
        if self.is_open:
            self._failed(as_amqp_error(error), method)


def _body_frames(channel: int, frame_max: int, body: memoryview) -> Iterator[Piece]:
    step = frame_max - frames.OVERHEAD
    for at in range(0, len(body), step):
        yield frames.START.pack(frames.BODY, channel, min(step, len(body) - at))
        yield body[at : at + step]
        yield frames.END


def has_capability(client_properties: dict[str, Any], name: str) -> bool:
    capabilities = client_properties.get("capabilities")
    return isinstance(capabilities, dict) and capabilities.get(name) is True
