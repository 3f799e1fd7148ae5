"""The spans of serials that this store's latest runs have handed out.

A store that is restored or copied goes on in a new run, far from any that the original has had since. So a span's
first serial names it, and two stores that share a span agree on its messages as far as both have them.
"""

from typing import Final

from msgspec import msgpack

from broker.model.history import Span
from broker.store.journal import Journal
from broker.store.records import Records

MOST_RUNS: Final = 32

_KIND: Final = "runs"
_ENDLESS: Final = 1 << 61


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
