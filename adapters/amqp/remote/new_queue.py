"""A queue that a link had to make at a remote broker. While nothing else uses it, its name may be a typo."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Final

from adapters.amqp.remote import topology
from adapters.amqp.remote.connection import AmqpClient
from adapters.link.checkpoints import LocalSite
from adapters.link.contract import LinkError

GRACE_SECONDS: Final = 60.0
LOOK_SECONDS: Final = 2.0


class NewQueue:
    """A checkpoint says when the queue was made, until it is seen to be used."""

    def __init__(self, local_site: LocalSite, remote: str, link: str, queue: str) -> None:
        self._local_site = local_site
        self._queue = queue
        self._what = f"the link had to make the queue {queue!r} at {remote}"
        self._checkpoint = f"amqp made {remote} {link} {queue}"

    @property
    def is_unused(self) -> bool:
        return self._local_site.checkpoints.get(self._checkpoint) is not None

    def note_made(self) -> None:
        self._local_site.checkpoints.set(self._checkpoint, b"%f" % time.time())

    def note_used(self) -> None:
        if self.is_unused:
            self._local_site.checkpoints.set(self._checkpoint, None)

    def unfilled(self) -> str:
        """For a source: a warning, if one is due."""
        return f"{self._what}, and no message has come into it: check its name" if self._is_overdue() else ""

    async def watch_readers(self, connection: AmqpClient, warn: Callable[[str], None]) -> None:
        """For a destination. Returns once the queue has a consumer or has shrunk, or cannot be seen."""
        before = 0
        with suppress(LinkError):  # the destination meets the same fault, and reports it
            while (counts := await topology.counts(connection, self._queue)) is not None:
                waiting, consumers = counts
                if consumers or waiting < before:
                    self.note_used()
                    warn("")
                    return
                if waiting and self._is_overdue():
                    warn(f"{self._what}, and nothing reads it: check its name")
                before = waiting
                await asyncio.sleep(LOOK_SECONDS)

    def _is_overdue(self) -> bool:
        made = self._local_site.checkpoints.get(self._checkpoint)
        return made is not None and abs(time.time() - float(made)) > GRACE_SECONDS
