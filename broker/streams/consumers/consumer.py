"""One consumer of a stream: it hands each message to one of its members, again and again until that is acknowledged."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Final

from msgspec import msgpack
from msgspec.structs import replace

from broker.model.clock import Timer
from broker.model.dead_letter import DELIVERY_LIMIT, REJECTED
from broker.model.stream_settings import MISSED, ReaderInfo, StreamEntry
from broker.runtime.context import Context
from broker.runtime.token_bucket import TokenBucket
from broker.store.records import Records
from broker.streams.consumers.cursor import BATCH, Cursor
from broker.streams.consumers.member import GroupDelivery, GroupMember
from broker.streams.consumers.model import NEVER, Acks, ConsumerSettings, Definition, PendingDelivery
from broker.streams.consumers.pending import PendingDeliveries, PendingTotal, wait_of
from broker.streams.stream import Stream

log = logging.getLogger("crossdock.broker")

_REMOVED: Final = "removed from the stream before its acknowledgement"
_FEW_IN_FLIGHT: Final = 16
_IDLE_COUNT_MS: Final = 1000
_SHORTEST_SWEEP_MS: Final = 10
_SWEPT_PER_MS: Final = 100  # a sweep looks at every flight, so with many it must come less often

# The parts of a durable consumer, each a record since each changes at its own rate. Any other is a run of deliveries.
DEFINITION: Final = -1
PROGRESS: Final = -2
PICKS: Final = -3


def save_part(
    records: Records, kind: str, owner: tuple[str, str], part: int, encode: Callable[[], bytes | None]
) -> None:
    """`owner` is the id of the consumer's stream, and its name."""
    records.put_later(_record_kind(kind), msgpack.encode((*owner, part)), encode)


def recall(records: Records, kind: str) -> dict[tuple[str, str], dict[int, bytes]]:
    """The parts of each consumer, by its stream's id and its name."""
    found: dict[tuple[str, str], dict[int, bytes]] = {}
    decode = msgpack.Decoder(tuple[str, str, int]).decode
    for key, value in records.take(_record_kind(kind)).items():
        stream_id, name, part = decode(key)
        found.setdefault((stream_id, name), {})[part] = value
    return found


def _record_kind(kind: str) -> str:
    return f"{kind} consumer"


class ConsumerGroup:
    """A named position in a stream, whose members share its messages and acknowledge each."""

    def __init__(
        self, context: Context, kind: str, total: PendingTotal, stream: Stream, what: Definition, at: Cursor
    ) -> None:
        self.stream = stream
        self.name = what.name
        self.definition = what
        self.settings = what.settings
        self.cursor = at
        self.pending = PendingDeliveries(total, lambda run: self._save(run, partial(self.pending.encode, run)))
        self.members: deque[GroupMember] = deque()
        self.deliveries = 0
        self.is_closed = False
        self.on_delete: list[Callable[[], None]] = []
        self._journal = context.journal
        self._drops = context.drops
        self._output = context.backpressure.output
        self._clock = context.clock
        self._kind = kind
        self._total = total
        self._site_in_flight = context.stream_limits.in_flight
        self._records = context.records if what.settings.is_durable else None
        self._bucket: TokenBucket | None = None
        self._task: asyncio.Task[None] | None = None
        self._turn = asyncio.Lock()  # for the cursor
        self._is_woken = False
        self._timer = Timer(context.clock, self._pass_time)
        self._sweep_at = NEVER
        self._used_at = self._clock.now()
        self._replay_end = stream.last
        self._replayed: tuple[int, int] | None = None  # the last one's own time, and when it went out, both in ms
        self._apply(what.settings)
        stream.deletion_watchers.add(self.delete)
        stream.readers.add(self._describe)

    def configure(self, settings: ConsumerSettings) -> None:
        """Whether it is durable cannot change."""
        self.definition = replace(self.definition, settings=settings)
        self._apply(settings)
        self.save()

    def save(self) -> None:
        self._save(DEFINITION, lambda: msgpack.encode(self.definition))
        self._save_picks()
        self._save_progress()

    def restore(self, deliveries: int, runs: dict[int, bytes]) -> None:
        self.deliveries = deliveries
        self.pending.restore(runs)
        self.removed(True)

    def delete(self) -> None:
        if self.is_closed:
            return
        self.close()
        self.pending.remove_all(self.pending.sequences())
        for part in (DEFINITION, PROGRESS, PICKS):
            self._save(part, lambda: None)
        for member in list(self.members):
            member.ended()
        for callback in self.on_delete:
            callback()

    def close(self) -> None:
        """Stop, leaving what is stored."""
        self.is_closed = True
        self.stream.watchers.discard(self.wake)
        self.stream.deletion_watchers.discard(self.delete)
        self.stream.followers.discard(self)
        self.cursor.close()
        self.stream.readers.discard(self._describe)
        self._timer.cancel()
        if self._task is not None:
            self._task.cancel()

    def position(self) -> int:
        """The next sequence number that it is to look at."""
        self._pass_unwanted()
        return self.cursor.position

    async def count_lag(self, seconds: float) -> int:
        """Exact, unless counting what matches the filter takes longer than this."""
        if self.cursor.needs_counting():
            deadline, is_first = self._clock.now() + seconds * 1000, True
            async with self._turn:
                while await self.cursor.count_some(is_first) and self._clock.now() < deadline:
                    is_first = False
            self.count_drop(MISSED, self.cursor.take_lost())
            self._note_need()
        return self.cursor.lag()

    # For members

    def join(self, member: GroupMember) -> None:
        self.members.append(member)
        self._watch_commits()
        self.call_at(member.pass_time(self._clock.now()))
        self.wake()

    def leave(self, member: GroupMember) -> None:
        self._pass_unwanted()
        self.members.remove(member)
        if not self.members:
            self._output.waiting.pop(self.wake, None)
        self._watch_commits()
        self._used_at = self._clock.now()
        self.call_at(self._unused_at())

    def wake(self) -> None:
        self._is_woken = True
        if self._task is None and not self.is_closed:
            self._task = asyncio.get_running_loop().create_task(self._run())

    def call_at(self, moment: int) -> None:
        """The consumer's one timer serves all its messages and members."""
        if moment < NEVER and not self.is_closed:
            self._timer.set(moment)

    def acknowledge(self, sequence: int) -> None:
        if self.settings.acks is Acks.ALL:
            self.pending.remove_before(sequence + 1)
        else:
            self.pending.remove(sequence)
        self._settled()

    def reject(self, sequence: int) -> None:
        if self.pending.remove(sequence):
            self.count_drop(REJECTED, 1)
        self._settled()

    def retry(self, sequence: int, delay_ms: int) -> None:
        flight, now = self.pending.get(sequence), self._clock.now()
        if flight is not None:
            self.pending.wait_from(flight, now + delay_ms - wait_of(flight, self.settings.ack_waits_ms))
            if delay_ms:
                self._sweep_by(now + delay_ms)
            else:
                self._expire(flight)
        self._settled()

    def extend(self, sequence: int) -> None:
        """Its wait starts anew."""
        self._used_at = now = self._clock.now()
        if (flight := self.pending.get(sequence)) is not None:
            self.pending.wait_from(flight, now)
            self._sweep_by(now + wait_of(flight, self.settings.ack_waits_ms))

    # For the stream

    def arrived(self, sequences: list[int]) -> None:
        self.cursor.arrived(sequences)
        self._look_again()

    def removed(self, has_holes: bool) -> None:
        pending, stream, missed = self.pending, self.stream, self.cursor.missed
        self.cursor.note_removal(has_holes)
        if self.cursor.missed > missed and not self.settings.patterns:
            self.count_drop(MISSED, self.cursor.missed - missed)
            self._save_progress()
        self.count_drop(MISSED, self.cursor.take_lost())  # with a filter but no list, the next count tells
        gone = pending.remove_before(stream.first)
        if has_holes:
            gone += pending.remove_all([sequence for sequence in pending.sequences() if not stream.holds(sequence)])
        self.count_drop(_REMOVED, gone)
        self._look_again()

    def _look_again(self) -> None:
        self._note_need()
        if self.members and not self.cursor.is_at_end():
            self.wake()
        elif self.cursor.needs_counting():
            self.call_at(self._clock.now() + _IDLE_COUNT_MS)

    # Delivering

    async def _run(self) -> None:
        try:
            while self._is_woken:
                self._is_woken = False
                async with self._turn:
                    await self._step()
                self.count_drop(MISSED, self.cursor.take_lost())
                self._note_need()
                if self._is_woken:
                    await asyncio.sleep(0)  # a read from memory does not yield
        except Exception as error:
            self._journal.fail(error)
        finally:
            self._task = None

    async def _step(self) -> None:
        room = self._room()
        if room and self.pending.overdue:
            await self._deliver_again(room)
        elif room and (allowed := self._allowance()) > 0 and not self.cursor.is_at_end():
            await self._deliver_new(min(room, allowed))
        else:
            if not self.pending.overdue and (self.cursor.is_at_end() or self._allowance() <= 0):
                for member in list(self.members):
                    member.caught_up()
            if self.cursor.needs_counting() and await self.cursor.count_some():
                self._is_woken = True
            elif self.cursor.needs_counting():
                self.call_at(self._clock.now() + _IDLE_COUNT_MS)

    def _room(self) -> int:
        if self._is_too_fast():
            return 0
        room = 0
        for member in list(self.members):
            room += member.room()
            if room >= BATCH:
                return BATCH
        return room

    def _allowance(self) -> int:
        if self.settings.acks is Acks.NONE:
            return BATCH
        most = self.settings.max_in_flight
        if self._total.flights >= self._site_in_flight:
            most = min(most, _FEW_IN_FLIGHT)
        return most - self.pending.count

    async def _deliver_new(self, limit: int) -> None:
        cursor, had_picks, start = self.cursor, bool(self.cursor.picks), self.cursor.position
        entries, end = await cursor.read(limit)
        if self.stream.first > cursor.position:  # the commit that tells of it would come after the cursor has moved on
            self.removed(False)
        if self._hand_out(entries):
            cursor.skip_to(end)
            self._is_woken = True
        if entries and cursor.position != start:  # what the filter passed over is not worth a commit
            self._save_progress()
        if had_picks and not cursor.picks:
            self._save_picks()
            self._save_progress()

    def _hand_out(self, entries: list[StreamEntry]) -> bool:
        """For the first time. False if some were not taken."""
        cursor, settings, is_whole = self.cursor, self.settings, True
        now, lag = self._clock.now(), cursor.lag()
        keeps_intervals, needs_acks = settings.keeps_intervals, settings.acks is not Acks.NONE
        for entry in entries:
            sequence = entry.sequence
            if sequence < cursor.position:  # removed during the read
                continue
            lag = max(lag - 1, 0)
            is_early = keeps_intervals and self._is_early(entry, now)
            if is_early or not self._offer(GroupDelivery(entry, 1, self.deliveries + 1, lag, now)):
                is_whole = False
                break
            cursor.pass_over(sequence)
            if needs_acks:
                self.pending.add(PendingDelivery(sequence, self.deliveries, 1, now))
            if keeps_intervals:
                self._replayed = entry.time_us // 1000, now
        if self.pending.count:
            self._sweep_by(now + settings.ack_waits_ms[0])
        return is_whole

    async def _deliver_again(self, limit: int) -> None:
        pending = self.pending
        sequences = sorted(islice(pending.overdue, limit))
        entries, end = await self.stream.read_these(sequences)
        found = {entry.sequence for entry in entries}
        gone = pending.remove_all([each for each in sequences if each < end and each not in found])
        self.count_drop(_REMOVED, gone)
        now, lag = self._clock.now(), self.cursor.lag()
        for entry in entries:
            if entry.sequence in pending.overdue and (flight := pending.get(entry.sequence)) is not None:
                if not self._offer(GroupDelivery(entry, flight.count + 1, self.deliveries + 1, lag, now)):
                    break
                pending.deliver_again(flight, now)
                self._sweep_by(now + wait_of(flight, self.settings.ack_waits_ms))
        else:
            self._is_woken = True
        self._save_progress()

    def _offer(self, delivery: GroupDelivery) -> bool:
        members, bucket = self.members, self._bucket
        if bucket is not None and self._is_too_fast():
            return False
        for _ in range(len(members)):
            if not members:
                break
            member = members[0]
            if len(members) > 1:
                members.rotate(-1)
            try:
                is_taken = member.take(delivery)
            except Exception:
                log.exception("a delivery failed")
                member.ended()
                continue
            if is_taken:
                self.deliveries += 1
                if bucket is not None:
                    bucket.spend(1, len(delivery.entry.message.body))
                return True
        return False

    def _is_too_fast(self) -> bool:
        if self._bucket is None or not self._bucket.wait():
            return False
        self._bucket.when_ready(self.wake)
        return True

    def _is_early(self, entry: StreamEntry, now: int) -> bool:
        if self._replayed is None or entry.sequence > self._replay_end:
            return False
        due = self._replayed[1] + entry.time_us // 1000 - self._replayed[0]
        if due > now:
            self.call_at(due)
        return due > now

    # Time

    def _pass_time(self) -> None:
        now = self._clock.now()
        if now >= self._unused_at():
            self.delete()
            return
        if now >= self._sweep_at:
            expired, soonest = self.pending.expired(now, self.settings.ack_waits_ms)
            for flight in expired:
                self._expire(flight)
            self._sweep_at = max(soonest, now + _SHORTEST_SWEEP_MS + self.pending.count // _SWEPT_PER_MS)
        moments = [member.pass_time(now) for member in list(self.members)]
        self.call_at(min(self._sweep_at, self._unused_at(), *moments))
        self.wake()

    def _sweep_by(self, moment: int) -> None:
        if moment < self._sweep_at:
            self._sweep_at = moment
            self.call_at(moment)

    def _unused_at(self) -> int:
        return NEVER if self.members or self.settings.unused_ms is None else self._used_at + self.settings.unused_ms

    def _expire(self, flight: PendingDelivery) -> None:
        most = self.settings.max_deliveries
        if most is not None and flight.count >= most:
            self.pending.remove(flight.sequence)
            self.count_drop(DELIVERY_LIMIT, 1)
        else:
            self.pending.overdue[flight.sequence] = None

    # Bookkeeping

    def _apply(self, settings: ConsumerSettings) -> None:
        self.settings = settings
        self._pass_unwanted()
        self.cursor.set_filter(settings.patterns)
        self.stream.followers.add(self, settings.patterns)
        self._note_need()
        self._watch_commits()
        self._bucket = None if settings.rate is None else TokenBucket(settings.rate)
        self._used_at = self._clock.now()
        self._sweep_by(self._used_at)

    def _settled(self) -> None:
        if not self.members:  # else it is in use until the last one leaves
            if self.settings.unused_ms is not None:
                self._used_at = self._clock.now()
        elif not self._is_woken and (self.pending.overdue or not self.cursor.is_at_end()):
            self.wake()

    def _pass_unwanted(self) -> None:
        """Without a member it stays where it is, so that a new filter finds what came meanwhile."""
        if self.members:
            self.cursor.skip_unwanted()

    def _watch_commits(self) -> None:
        if self.members and not self.settings.patterns and not self.is_closed:
            self.stream.watchers.add(self.wake)
        else:
            self.stream.watchers.discard(self.wake)

    def _note_need(self) -> None:
        oldest, need = self.pending.oldest(), self.cursor.next_wanted()
        if oldest is not None:
            need = min(need, oldest.sequence)
        if need < NEVER and not self.is_closed:
            self.stream.followers.needs(self, need)

    def count_drop(self, cause: str, number: int) -> None:
        if number:
            self._drops.count(cause, f"consumer {self.name!r} of stream {self.stream.name!r}", number)

    def _describe(self) -> ReaderInfo:
        cursor, flights, is_durable = self.cursor, self.pending.count, self.settings.is_durable
        return ReaderInfo(self.name, self._kind, self.position(), cursor.lag(), flights, is_durable, cursor.missed)

    def _save_progress(self) -> None:
        self._save(PROGRESS, lambda: msgpack.encode((self.cursor.position, self.deliveries)))

    def _save_picks(self) -> None:
        self._save(PICKS, lambda: msgpack.encode((self.cursor.picks, self.cursor.picks_end)))

    def _save(self, part: int, encode: Callable[[], bytes | None]) -> None:
        if self._records is not None:
            save_part(self._records, self._kind, (self.stream.id, self.name), part, encode)
