"""The base of a link's ends that each have an outbound connection to themselves."""

import asyncio
from collections.abc import Coroutine
from typing import Any, Generic, TypeVar

from adapters.link.checkpoints import LocalSite
from adapters.link.contract import DestinationListener, LinkError, SourceListener, failure_of
from adapters.link.loop_detection import LoopDetector
from adapters.link.specs import Remote
from adapters.transport.client import ClientConnection, Failover, Goodbyes, Owner

ClientT = TypeVar("ClientT", bound=ClientConnection[Any])


class RemoteState:
    """What the ends on one remote share, and what lasts from one connection to the next."""

    def __init__(self, remote: Remote, local_site: LocalSite) -> None:
        self.remote = remote
        self.local_site = local_site
        self.failover = Failover(remote)
        self.goodbyes = Goodbyes()
        self.echoes = LoopDetector()


class ClientEnd(Owner, Generic[ClientT]):
    """A source or a destination that owns one connection. Its background tasks end with it."""

    connection: ClientT
    _listener: SourceListener | DestinationListener

    def __init__(self, link: str) -> None:
        self.link = link
        self.is_open = False
        self._is_connected = False
        self._tasks: set[asyncio.Task[None]] = set()

    def own(self, connection: ClientT) -> None:
        self.connection, self._is_connected = connection, True
        connection.owner = self

    def opened(self, listener: SourceListener | DestinationListener) -> None:
        """Up to here a failure is raised, and from here on it is reported."""
        self.connection.check()
        self._listener, self.is_open = listener, True

    def in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """What the work raises ends the connection."""
        task = asyncio.get_running_loop().create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._task_ended)
        return task

    def close(self) -> None:
        self.is_open = False
        for task in self._tasks:
            task.cancel()
        if self._is_connected:
            self.connection.close()

    def lost(self, error: LinkError) -> None:
        if self.is_open:
            self.is_open = False
            self._listener.failed(error)

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if (error := failure_of(task, self.link)) is not None:
            self._task_failed(error)

    def _task_failed(self, error: LinkError) -> None:
        self.connection.fail(error)
