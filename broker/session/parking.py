"""Browsing, replaying and dropping parked messages and dead letters.

Nothing waits between a message's leaving its queue and its arriving in another, so both are in one commit.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection
from typing import Final, NamedTuple, Protocol

from msgspec import Struct

from broker.model.dead_letter import REPLY_MARK, Cause, cause_of, without_history
from broker.model.errors import Refused
from broker.model.identity import Right
from broker.model.message import FederationHeader, FederationKind, Message
from broker.model.trace import traced_id
from broker.queues.queue import Queue
from broker.routing.publish import ROUTED, PublishResult
from broker.routing.vhost import Vhost
from broker.runtime import trace_log
from broker.runtime.context import Context
from broker.store.pages import Entry

DROP_CAUSE: Final = "dropped by an operator"
_BATCH: Final = 1000
_REASONS_NAMED: Final = 20


class AdminRights(Protocol):
    """What the operator may write to. Each check raises `Refused`."""

    def check_queue(self, vhost: str, right: Right | None, name: str) -> None: ...
    def check_message(self, vhost: str, message: Message) -> None: ...
    def check_all_of(self, vhost: str) -> None: ...


class Selection(Struct, frozen=True):
    """The messages that an order is for: those with these serials, or else the parked and dead ones that match."""

    serials: Collection[int] | None = None
    matches: Callable[[Entry], bool] = lambda _: True
    up_to: int | None = None  # the highest serial that may match
    dry_run: bool = False


class ReplayLink(NamedTuple):
    """A link that can take back what it has parked."""

    direction: str  # "in" or "out" for a federation, else empty
    queue: str  # in which replayed messages wait for it
    wake: Callable[[], None]


class ReplayOptions(Struct, frozen=True):
    """Who replays, where the messages go, and how they are corrected."""

    rights: AdminRights
    links: Callable[[], list[ReplayLink]] = list  # those that park here; a reload may change them between batches
    to_queue: str | None = None  # in place of where each came from
    correct: Callable[[Message], Message] | None = None


class LeftBehind(Struct):
    """How many messages stayed for one reason."""

    reason: str
    count: int


class ParkingResult(Struct):
    """What became of an order to replay or to drop."""

    matched: int
    done: int
    up_to: int  # the highest serial among them
    left: list[LeftBehind]


class _Stays(Exception):
    """Why a message stays where it is."""


class Parking:
    """A parking or dead-letter queue, opened for one operator."""

    def __init__(self, context: Context, vhost: Vhost, queue: Queue, user: str) -> None:
        self.name = queue.name
        self.place = queue.place
        self._context = context
        self._state = context.journal.state
        self._vhost = vhost
        self._queue = queue
        self._user = user

    async def batches(self, start: int = 0) -> AsyncIterator[list[Entry]]:
        """What waits now. What arrives later, such as a replay that fails again, is not among it."""
        browser = self._queue.browse(start)
        while entries := await browser.next(_BATCH):
            yield entries
            await asyncio.sleep(0)

    async def find(self, serial: int) -> Entry | None:
        async for entries in self.batches():
            for entry in entries:
                if entry.serial == serial:
                    return entry
        return None

    async def drop(self, selection: Selection) -> ParkingResult:
        return await self._withdraw(selection, self._drop, Counter())

    async def replay(self, selection: Selection, options: ReplayOptions) -> ParkingResult:
        """Send each back to the link, queue or exchange that it came from. One that cannot go stays, and is counted."""
        left: Counter[str] = Counter()
        return await self._withdraw(selection, lambda entries: self._replay(entries, options, left), left)

    async def _withdraw(
        self, selection: Selection, act: Callable[[list[Entry]], list[Entry]], left: Counter[str]
    ) -> ParkingResult:
        """`act` gets each batch of selected messages, and returns those that are to leave the queue."""
        queue, matched, done, newest = self._queue, 0, 0, 0
        up_to = self._state.last_serial if selection.up_to is None else selection.up_to
        serials = None if selection.serials is None else set(selection.serials)

        def is_chosen(entry: Entry) -> bool:
            if serials is not None:
                return entry.serial in serials
            # A queue that takes dead letters may also hold ordinary work, which only its serial can name.
            return entry.serial <= up_to and bool(cause_of(queue.name, entry.message).kind) and selection.matches(entry)

        async for entries in self.batches():
            chosen = list(filter(is_chosen, entries))
            if chosen and not selection.dry_run:
                await queue.backlog.at_rest()
                chosen = queue.backlog.still_waiting(chosen)
                gone = act(chosen)
                queue.backlog.withdraw(queue.backlog.still_waiting(gone))
                queue.tell_watchers()
                queue.wake()
                done += len(gone)
                await self._context.journal.committed()
            matched += len(chosen)
            newest = max([newest, *(entry.serial for entry in chosen)])
            if serials is not None and matched == len(serials):
                break
        if serials is not None and 0 < matched < len(serials):
            left["no such message waits in the queue"] = len(serials) - matched
        return ParkingResult(matched, done, newest, [LeftBehind(*each) for each in left.most_common()])

    def _drop(self, entries: list[Entry]) -> list[Entry]:
        if entries:
            self._queue.count_drop(DROP_CAUSE, len(entries))
            self._trace(trace_log.DROPPED, entries, "on an operator's order")
        return entries

    def _replay(self, entries: list[Entry], options: ReplayOptions, left: Counter[str]) -> list[Entry]:
        gone, links = [], options.links()
        for entry in entries:
            try:
                self._send_back(entry, options, links)
            except (_Stays, Refused) as why:
                left[str(why) if str(why) in left or len(left) < _REASONS_NAMED else "other causes"] += 1
            else:
                gone.append(entry)
        for link in links:
            link.wake()
        return gone

    def _send_back(self, entry: Entry, options: ReplayOptions, links: list[ReplayLink]) -> None:
        if blocked := self._context.backpressure.links_blocked:
            raise _Stays(f"the site takes no messages now: {blocked}")
        cause = cause_of(self._queue.name, entry.message)
        message = self._as_it_was(entry, cause)
        if options.correct is not None:
            message = options.correct(message)
        if options.to_queue is not None:
            target = self._named(options.to_queue)
        elif cause.kind == "exchange":
            self._publish(entry, cause, message, options.rights)
            return
        else:
            target = self._source_of(entry.message, cause, options.rights, links)
            if cause.direction.endswith(REPLY_MARK):
                message.federation_header = FederationHeader("", 0, 0, FederationKind.REPLY)
        options.rights.check_queue(self._vhost.name, Right.WRITE, target.name)
        if target is self._queue:
            raise _Stays("it would come straight back to this queue")
        if not target.has_room(len(message.body)):  # also where it would push out another
            target.run()
            if not target.has_room(len(message.body)):
                raise _Stays(f"queue {target.name!r} is full")
        self._trace(trace_log.REPLAYED, [entry], "with a correction" if options.correct else "")
        message.attempt = self._state.last_serial + 1
        outcome = self._vhost.pipeline.replay(target, message)
        if outcome is not ROUTED:
            raise _Stays(f"queue {target.name!r} did not take it: {outcome.value}")

    def _publish(self, entry: Entry, cause: Cause, message: Message, rights: AdminRights) -> None:
        exchange = self._vhost.exchanges.get(cause.name)
        if exchange is None:
            raise _Stays(f"there is no {cause.source} any more")
        message.exchange = cause.name
        rights.check_message(self._vhost.name, message)
        self._state.last_serial += 1
        message.attempt = self._state.last_serial
        outcome = self._vhost.pipeline.replay(exchange, message)
        if outcome is PublishResult.REFUSED:
            raise _Stays(f"a queue bound to {cause.source} is full")
        if outcome is not ROUTED:
            raise _Stays(f"{cause.source} did not take it: {outcome.value}")
        self._trace(trace_log.REPLAYED, [entry], f"into {cause.source}")

    def _as_it_was(self, entry: Entry, cause: Cause) -> Message:
        message = without_history(entry.message)
        if not message.id:  # so that the id by which it was listed goes on tracing it
            message.minted = traced_id(message, entry.serial, self._state.store_id)
        if cause.death is not None:
            exchange, keys = cause.death.get("exchange"), cause.death.get("routing-keys")
            message.exchange = exchange if isinstance(exchange, str) else ""
            died_in = self._vhost.queues.get(cause.name)
            has_own_key = died_in is not None and died_in.settings.dead_letter_key is None
            if not has_own_key and isinstance(keys, list) and keys and isinstance(keys[0], str):
                message.key = keys[0].encode(errors="replace")
        return message

    def _source_of(self, message: Message, cause: Cause, rights: AdminRights, links: list[ReplayLink]) -> Queue:
        site = self._context.site
        if not cause.kind:
            raise _Stays("it is neither parked nor a dead letter; name a queue to send it to")
        # Parking and dying clear the path, so these are the links that it has crossed since.
        for hop in message.path:
            if cause.death is None or (hop.site, hop.vhost) != (site, self._vhost.name):
                raise _Stays(f"it was moved here from {hop.site}, vhost {hop.vhost!r}; name a queue to send it to")
        if cause.kind == "link":
            rights.check_all_of(self._vhost.name)
            direction = cause.direction.removesuffix(REPLY_MARK) or ("out" if message.origin == site else "in")
            for link in links:
                if link.direction in ("", direction):
                    return self._vhost.ensure_queue(link.queue)
            raise _Stays(f"the route file has no {cause.source} that could take it; name a queue to send it to")
        queue = self._named(cause.name)
        # A header could name any queue.
        if cause.death is not None and queue.settings.dead_letter_exchange is None:
            raise _Stays(f"{cause.source} has no dead-letter exchange; name a queue to send it to")
        return queue

    def _named(self, name: str) -> Queue:
        if name not in self._vhost.queues:
            raise _Stays(f"there is no queue {name!r}")
        return self._vhost.queues[name]

    def _trace(self, kind: int, entries: list[Entry], reason: str) -> None:
        self._context.trace.note_entries(kind, self._vhost.name, entries, self._queue.name, "", self._user, reason)
