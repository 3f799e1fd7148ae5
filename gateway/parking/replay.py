"""Replaying and dropping. Nothing waits between a message's leaving and its arriving, so both are in one commit."""

from collections import Counter
from collections.abc import Callable
from typing import Annotated, Final

from msgspec import Meta, Struct
from msgspec.structs import replace

from broker.api import ROUTED, Broker, Entry, PublishResult, Queue, Vhost
from broker.inspect.scope import OutOfScope, Scope
from broker.model.identity import Right
from broker.model.message import FederationHeader, FederationKind, Message
from broker.model.trace_ids import traced_id
from broker.runtime import trace_log
from gateway.links.failures import REPLY_MARK
from gateway.links.manager import Links
from gateway.links.replays import direction_of, replay_queue
from gateway.links.runner import Link
from gateway.parking.edit import Change, corrected, without_history
from gateway.parking.inspect import Cause, Filter, Text, batches, case_of, cause_of

DROP_CAUSE: Final = "dropped by an operator"
_REASONS_NAMED: Final = 20

Serial = Annotated[int, Meta(ge=0)]


class Choice(Filter, kw_only=True):
    queue: Text
    vhost: str = "/"
    serials: Annotated[list[Serial], Meta(min_length=1, max_length=10_000)] | None = None
    all: bool = False
    up_to: Serial | None = None
    dry_run: bool = False


class ReplayChoice(Choice, kw_only=True):
    to_queue: Text | None = None
    change: Change | None = None


class Left(Struct):
    reason: str
    count: int


class Result(Struct):
    matched: int
    done: int
    up_to: int  # the highest serial among them
    left: list[Left]


class Stays(Exception):
    """Why a message stays where it is."""


class Work:
    """One operator's order for one queue."""

    def __init__(self, broker: Broker, links: Links, vhost: Vhost, queue: Queue, scope: Scope) -> None:
        self._all_links = links
        self._broker = broker
        self._state = broker.context.journal.state
        self._vhost = vhost
        self._queue = queue
        self._scope = scope
        self._user = scope.who.user
        self._left: Counter[str] = Counter()
        self._links: list[Link] = []  # those of the parking queue's name, as of this batch

    async def drop(self, choice: Choice) -> Result:
        return await self._each_batch(choice, self._drop)

    async def replay(self, choice: ReplayChoice) -> Result:
        return await self._each_batch(choice, lambda entries: self._replay(entries, choice))

    async def _each_batch(self, choice: Choice, act: Callable[[list[Entry]], list[Entry]]) -> Result:
        broker, queue, matched, done, newest = self._broker, self._queue, 0, 0, 0
        up_to = self._state.last_serial if choice.up_to is None else choice.up_to
        serials = None if choice.serials is None else set(choice.serials)

        def is_chosen(entry: Entry) -> bool:
            if serials is not None:
                return entry.serial in serials
            # A queue that takes dead letters may also hold ordinary work, which only its serial can name.
            case = case_of(broker, queue, entry)
            return entry.serial <= up_to and bool(case.source) and choice.matches(case)

        async for entries in batches(queue):
            chosen = list(filter(is_chosen, entries))
            if chosen and not choice.dry_run:
                await queue.backlog.at_rest()
                chosen = queue.backlog.still_waiting(chosen)
                gone = act(chosen)
                queue.backlog.withdraw(queue.backlog.still_waiting(gone))
                queue.tell_watchers()
                queue.wake()
                done += len(gone)
                await broker.stored()
            matched += len(chosen)
            newest = max([newest, *(entry.serial for entry in chosen)])
            if serials is not None and matched == len(serials):
                break
        if serials is not None and 0 < matched < len(serials):
            self._left["no such message waits in the queue"] = len(serials) - matched
        return Result(matched, done, newest, [Left(reason, count) for reason, count in self._left.most_common()])

    def _drop(self, entries: list[Entry]) -> list[Entry]:
        if entries:
            self._queue.count_drop(DROP_CAUSE, len(entries))
            self._note(trace_log.DROPPED, entries, "on an operator's order")
        return entries

    def _replay(self, entries: list[Entry], choice: ReplayChoice) -> list[Entry]:
        gone = []
        owner = self._queue.name.rpartition(".")[0]
        every = (link for links in self._all_links.by_name.values() for link in links)
        self._links = [link for link in every if (link.name, link.shovel.vhost) == (owner, self._vhost.name)]
        for entry in entries:
            try:
                self._send_back(entry, choice)
            except (Stays, OutOfScope) as why:
                self._left[
                    str(why) if str(why) in self._left or len(self._left) < _REASONS_NAMED else "other causes"
                ] += 1
            else:
                gone.append(entry)
        for link in self._links:
            link.take_replays()
        return gone

    def _send_back(self, entry: Entry, choice: ReplayChoice) -> None:
        if blocked := self._broker.backpressure.links_blocked:
            raise Stays(f"the site takes no messages now: {blocked}")
        cause = cause_of(self._queue.name, entry.message)
        message = self._as_it_was(entry, cause)
        if choice.change is not None:
            message = corrected(message, choice.change, self._user)
        if choice.to_queue is None and cause.kind == "exchange":
            self._publish(entry, cause, message)
            return
        target = self._named(choice.to_queue) if choice.to_queue else self._source_of(entry.message, cause)
        self._scope.check_queue(self._vhost.name, Right.WRITE, target.name)
        if not choice.to_queue and cause.way.endswith(REPLY_MARK):
            message.federation_header = FederationHeader("", 0, 0, FederationKind.REPLY)
        if target is self._queue:
            raise Stays("it would come straight back to this queue")
        if not target.has_room(len(message.body)):  # also where it would push out another
            target.run()
            if not target.has_room(len(message.body)):
                raise Stays(f"queue {target.name!r} is full")
        self._note(trace_log.REPLAYED, [entry], "with a correction" if choice.change else "")
        message.attempt = self._state.last_serial + 1
        outcome = self._vhost.pipeline.enqueue(target, message, True, True, 0)
        if outcome is not ROUTED:
            raise Stays(f"queue {target.name!r} did not take it: {outcome.value}")

    def _publish(self, entry: Entry, cause: Cause, message: Message) -> None:
        exchange = self._vhost.exchanges.get(cause.name)
        if exchange is None:
            raise Stays(f"there is no {cause.source} any more")
        self._scope.check(
            self._vhost.name, lambda authorizer: authorizer.check_message(replace(message, exchange=cause.name))
        )
        self._state.last_serial += 1
        message.exchange, message.attempt = cause.name, self._state.last_serial
        outcome = self._vhost.pipeline.publish(exchange, message, True, True)
        if outcome is PublishResult.REFUSED:
            raise Stays(f"a queue bound to {cause.source} is full")
        if outcome is not ROUTED:
            raise Stays(f"{cause.source} did not take it: {outcome.value}")
        self._note(trace_log.REPLAYED, [entry], f"into {cause.source}")

    def _as_it_was(self, entry: Entry, cause: Cause) -> Message:
        message = without_history(entry.message)
        if not message.id:  # so that the id by which it was listed goes on tracing it
            message.minted = traced_id(message, entry.serial, self._broker.store_id)
        if cause.death is not None:
            exchange, keys = cause.death.get("exchange"), cause.death.get("routing-keys")
            message.exchange = exchange if isinstance(exchange, str) else ""
            died_in = self._vhost.queues.get(cause.name)
            has_own_key = died_in is not None and died_in.settings.dead_letter_key is None
            if not has_own_key and isinstance(keys, list) and keys and isinstance(keys[0], str):
                message.key = keys[0].encode(errors="replace")
        return message

    def _source_of(self, message: Message, cause: Cause) -> Queue:
        if not cause.kind:
            raise Stays("it is neither parked nor a dead letter; name a queue to send it to")
        # Parking and dying clear the path, so these are the links that it has crossed since.
        for hop in message.path:
            if cause.death is None or (hop.site, hop.vhost) != (self._broker.site, self._vhost.name):
                raise Stays(f"it was moved here from {hop.site}, vhost {hop.vhost!r}; name a queue to send it to")
        if cause.kind == "link":
            self._scope.check_all_of(self._vhost.name)
            return self._vhost.ensure_queue(replay_queue(self._link_of(message, cause).shovel))
        queue = self._named(cause.name)
        # A header could name any queue.
        if cause.death is not None and queue.settings.dead_letter_exchange is None:
            raise Stays(f"{cause.source} has no dead-letter exchange; name a queue to send it to")
        return queue

    def _link_of(self, message: Message, cause: Cause) -> Link:
        direction = cause.way.removesuffix(REPLY_MARK) or ("out" if message.origin == self._broker.site else "in")
        for link in self._links:
            if direction_of(link.shovel) in ("", direction):
                return link
        raise Stays(f"the route file has no {cause.source} that could take it; name a queue to send it to")

    def _named(self, name: str) -> Queue:
        if name not in self._vhost.queues:
            raise Stays(f"there is no queue {name!r}")
        return self._vhost.queues[name]

    def _note(self, kind: int, entries: list[Entry], reason: str) -> None:
        self._broker.context.trace.note_entries(
            kind, self._vhost.name, entries, self._queue.name, "", self._user, reason
        )
