"""Listing parked messages and dead letters, and choosing among them by a filter."""

from fnmatch import fnmatchcase
from typing import Annotated

from msgspec import Meta, Struct

from adapters.transport.text import bytes_text, id_text
from broker.api import Broker, Entry, Parking
from broker.model.dead_letter import cause_of
from broker.model.trace import traced_id

Text = Annotated[str, Meta(min_length=1, max_length=1000)]


class Case(Struct):
    """One message, as the list shows it."""

    serial: int
    id: str
    reason: str
    origin: str
    age_seconds: float
    exchange: str
    key: str
    size: int
    source: str


class Filter(Struct, kw_only=True, forbid_unknown_fields=True):
    """A message matches if it fits every part that is given."""

    id: Text | None = None
    reason: Text | None = None
    key: Text | None = None
    origin: Text | None = None
    older_than: Annotated[float, Meta(ge=0)] | None = None

    @property
    def is_empty(self) -> bool:
        return all(part is None for part in (self.id, self.reason, self.key, self.origin, self.older_than))

    def matches(self, case: Case) -> bool:
        return (
            self.id in (None, case.id)
            and self.origin in (None, case.origin)
            and (self.reason is None or self.reason.lower() in case.reason.lower())
            and (self.key is None or fnmatchcase(case.key, self.key))
            and (self.older_than is None or case.age_seconds >= self.older_than)
        )


def case_of(broker: Broker, queue: Parking, entry: Entry) -> Case:
    message = entry.message
    cause = cause_of(queue.name, message)
    return Case(
        entry.serial,
        id_text(traced_id(message, entry.serial, broker.store_id)),
        cause.reason,
        message.origin or broker.site,
        max(broker.clock.now() - entry.stamp, 0) / 1000,
        message.exchange,
        bytes_text(message.key),
        len(message.body),
        cause.source,
    )


async def listed(broker: Broker, queue: Parking, wanted: Filter, offset: int, count: int) -> list[Case]:
    start, offset = (offset, 0) if wanted.is_empty else (0, offset)
    cases: list[Case] = []
    async for entries in queue.batches(start):
        found = [case for entry in entries if wanted.matches(case := case_of(broker, queue, entry))]
        cases += found[offset:]
        offset = max(offset - len(found), 0)
        if len(cases) >= count:
            break
    return cases[:count]
