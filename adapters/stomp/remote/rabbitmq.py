"""What RabbitMQ leaves to a link: to check that a queue exists, and to remember its position in a stream."""

import asyncio
from typing import Final

from adapters.link.checkpoints import Checkpoints
from adapters.link.contract import LinkError
from adapters.stomp.codec import Frame, is_number
from adapters.stomp.destinations import Kind
from adapters.stomp.remote.connection import StompOwner, error_text
from adapters.stomp.remote.end import ReconnectState

_OFFSET: Final = "x-stream-offset"
# Only a stream accepts this offset, and gives it nothing old. So no queue loses a message to the subscription.
_TAKES_NOTHING: Final = {_OFFSET: "next", "prefetch-count": "1", "receipt": "checked"}


class StreamPosition:
    """How far a link has read a RabbitMQ stream. Without it, each connection would begin at the stream's end.

    A stream is known by the offsets in its messages.
    """

    def __init__(self, checkpoints: Checkpoints, name: str) -> None:
        self._checkpoints = checkpoints
        self._name = name
        self._unsettled: dict[int, int] = {}  # offsets by serial, in order
        self._next = 0

    def headers(self) -> dict[str, str]:
        offset = self._checkpoints.get(self._name)
        return {} if offset is None else {_OFFSET: f"offset={offset.decode()}"}

    def arrived(self, serial: int, headers: dict[str, str]) -> None:
        if is_number(offset := headers.get(_OFFSET, "")):
            self._unsettled[serial], self._next = int(offset), int(offset) + 1
            if self._checkpoints.get(self._name) is None:
                self._checkpoints.set(self._name, offset.encode())

    def settled(self, serials: list[int]) -> None:
        if self._unsettled:
            for serial in serials:
                self._unsettled.pop(serial, None)
            self._checkpoints.set(self._name, b"%d" % next(iter(self._unsettled.values()), self._next))

    def refused(self, error: str) -> None:
        """A queue's message can have such a header too, and a queue takes no offset."""
        if _OFFSET in error:
            self._checkpoints.set(self._name, None)


async def queue_exists(state: ReconnectState, name: str) -> bool | None:
    """`name` is spelt as in a destination. None if the login may not ask. Raises LinkError."""
    connection = await state.connect()
    check = connection.owner = _QueueCheck()
    try:
        connection.subscribe(Kind.EXISTING_QUEUE.value + name, "check", _TAKES_NOTHING)
        connection.flush()
        await connection.wait_for(check.exists, state.remote.timeout)
    except LinkError:
        if not check.exists.done():
            raise
    finally:
        connection.close()
    return check.exists.result()


class _QueueCheck(StompOwner):
    """The owner of a connection that serves one question, since RabbitMQ ends it with most answers."""

    def __init__(self) -> None:
        self.exists: asyncio.Future[bool | None] = asyncio.get_running_loop().create_future()

    def received(self, frames: list[Frame]) -> None:
        if frames and not self.exists.done():
            text = error_text(frames[0]).lower() if frames[0].command == "ERROR" else ""
            is_there = not text or text.startswith(("precondition_failed", "resource_locked"))
            self.exists.set_result(is_there or (False if text.startswith("not_found") else None))

    def lost(self, error: LinkError) -> None:
        """The wait for the answer raises it."""
