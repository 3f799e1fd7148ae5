"""Everything that rests on the inside of aiormq and pamqp. Its tests fail when a new version changes that.

aiormq logs in, opens channels and pairs requests with their answers. Messages pass it by: its decoders lose parts of
them, and end the connection at every redelivery of some. It never sees the socket, nor the end of the connection, which
it would log with a traceback where the link's runner logs it once.
"""

import asyncio
from collections.abc import Callable
from typing import Any, cast

import aiormq
import pamqp.frame
from pamqp.base import Frame
from pamqp.exceptions import PAMQPException

from adapters.amqp import frames
from adapters.amqp.errors import malformed
from adapters.amqp.methods import Method, encode_method


class Request(Frame):
    """A method for `Channel.rpc`, encoded by our codec: pamqp refuses many names, such as any beyond ASCII."""

    synchronous = True

    def __init__(self, method: Method, values: tuple[Any, ...]) -> None:
        group, _, name = method.name.title().partition("_")
        self._payload = encode_method(0, method, *values)[frames.START_BYTES + 4 : -1]
        vars(self).update(index=method.value, valid_responses=[f"{group}.{name}Ok"])

    def marshal(self) -> bytes:
        return self._payload


class _Pipe(aiormq.TransportFactory):
    """What aiormq takes for its stream writer, and its stream reader for a transport."""

    def __init__(self, write: Callable[[bytes], None], on_close: Callable[[], None]) -> None:
        self.reader = asyncio.StreamReader()
        self.reader.set_transport(cast(asyncio.Transport, self))
        self.is_closed = False
        self._write = write
        self._on_close = on_close

    async def create(self, url: object, **_: Any) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        return self.reader, cast(asyncio.StreamWriter, self)

    def write(self, data: bytes) -> None:
        if not self.is_closed and data != frames.HEARTBEAT_FRAME:  # the connection sends its own
            self._write(data)

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._on_close()

    def is_closing(self) -> bool:
        return self.is_closed

    def can_write_eof(self) -> bool:
        return False

    async def drain(self) -> None:
        """Requests are small, and each waits for its answer."""

    wait_closed = drain
    # Unread frames pile up only if the broker sends answers to no request.
    pause_reading = resume_reading = close


class PipedConnection(aiormq.Connection):
    """An aiormq connection that is fed frames and hands its own to `write`. `on_close` is told if it gives up."""

    # It does not see the frames that pass it by, so it cannot tell a silent broker from a busy one.
    HEARTBEAT_GRACE_MULTIPLIER = 1 << 24

    def __init__(self, address: str, vhost: str, write: Callable[[bytes], None], on_close: Callable[[], None]) -> None:
        self._pipe = _Pipe(write, on_close)
        super().__init__(address, transport_factory=self._pipe)
        self.vhost = vhost  # it would misread some in the address

    def feed(self, frame: bytes) -> None:
        """Takes one method frame, unless it is for no open channel. Raises AmqpError if pamqp cannot read it."""
        try:
            channel = pamqp.frame.unmarshal(frame)[1]
        except PAMQPException:
            raise malformed("it sent a method that cannot be read") from None
        is_expected = channel in self.channels if self.connected.is_set() else channel == 0
        if is_expected and not self._pipe.is_closed:
            self._pipe.reader.feed_data(frame)

    def abandon(self) -> asyncio.Task[None]:
        """Ends its tasks and fails its requests. It writes nothing more."""
        self._pipe.is_closed = True
        return self.loop.create_task(self.close())
