"""Whether a queue exists at RabbitMQ, which gives a receipt for a message that reaches none."""

import asyncio
from typing import Final

from adapters.ends.contract import WayDown
from adapters.stomp.codec import Frame
from adapters.stomp.destinations import Kind
from adapters.stomp.remote_connection import error_text
from adapters.stomp.remote_end import End, Server

# Only a stream accepts this offset, and gives it nothing old. So no queue loses a message to the subscription.
_TAKES_NOTHING: Final = {"x-stream-offset": "next", "prefetch-count": "1", "receipt": "checked"}


async def queue_exists(server: Server, name: str) -> bool | None:
    """`name` is spelt as in a destination. None if the login may not ask. Raises WayDown."""
    check = _QueueCheck(server, "", Kind.EXISTING_QUEUE.value + name, None)
    try:
        await check.connect()
        check.connection.subscribe(check.destination, "check", _TAKES_NOTHING)
        check.connection.flush()
        await check.prepare(check.answered.wait())
        return check.exists
    finally:
        check.close()


class _QueueCheck(End):
    """On a connection of its own, which the answer ends."""

    exists: bool | None = None

    async def connect(self, client_id: str | None = None) -> None:
        self.answered = asyncio.Event()
        await super().connect(client_id)

    def read(self, frames: list[Frame]) -> None:
        if frames and not self.answered.is_set():
            text = error_text(frames[0]).lower() if frames[0].command == "ERROR" else ""
            if text.startswith("not_found"):
                self.exists = False
            elif not text or text.startswith(("precondition_failed", "resource_locked")):
                self.exists = True
            self.answered.set()

    def lost(self, error: WayDown) -> None:
        if not self.answered.is_set():
            super().lost(error)

    def progressed(self) -> None:
        """Nothing is timed."""

    def failed(self, error: WayDown) -> None:
        """It is never open."""
