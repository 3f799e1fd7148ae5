"""The deliveries of one consumer that wait for their acknowledgement."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Final

from msgspec import msgpack

from broker.streams.consumers.model import NEVER, PendingDelivery

# They are stored in runs of sequence numbers, so that a commit rewrites only the runs that changed.
_RUN_BITS: Final = 8


_decode_run: Final = msgpack.Decoder(list[PendingDelivery]).decode


class PendingTotal:
    """How many deliveries are pending, of all consumers together."""

    def __init__(self) -> None:
        self.flights = 0


class PendingDeliveries:
    """Those of one consumer, stored in runs."""

    def __init__(self, total: PendingTotal, changed: Callable[[int], None]) -> None:
        """`changed` is told of a run once, until that is encoded."""
        self.count = 0
        self.overdue: OrderedDict[int, None] = OrderedDict()  # the sequence numbers of those to deliver again
        self.redelivered = 0  # how many of the flights are not first deliveries
        self._runs: dict[int, dict[int, PendingDelivery]] = {}  # each by sequence number, in order
        self._order: OrderedDict[int, None] = OrderedDict()  # of the runs; a dict is slow to find its first
        self._total = total
        self._changed = changed
        self._dirty: set[int] = set()

    def get(self, sequence: int) -> PendingDelivery | None:
        flights = self._runs.get(sequence >> _RUN_BITS)
        return None if flights is None else flights.get(sequence)

    def sequences(self) -> list[int]:
        return [sequence for flights in self._runs.values() for sequence in flights]

    def add(self, flight: PendingDelivery) -> None:
        """It must come after all others."""
        self._touch(self._put(flight))

    def deliver_again(self, flight: PendingDelivery, now: int) -> None:
        flight.count += 1
        self.redelivered += flight.count == 2
        self.wait_from(flight, now)

    def wait_from(self, flight: PendingDelivery, since: int) -> None:
        flight.since = since
        self.overdue.pop(flight.sequence, None)
        self._touch(flight.sequence >> _RUN_BITS)

    def remove(self, sequence: int) -> bool:
        run = sequence >> _RUN_BITS
        flights = self._runs.get(run)
        flight = None if flights is None else flights.get(sequence)
        if flights is None or flight is None:
            return False
        del flights[sequence]
        if not flights:
            del self._runs[run], self._order[run]
        self.count -= 1
        self._total.flights -= 1
        if self.redelivered and flight.count > 1:
            self.redelivered -= 1
        if self.overdue:
            self.overdue.pop(sequence, None)
        self._touch(run)
        return True

    def remove_all(self, sequences: list[int]) -> int:
        return sum([self.remove(sequence) for sequence in sequences])

    def remove_before(self, end: int) -> int:
        count = self.count
        while (flight := self.oldest()) is not None and flight.sequence < end:
            self.remove(flight.sequence)
        return count - self.count

    def oldest(self) -> PendingDelivery | None:
        return next(iter(self._runs[next(iter(self._order))].values())) if self.count else None

    def expired(self, now: int, waits_ms: tuple[int, ...]) -> tuple[list[PendingDelivery], int]:
        """Those whose wait is newly over, and when the next one's will be."""
        found, soonest = [], NEVER
        for flights in self._runs.values():
            for flight in flights.values():
                due = flight.since + wait_of(flight, waits_ms)
                if due > now:
                    soonest = min(soonest, due)
                elif flight.sequence not in self.overdue:
                    found.append(flight)
        return found, soonest

    def encode(self, run: int) -> bytes | None:
        self._dirty.discard(run)
        return msgpack.encode(list(self._runs[run].values())) if run in self._runs else None

    def restore(self, runs: dict[int, bytes]) -> None:
        for run in sorted(runs):
            for flight in _decode_run(runs[run]):
                self._put(flight)
                self.redelivered += flight.count > 1

    def _put(self, flight: PendingDelivery) -> int:
        """Returns its run."""
        sequence = flight.sequence
        run = sequence >> _RUN_BITS
        flights = self._runs.get(run)
        if flights is None:
            flights = self._runs[run] = {}
            self._order[run] = None
        if sequence not in flights:  # it may be, after damage to the store
            self.count += 1
            self._total.flights += 1
        flights[sequence] = flight
        return run

    def _touch(self, run: int) -> None:
        if run not in self._dirty:
            self._dirty.add(run)
            self._changed(run)


def wait_of(flight: PendingDelivery, waits_ms: tuple[int, ...]) -> int:
    return waits_ms[min(flight.count, len(waits_ms)) - 1]
