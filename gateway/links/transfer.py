"""The messages between one open source and whichever destination is open.

A message is held from its arrival until it is finished: taken, parked or dropped. When a destination fails, the source
stays open and what is held goes to the next one in the same order; other brokers would count each return as a failed
delivery. Nothing here waits, so each step is whole within one commit.

While nothing can be sent, what came from this site's store is paged out. It stays in `held`, and arrives anew.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Final

from msgspec.structs import replace

from adapters.link.contract import (
    Delivery,
    Destination,
    DestinationInfo,
    LineDown,
    LinkError,
    Nack,
    PoisonSuspected,
    Pushback,
    SiteSender,
    Source,
    SourceInfo,
)
from adapters.link.local.queue import BYTES_IN_FLIGHT, LocalSource
from adapters.link.local.stream import LocalStreamSource
from adapters.link.steps import Step, Stop, StopAction, run_steps
from broker.api import Broker, TokenBucket
from broker.model.message import Message
from gateway.links.dedup import UNDECIDED, LinkDedup
from gateway.links.failures import FailureHandler
from gateway.links.replays import Replays
from gateway.links.retry import PoisonDetector
from gateway.links.rewrite import Rewriter
from gateway.links.state import LinkState
from gateway.routes.model import Shovel

# So few stay in the processor's cache from dedup to encoding.
_BATCH: Final = 256
_READ_AHEAD: Final = 512  # messages, once dedup needs the disk for one
_PAGED_OUT: Final = Message("", b"", b"")


class Transfer:
    """Moves one open source's messages through its steps and dedup to the destination, and settles them."""

    _rewriter: Rewriter

    def __init__(
        self,
        broker: Broker,
        shovel: Shovel,
        link_state: LinkState,
        buckets: Sequence[TokenBucket],
        source: Source,
        source_info: SourceInfo,
        steps: Sequence[Step],
    ) -> None:
        self.source = source
        self.source_info = source_info
        self.held: dict[int, Delivery] = {}  # as they came, in order
        self.in_flight: dict[int, bytes] = {}  # sent and unanswered, each with its dedup mark
        self.finished = 0
        self.progressed_at = broker.clock.now()
        self._broker = broker
        self._shovel = shovel
        self._link_state = link_state
        self._buckets = buckets
        self._steps = list(steps)
        self._stepped: dict[int, Delivery | Stop] = {}  # what the steps made of each held message
        self._destination: Destination | None = None
        self._is_paused = False
        self._is_closed = False
        self._is_pumping = False
        self._awaits_ids = False
        self._credit = 0
        self._held_bytes = 0
        self._paged_out: set[int] = set()
        self._has_drawn = False  # since it last paged out
        self._timed: dict[int, int] = {}  # when each held message with a time to live arrived
        self._waiting: deque[Delivery] = deque()
        self._dedup = (
            None if link_state.dedup is None else LinkDedup(link_state, link_state.dedup, source_info.place.site)
        )
        self._pacer = link_state.pacer
        self._pacer.source_opened()
        self._send_alone: Callable[[list[Delivery]], None] | None = None
        self.poison = PoisonDetector(shovel.retry.attempts)
        self._timer: asyncio.TimerHandle | None = None
        self._expected = set(source_info.unsettled)  # what the source has yet to send again
        self._site: SiteSender | None = None
        self._window = shovel.window  # or less, to suit a line
        self._taken_before: set[int] = set()
        self._records_in_doubt = False
        self._local = source if isinstance(source, LocalSource | LocalStreamSource) else None
        self._is_local = self._local is not None
        self.replays = Replays(broker, shovel, self.arrived, self.lost)
        self.replays.open()
        self._failures = FailureHandler(broker, shovel, link_state, source_info, self.replays.held)
        self._is_relay = not self._is_local and shovel.destination.remote is not None

    # From the runner

    def unsettled(self) -> list[int]:
        return list(self._expected.union(self.held, self.replays.held))

    def connect(self, destination: Destination, destination_info: DestinationInfo) -> None:
        link_state = self._link_state
        self._destination, self._send_alone = destination, destination_info.send_alone
        self._site = site = destination_info.site
        self._window = window = self._shovel.window
        self._pacer.connected(min(destination_info.at_once or window, window), destination_info.has_quota)
        self.poison.connected(destination_info.has_quota)
        self._rewriter = Rewriter(
            self._broker.site, self._shovel, self.source_info, destination_info, self._broker.store_id
        )
        self._failures.peer, self._failures.site = destination_info.place.site, site
        self._records_in_doubt = site is not None and not self.source_info.store
        self._taken_before = set(destination_info.taken).intersection(self.unsettled())
        if link_state.in_doubt and self._dedup is not None:
            earlier = [serial for serial in destination_info.taken if serial not in self._taken_before]
            self._dedup.resolve_in_doubt(earlier, self._taken_before)
        elif link_state.in_doubt:  # the link has lost its dedup
            link_state.in_doubt = {}
            link_state.save_in_doubt()
        self._waiting = deque([delivery for delivery in self.held.values() if delivery.serial not in self._paged_out])
        if (probe := self.poison.probe) is not None:
            self._put_first(probe)
        if site is not None:
            site.set_paused(self._is_paused)
            site.start(self, self._rewriter.stamp, self._local, self.unsettled())
        self.progressed()
        self._pump()

    def disconnect(self, error: LinkError) -> None:
        self._leave_destination()
        in_flight, self.in_flight = self.in_flight, {}
        if self._dedup is not None:
            self._dedup.disconnect()
        self._waiting.clear()
        if not isinstance(error, LineDown):  # between sites, the line has a window of its own
            self._pacer.failed()
        if (suspects := self.poison.suspects(error, in_flight)) and isinstance(error, PoisonSuspected):
            self._suspect(suspects, error)
        self._update_credit()

    def set_paused(self, on: bool) -> None:
        self._is_paused = on
        if self._site is not None:
            self._site.set_paused(on)
        self.progressed()
        self._pump()

    def close(self) -> None:
        self._is_closed = True
        self._leave_destination()
        self.replays.close()
        if self._timer is not None:
            self._timer.cancel()

    # From the source

    def arrived(self, deliveries: list[Delivery]) -> None:
        if self._steps:
            self._stepped.update(run_steps(self._steps, deliveries))
        held, size = self.held, 0
        for delivery in deliveries:
            held[delivery.serial] = delivery
            size += len(delivery.message.body)
            if delivery.message.ttl_ms >= 0:
                self._timed[delivery.serial] = self._broker.clock.now()
        self._held_bytes += size
        if self._expected:
            self._expected.difference_update([delivery.serial for delivery in deliveries])
        if self._destination is not None:
            self._waiting.extend(deliveries)
        if self._paged_out:
            probe = self.poison.probe
            was_awaited = probe in self._paged_out
            self._paged_out.difference_update([delivery.serial for delivery in deliveries])
            if was_awaited and probe is not None:
                self._put_first(probe)
        if not self.in_flight:
            self.progressed()
        self._pump()

    def lost(self, serials: list[int]) -> None:
        self._expected.difference_update(serials)
        if self._paged_out and (gone := list(self._paged_out.intersection(serials))):
            self._give_up(gone)
        self._taken_before.difference_update(serials)
        if self._site is not None:
            self._site.forget(serials)

    # From the destination

    def answered(self, taken: list[int], nacks: Sequence[Nack] = ()) -> None:
        in_flight, dedup = self.in_flight, self._dedup
        done: list[int] = []
        marks: list[bytes] = []
        for serial in taken:
            if (mark := in_flight.pop(serial, None)) is not None:
                done.append(serial)
                marks.append(mark)
        self._link_state.counters.moved += len(done)
        if dedup is not None:
            dedup.passed(marks)
        for nack in nacks:
            if nack.serial in in_flight:
                marks.append(in_flight.pop(nack.serial))
                done.append(nack.serial)
                self._failures.nacked(self.held[nack.serial], nack)
        if dedup is not None:
            self._waiting.extendleft(reversed(dedup.answered(marks)))
        self.poison.answered(len(done))
        self._pacer.answered(len(done))
        self._finish(done)
        self._pump()

    def pushed_back(self, pushback: Pushback) -> None:
        self._pacer.pushed_back(pushback)

    def progressed(self) -> None:
        self.progressed_at = self._broker.clock.now()

    # From another site's sender

    def set_window(self, window: int) -> None:
        self._window = min(window, self._shovel.window)
        self._update_credit()

    def oldest_ms(self) -> int:
        return 0 if (report := self.source.report()) is None else report.oldest_ms

    def refill_wait(self, size: int) -> float:
        delay = max([bucket.wait() for bucket in self._buckets], default=0.0)
        for bucket in () if delay else self._buckets:
            bucket.spend(1, size)
        return delay

    def refill_refused(self, delivery: Delivery, nack: Nack) -> None:
        self._failures.nacked(delivery, nack)
        self._link_state.save_counters()

    def receiver_lost(self, lost: int, newer: int) -> None:
        if self._dedup is not None:
            self._dedup.forget(lost, newer)

    def _leave_destination(self) -> None:
        site, self._site, self._destination = self._site, None, None
        if site is not None:
            site.close()

    def _pump(self) -> None:
        if self._is_pumping or self._is_closed:
            return
        self._is_pumping = True
        try:
            while (destination := self._destination) is not None and not self._is_paused:
                done: list[int] = []
                batch = self._next_batch(done)
                self._finish(done)
                if not batch:
                    break
                self._send(destination, batch)
        finally:
            self._is_pumping = False
        if self._site is not None and self._waiting and (self.poison.alone or len(self.in_flight) >= self._pacer.limit):
            self._site.hurry()
        self._update_credit()

    def _next_batch(self, done: list[int]) -> list[Delivery]:
        """Takes from the waiting what may be sent now. Those that need not be go into `done`."""
        waiting, in_flight, dedup, rewriter = self._waiting, self.in_flight, self._dedup, self._rewriter
        limit = 1 if self.poison.alone else min(self._pacer.limit, len(in_flight) + _BATCH)
        batch: list[Delivery] = []
        if self._awaits_ids or (self._paged_out and self.poison.probe in self._paged_out):
            return batch
        while waiting and len(in_flight) < limit and not (self._buckets and self._must_wait()):
            delivery = waiting.popleft()
            serial = delivery.serial
            mark = b"" if dedup is None else dedup.mark(delivery)
            if self._taken_before and serial in self._taken_before:
                # Nothing may stop it now. The sender answers it without sending, and keeps it as delivered.
                self._taken_before.remove(serial)
                stepped = self._stepped.get(serial)
                in_flight[serial] = mark
                batch.append(stepped if isinstance(stepped, Delivery) else delivery)
                break
            if mark and dedup is not None:
                if dedup.holds_back(delivery, mark):
                    continue
                if (stop := dedup.stop_for(mark)) is UNDECIDED:
                    waiting.appendleft(delivery)
                    self._awaits_ids = True
                    dedup.read_ahead(islice(waiting, _READ_AHEAD), self._ids_read)
                    break
                if stop is not None:
                    self._failures.stop(delivery, stop)
                    done.append(serial)
                    continue
            if self._timed and serial in self._timed:
                delivery = replace(delivery, age_ms=delivery.age_ms + self._broker.clock.now() - self._timed[serial])
            rewritten = rewriter.rewrite(delivery, self._stepped[serial] if self._steps else delivery)
            if isinstance(rewritten, Stop):
                self._failures.stop(delivery, rewritten)
                done.append(serial)
                continue
            in_flight[serial] = mark
            if mark and dedup is not None:
                dedup.sent(mark)
            for bucket in self._buckets:
                bucket.spend(1, len(rewritten.message.body))
            batch.append(rewritten)
        return batch

    def _send(self, destination: Destination, batch: list[Delivery]) -> None:
        self._failures.sent(batch)
        if self._records_in_doubt and self._dedup is not None:
            self._dedup.add_in_doubt({each.serial: mark for each in batch if (mark := self.in_flight[each.serial])})
            self._once_stored(destination, lambda: destination.send(batch))
        elif self._send_alone is not None and self.poison.alone:
            self._send_alone(batch)
        else:
            destination.send(batch)

    def _once_stored(self, destination: Destination, step: Callable[[], None]) -> None:
        self._broker.after_commit(lambda: step() if self._destination is destination else None)

    def _finish(self, serials: list[int]) -> None:
        if not serials:
            return
        link_state, pop = self._link_state, self.held.pop
        if self._is_relay:  # else a queue here tells the trace
            self._failures.settled([self.held[serial] for serial in serials])
        self._held_bytes -= sum([len(pop(serial).message.body) for serial in serials])
        if link_state.in_doubt:
            link_state.save_in_doubt()
        self.poison.finished(serials)
        for by_serial in (self._timed, self._stepped, link_state.in_doubt):
            if by_serial:
                for serial in serials:
                    by_serial.pop(serial, None)
        self.finished += len(serials)
        self.progressed()
        link_state.save_counters()
        if self.replays.held and not (serials := self.replays.settle(serials)):
            return
        if self.source_info.store:
            self.source.settle(serials)
        else:
            self._broker.after_commit(lambda: None if self._is_closed else self.source.settle(serials))

    def _most_bytes(self) -> int:
        """A site, this one or another, rations what its queues give to links."""
        return BYTES_IN_FLIGHT if self.source_info.store else self._broker.backpressure.source_bytes()

    def _update_credit(self) -> None:
        has_room = self._held_bytes < self._most_bytes() * (2 if self._credit else 1)
        credit = self._window if self._destination is not None and has_room and not self._is_paused else 0
        if credit != self._credit and not self._is_closed:
            self._credit = credit
            self.source.set_credit(credit)
            self.replays.set_credit(credit)
        if credit:
            self._has_drawn = True
        elif self._has_drawn and (self._destination is None or self._is_paused) and not self.in_flight:
            self._page_out()

    def _page_out(self) -> None:
        self._has_drawn = False
        for serial, delivery in self.held.items():
            if self._is_local or serial in self.replays.held:
                self._held_bytes -= len(delivery.message.body)
                self.held[serial] = Delivery(serial, _PAGED_OUT)
                self._paged_out.add(serial)
                self._stepped.pop(serial, None)
        self._waiting = deque([delivery for delivery in self._waiting if delivery.serial not in self._paged_out])
        self.replays.page_out()
        if self._local is not None:
            self._local.page_out()

    def _put_first(self, serial: int) -> None:
        if serial not in self._paged_out:
            self._waiting = deque(sorted(self._waiting, key=lambda delivery: delivery.serial != serial))
        elif serial in self.replays.held:
            self.replays.put_first(serial)
        elif self._local is not None:
            self._local.put_first(serial)

    def _give_up(self, serials: list[int]) -> None:
        """They were paged out, and their source has lost them since, and counted that."""
        for serial in serials:
            self._paged_out.remove(serial)
            self._timed.pop(serial, None)
            del self.held[serial]
        self.poison.finished(serials)
        self._pump()

    def _must_wait(self) -> bool:
        delay = max(bucket.wait() for bucket in self._buckets)
        if delay > 0:
            self._rest(delay)
        return delay > 0

    def _rest(self, seconds: float) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(seconds, self._rested)

    def _ids_read(self) -> None:
        self._awaits_ids = False
        if not self.in_flight:
            self.progressed()
        self._pump()

    def _rested(self) -> None:
        self._timer = None
        if not self.in_flight:
            self.progressed()
        self._pump()

    def _suspect(self, serials: list[int], error: PoisonSuspected) -> None:
        """Only a failure with one message in flight, or one that names its message, counts against that message."""
        report, has_no_room = self.source.report(), len(self.held) >= self._shovel.window
        is_full = (
            has_no_room or self._held_bytes >= self._most_bytes() or bool(report and report.backlog > len(self.held))
        )
        is_replay, now = serials[0] in self.replays.held, self._broker.clock.now()
        if reason := self.poison.failed(error, serials, self.held, is_full, is_replay, now):
            self._failures.stop(self.held[serials[0]], Stop(StopAction.PARK, reason))
            self._finish(serials)
