"""Which serials a queue or a stream has given out, and which of them its reader has finished with."""

from bisect import bisect_left
from typing import Final

from msgspec import Struct

_GAP_BITS: Final = 32  # no two runs are closer than this

Span = tuple[int, int]  # the first serial and the last


class History(Struct, frozen=True):
    """The serials of a queue or a stream, by the runs that gave them out."""

    source: str  # tells it from any other in this store
    runs: list[Span]
    done: list[Span]  # from the start of each run, those that its reader will never be given again

    def may_bring(self, serial: int) -> bool:
        """Whether its reader may yet be given this one."""
        return _is_within(serial, self.runs) and not _is_within(serial, self.done)

    def before(self, serials: list[int]) -> "History":
        """With each run done only up to the lowest of these in it."""
        lows, done = sorted(serials), []
        for first, last in self.done:
            at = bisect_left(lows, first >> _GAP_BITS << _GAP_BITS)
            if (end := min(last, lows[at] - 1) if at < len(lows) else last) >= first:
                done.append((first, end))
        return History(self.source, self.runs, done)


def _is_within(serial: int, spans: list[Span]) -> bool:
    return any(first <= serial <= last for first, last in spans)


def lowest_of_each_run(serials: list[int]) -> list[int]:
    """These few can stand for them all in `History.before`."""
    return list({serial >> _GAP_BITS: serial for serial in sorted(serials, reverse=True)}.values())
