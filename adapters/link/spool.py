"""A link's source at a broker that cannot hold a backlog: its messages go into the link's buffer at once.

An MQTT broker drops what passes its queue limit, and core NATS waits for nobody. So a spool takes from the remote
whatever the link is doing, and the link reads the buffer as it would any other, also while the remote is down.
"""

import asyncio
import random
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Final, Protocol

from msgspec.structs import replace

from adapters.link.contract import Delivery, EndLocation, LinkError, Source, SourceInfo, SourceListener, SourceReport
from adapters.link.control import Control
from adapters.link.error_log import ErrorLog
from adapters.link.local.queue import LocalSource
from adapters.link.specs import SourceSpec
from adapters.link.waiting import is_set_within
from broker.api import Broker, LinkSession, PublishResult
from broker.model.errors import Reason, Refused
from broker.model.message import Message
from broker.model.names import buffer_name

_WINDOW: Final = 16_384
_ROOM_POLL_SECONDS: Final = 0.1
_FIRST_TRY_SECONDS: Final = 2.0
_WATCH_SECONDS: Final = 1.0
_HEALTHY_SECONDS: Final = 10.0
_LAST_COMMIT_SECONDS: Final = 2.0


class SpoolableSource(Source, Protocol):
    """Its place is known before it opens. Its transient messages have no copy at the remote to acknowledge."""

    place: EndLocation


class Spool:
    """Keeps a remote source open, and listens to it. `backoff` is the shortest and the longest wait between tries."""

    def __init__(
        self,
        broker: Broker,
        session: LinkSession,
        link: str,
        make_source: Callable[[], SpoolableSource],
        backoff: tuple[float, float],
    ) -> None:
        self._broker = broker
        self._session = session
        self._buffer = buffer_name("", link)
        self._make_source = make_source
        self._backoff = backoff
        self._loop = asyncio.get_running_loop()
        self._log = ErrorLog(link, link, self._loop.time)
        self._source = make_source()
        self.place = self._source.place
        self._is_taking = False
        self._is_stopped = False
        self._waiting: deque[tuple[Delivery, int]] = deque()  # not yet stored, each with the time of its arrival
        self._is_retry_due = False
        self._has_received = False  # from the present source
        self._error = "the remote has not answered yet"  # why the remote is not open
        self._obstacle = ""  # why nothing can be stored
        self._warning = ""
        self._last_report = SourceReport()
        self._tried = asyncio.Event()
        self._woken = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Returns once the remote has been tried, or has kept the buffer's messages waiting for long enough."""
        if self._task is None:
            self._task = self._loop.create_task(self._keep_open())
        await is_set_within(self._tried, _FIRST_TRY_SECONDS)

    def wake(self) -> None:
        """Another link has reached the remote, so there is no need to wait for the next try."""
        self._woken.set()

    def stop(self) -> None:
        """From now on, what the remote would send again is left with it. Follow with `close`."""
        self._is_stopped = True

    async def close(self) -> None:
        """What is stored is acknowledged first, or the remote would send it again."""
        self.stop()
        if self._task is None:
            return
        if not self._broker.failure.done():
            with suppress(TimeoutError):
                async with asyncio.timeout(_LAST_COMMIT_SECONDS):
                    await self._broker.stored()
        self._task.cancel()
        await asyncio.wait([self._task])

    def report(self) -> SourceReport:
        """Of the remote. Its backlog is what has arrived and found no room in the buffer."""
        if self._is_taking:
            self._last_report = self._source.report() or SourceReport()
        remote, is_held_up = self._last_report, self._is_taking and bool(self._obstacle)
        return SourceReport(
            remote.backlog if is_held_up else 0,
            remote.oldest_ms if is_held_up else 0,
            remote.dropped,
            self._error or self._obstacle or remote.trouble,
            self._is_taking and remote.is_silent,
            "; ".join([text for text in (remote.notice, self._warning) if text]),
        )

    # As the remote source's listener

    def arrived(self, deliveries: list[Delivery]) -> None:
        now, self._has_received = self._broker.clock.now(), True
        self._waiting.extend([(delivery, now) for delivery in deliveries])
        self._store_waiting()

    def lost(self, serials: list[int]) -> None:
        """Its serials last for one connection only."""

    def send_control(self, control: Control) -> None:
        """A shovel has no use for any."""

    def failed(self, error: LinkError) -> None:
        self.report()
        self._error, self._is_taking = str(error), False
        self._woken.set()

    async def _keep_open(self) -> None:
        first, longest = self._backoff
        ceiling = first
        while True:
            began, self._has_received = self._loop.time(), False
            try:
                await self._serve()
            except Exception as error:
                self._error = str(self._log.as_link_error(error))
            else:
                if self._has_received or self._loop.time() - began > _HEALTHY_SECONDS:
                    ceiling = first
            finally:
                self._is_taking, self._obstacle = False, ""
                self._waiting.clear()
                self._source.close()
            self._tried.set()
            self._log.failed(self._error)
            await self._sleep(random.uniform(first, ceiling))
            ceiling = min(2 * ceiling, longest)
            self._source = self._make_source()

    async def _serve(self) -> None:
        """Until the source fails."""
        self._warning = (await self._source.open(self)).warning
        self._error, self._is_taking = "", True
        self._tried.set()
        self._source.set_credit(_WINDOW)
        while not self._error:
            if trouble := self.report().trouble:
                self._log.failed(trouble)
            else:
                self._log.works()
            await self._sleep(_WATCH_SECONDS)

    async def _sleep(self, seconds: float) -> None:
        self._woken.clear()
        timer = self._loop.call_later(seconds, self._woken.set)
        try:
            await self._woken.wait()
        finally:
            timer.cancel()

    def _store_waiting(self) -> None:
        broker, source, waiting = self._broker, self._source, self._waiting
        if not self._is_taking:
            return
        owed: list[int] = []
        done: list[int] = []
        now, obstacle = broker.clock.now(), broker.backpressure.blocked
        while waiting and not obstacle and broker.uncommitted <= broker.backpressure.commit_bytes:
            delivery, arrived_at = waiting[0]
            message = delivery.message
            if self._is_stopped and message.persistent:
                waiting.popleft()
                continue
            if message.ttl_ms > 0 and (age_ms := delivery.age_ms + now - arrived_at):
                message = replace(message, ttl_ms=max(message.ttl_ms - age_ms, 0))
            if not (obstacle := self._put(message)):
                waiting.popleft()
                (owed if message.persistent else done).append(delivery.serial)
        self._obstacle = obstacle if waiting else ""
        if owed:
            broker.after_commit(partial(source.settle, owed))
        if waiting:
            source.set_credit(0 if obstacle else 1)  # with 0, it may shed QoS 0 to keep room for other links
        if waiting and not self._is_retry_due:
            self._is_retry_due = True
            if obstacle:
                self._loop.call_later(_ROOM_POLL_SECONDS, self._try_again)
            else:
                broker.after_commit(self._try_again)
        if done:
            source.settle(done)

    def _try_again(self) -> None:
        self._is_retry_due = False
        self._store_waiting()
        if self._is_taking and not self._waiting:
            self._source.set_credit(_WINDOW)

    def _put(self, message: Message) -> str:
        """Returns why it could not be stored, if it could not."""
        if obstacle := self._session.obstacle_at(self._buffer):
            return obstacle
        try:
            outcome = self._session.publish_inbound(message, self._buffer)
        except Refused as refusal:
            if refusal.reason is not Reason.TOO_LARGE:
                return refusal.text
            # Whether it is too large is for the link's destination to say.
            outcome = self._session.send_to_queue(self._buffer, message)
        return f"buffer {self._buffer!r} is full" if outcome is PublishResult.REFUSED else ""


class SpooledSource(LocalSource):
    """Reads a spool's buffer. To the link, its messages come from the remote."""

    def __init__(self, broker: Broker, session: LinkSession, spec: SourceSpec, spool: Spool, same_store: bool) -> None:
        super().__init__(broker, session, SourceSpec(spec.link, window=spec.window), "", same_store)
        self._spool = spool

    async def open(self, listener: SourceListener) -> SourceInfo:
        await self._spool.start()
        return replace(await super().open(listener), place=self._spool.place)

    def report(self) -> SourceReport:
        stored, remote = super().report(), self._spool.report()
        return replace(
            remote,
            backlog=stored.backlog + remote.backlog,
            oldest_ms=max(stored.oldest_ms, remote.oldest_ms),
            dropped=stored.dropped + remote.dropped,
        )
