"""The spans of serials that this store's latest runs have handed out.

A store that is restored or copied goes on in a new run, far from any that the original has had since. So a span's
first serial names it, and two stores that share a span agree on its messages as far as both have them.
"""

from bisect import bisect_left
from typing import Final

from msgspec import Struct, msgpack

from broker.store.journal import Journal
from broker.store.records import Records

MOST_RUNS: Final = 32

_KIND: Final = "runs"
_ENDLESS: Final = 1 << 61
_GAP_BITS: Final = 32  # no two runs are closer than this

Span = tuple[int, int]  # the first serial and the last


class History(Struct, frozen=True):
    """The serials of a queue or a stream, by the runs that gave them out."""

    source: str  # tells it from any other in this store
    runs: list[Span]
    done: list[Span]  # from the start of each run, those that its reader will never be given again

    def may_bring(self, serial: int) -> bool:
        """Whether its reader may yet be given this one."""
        return is_within(serial, self.runs) and not is_within(serial, self.done)

    def before(self, serials: list[int]) -> "History":
        """With each run done only up to the lowest of these in it."""
        lows, done = sorted(serials), []
        for first, last in self.done:
            at = bisect_left(lows, first >> _GAP_BITS << _GAP_BITS)
            if (end := min(last, lows[at] - 1) if at < len(lows) else last) >= first:
                done.append((first, end))
        return History(self.source, self.runs, done)


def is_within(serial: int, spans: list[Span]) -> bool:
    return any(first <= serial <= last for first, last in spans)


def lowest_of_each_run(serials: list[int]) -> list[int]:
    """These few can stand for them all in `History.before`."""
    return list({serial >> _GAP_BITS: serial for serial in sorted(serials, reverse=True)}.values())


def record_run(journal: Journal, records: Records) -> list[Span]:
    """At a start. Returns the spans, oldest first and ending with this run's."""
    stored, last = records.take(_KIND).get(b""), journal.serial_before_run
    # A store that has recorded none has one for its whole past. No other past ends at the same serial.
    spans = [(-last, 0)] if stored is None else msgpack.decode(stored, type=list[Span])
    first = spans.pop()[0]
    if last and first <= last:
        spans.append((first, last))
    spans = [*spans[1 - MOST_RUNS :], (journal.state.last_serial + 1, _ENDLESS)]
    records.put(_KIND, b"", msgpack.encode(spans))
    return spans
