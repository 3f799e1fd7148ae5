"""The deliveries of one consumer that wait for their acknowledgement."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from itertools import takewhile
from typing import Final

from msgspec import Struct, msgpack

from broker.streams.consumers.model import NEVER

# They are stored in runs of sequence numbers, so that a commit rewrites only the runs that changed.
_RUN_BITS: Final = 8


class PendingDelivery(Struct, array_like=True, gc=False):
    """A delivered message that waits for its acknowledgement."""

    sequence: int
    number: int  # of its first delivery
    count: int
    since: int  # its wait runs from here


_decode_run: Final = msgpack.Decoder(list[PendingDelivery]).decode


class PendingTotal:
    """How many deliveries are pending, of all consumers together."""

    def __init__(self) -> None:
        self.flights = 0


class PendingDeliveries:
    """Those of one consumer, stored in runs."""

    def __init__(self, total: PendingTotal, changed: Callable[[int], None]) -> None:
        """`changed` is told of a run once, until that is encoded."""
        self.flights: OrderedDict[int, PendingDelivery] = OrderedDict()  # by sequence number, in order
        self.overdue: OrderedDict[int, None] = OrderedDict()  # those to deliver again
        self.redelivered = 0  # how many of the flights are not first deliveries
        self._total = total
        self._changed = changed
        self._dirty: set[int] = set()

    def add(self, flight: PendingDelivery) -> None:
        self.flights[flight.sequence] = flight
        self._total.flights += 1
        self._touch(flight.sequence)

    def deliver_again(self, flight: PendingDelivery, now: int) -> None:
        flight.count += 1
        self.redelivered += flight.count == 2
        self.wait_from(flight, now)

    def wait_from(self, flight: PendingDelivery, since: int) -> None:
        flight.since = since
        self.overdue.pop(flight.sequence, None)
        self._touch(flight.sequence)

    def remove(self, sequence: int) -> bool:
        flight = self.flights.pop(sequence, None)
        if flight is None:
            return False
        self._total.flights -= 1
        self.redelivered -= flight.count > 1
        self.overdue.pop(sequence, None)
        self._touch(sequence)
        return True

    def remove_all(self, sequences: Iterable[int]) -> int:
        return sum([self.remove(sequence) for sequence in list(sequences)])

    def remove_before(self, end: int) -> int:
        return self.remove_all(takewhile(lambda sequence: sequence < end, self.flights))

    def oldest(self) -> PendingDelivery | None:
        return next(iter(self.flights.values()), None)

    def expired(self, now: int, waits_ms: tuple[int, ...]) -> tuple[list[PendingDelivery], int]:
        """Those whose wait is newly over, and when the next one's will be."""
        found, soonest = [], NEVER
        for flight in self.flights.values():
            due = flight.since + wait_of(flight, waits_ms)
            if due > now:
                soonest = min(soonest, due)
            elif flight.sequence not in self.overdue:
                found.append(flight)
        return found, soonest

    def encode(self, run: int) -> bytes | None:
        self._dirty.discard(run)
        sequences = range(run << _RUN_BITS, run + 1 << _RUN_BITS)
        flights = [self.flights[sequence] for sequence in sequences if sequence in self.flights]
        return msgpack.encode(flights) if flights else None

    def restore(self, runs: dict[int, bytes]) -> None:
        for run in sorted(runs):
            for flight in _decode_run(runs[run]):
                self.flights[flight.sequence] = flight
                self.redelivered += flight.count > 1
                self._total.flights += 1

    def _touch(self, sequence: int) -> None:
        run = sequence >> _RUN_BITS
        if run not in self._dirty:
            self._dirty.add(run)
            self._changed(run)


def wait_of(flight: PendingDelivery, waits_ms: tuple[int, ...]) -> int:
    return waits_ms[min(flight.count, len(waits_ms)) - 1]
