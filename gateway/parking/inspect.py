"""What a parked message or dead letter says of itself, and choosing among them."""

import asyncio
from collections.abc import AsyncIterator
from fnmatch import fnmatchcase
from typing import Annotated, Any, Final

from msgspec import Meta, Struct

from adapters.transport.text import bytes_text, id_text
from broker.api import Broker, Entry, Queue
from broker.model.dead_letter import DELIVERY_LIMIT, PARKED_BY, PARKED_REASON, TOO_LONG, deaths_of
from broker.model.message import Message
from broker.model.names import PARKED_SUFFIX
from broker.model.trace_ids import traced_id

_BATCH: Final = 1000
_DEATH_WORDS: Final = {TOO_LONG: "maxlen: the queue was full", DELIVERY_LIMIT: "delivery_limit: delivered too often"}

Text = Annotated[str, Meta(min_length=1, max_length=1000)]


class Cause(Struct, frozen=True):
    """`kind` is "link", "queue" or "exchange", and empty for a message that was only published to the queue."""

    reason: str = ""
    kind: str = ""
    name: str = ""
    way: str = ""  # for a federated link, what `PARKED_BY` says
    death: dict[str, Any] | None = None  # for a dead letter, its latest in `x-death`

    @property
    def source(self) -> str:
        return f"{self.kind} {self.name!r}" if self.kind else ""


class Case(Struct):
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


def cause_of(queue: str, message: Message) -> Cause:
    added = message.added or {}
    if queue.endswith(PARKED_SUFFIX) and PARKED_REASON in added:
        reason, owner, by = str(added[PARKED_REASON]), queue.removesuffix(PARKED_SUFFIX), str(added.get(PARKED_BY, ""))
        return Cause(reason, by, owner) if by in ("queue", "exchange") else Cause(reason, "link", owner, by)
    if deaths := deaths_of(message):
        reason = str(deaths[0].get("reason"))
        return Cause(_DEATH_WORDS.get(reason, reason), "queue", str(deaths[0].get("queue")), death=deaths[0])
    return Cause()


def case_of(broker: Broker, queue: Queue, entry: Entry) -> Case:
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


async def batches(queue: Queue, start: int = 0) -> AsyncIterator[list[Entry]]:
    """Of what waits now. What arrives later, such as a replay that fails again, is not among them."""
    browser = queue.browse(start)
    while entries := await browser.next(_BATCH):
        yield entries
        await asyncio.sleep(0)


async def listed(broker: Broker, queue: Queue, wanted: Filter, offset: int, count: int) -> list[Case]:
    start, offset = (offset, 0) if wanted.is_empty else (0, offset)
    cases: list[Case] = []
    async for entries in batches(queue, start):
        found = [case for entry in entries if wanted.matches(case := case_of(broker, queue, entry))]
        cases += found[offset:]
        offset = max(offset - len(found), 0)
        if len(cases) >= count:
            break
    return cases[:count]


async def entry_with(broker: Broker, queue: Queue, serial: int) -> Entry | None:
    async for entries in batches(queue):
        for entry in entries:
            if entry.serial == serial:
                return entry
    return None
