"""Which serials a queue or a stream has given out, and which of them its reader has finished with."""

from msgspec import Struct

Span = tuple[int, int]  # the first serial and the last


class History(Struct, frozen=True):
    """The serials of a queue or a stream, by the runs that gave them out."""

    source: str  # tells it from any other in this store
    runs: list[Span]
    done: list[Span]  # from the start of each run, those that its reader will never be given again
