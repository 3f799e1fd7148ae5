"""Sends a receiver that was restored what it has lost, from the link's `keep_delivered`."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Final

from msgspec.structs import replace

from adapters.link.contract import Delivery, Feeder, LocalHistory
from broker.api import IN_ITS_STREAM, Broker, DeliveredLog, Owed
from broker.model.history import History
from broker.model.message import Message

_MOST_UNANSWERED: Final = 1024
_READ_COUNT: Final = 256
_READ_BYTES: Final = 1 << 20  # and up to twice as much is unanswered


class Refill:
    """Reads what the log owes, in order, and passes it to `send` at the link's pace.

    `is_received` says that the receiver has one after all, and has settled it. `skip` tells the receiver of a loss,
    and `hurry` asks it for its answers.
    """

    def __init__(
        self,
        broker: Broker,
        log: DeliveredLog,
        feeder: Feeder,
        source: LocalHistory | None,
        is_received: Callable[[Owed], bool],
        send: Callable[[Delivery], None],
        skip: Callable[[int], None],
        hurry: Callable[[], None],
    ) -> None:
        self.unanswered: dict[int, tuple[Owed, Delivery]] = {}
        self.window = 0  # the link's, and 0 while it is paused
        self.changed = asyncio.Event()  # of those two
        self._broker = broker
        self._log = log
        self._feeder = feeder
        self._source = source
        self._is_received = is_received
        self._send = send
        self._skip = skip
        self._hurry = hurry
        self._unread: deque[list[int]] | None = None  # for each page that is yet to be read, its lowest serials
        self._unsent: set[int] = set()  # of the page that was read last

    async def run(self, position: int) -> None:
        """`position` is the receiver's count."""
        log = self._log
        await self._settle_received(position)
        runs = log.owed_runs()
        self._unread = deque([await log.lowest_owed(page, turn) for page, turn in runs])
        for page, turn in runs:
            owed = await log.read_run(page, turn)
            self._unread.popleft()
            self._unsent = {each.fields[0] for each in owed or ()}
            if owed is None:
                await self._until(self._is_level)
                await self._lose(log.give_up(page))
            for some in _in_reads(owed or []):
                await self._until(self._may_read)
                await self._send_all([each for each in some if not self._is_received(each)])
                self._unsent.difference_update([each.fields[0] for each in some])

    def without_owed(self, history: History) -> History:
        """The source has finished with what is owed, but no floor may say that the receiver has it."""
        if self._unread is None:
            return replace(history, done=[])
        return history.before([*self.unanswered, *self._unsent, *chain.from_iterable(self._unread)])

    async def _settle_received(self, position: int) -> None:
        """Before any is sent, since its answer would take the count past these, and so let their receipts go."""
        for page, turn in self._log.owed_runs():
            if self._log.record.count >= position:
                return
            for owed in await self._log.read_run(page, turn) or ():
                self._is_received(owed)

    async def _send_all(self, owed: list[Owed]) -> None:
        messages = await self._log.read(owed)
        for at, each in enumerate(owed):
            if each.fields[1] == IN_ITS_STREAM and self._source is not None:
                messages[at] = await self._source.read_again(each.fields[0])
        if gone := [each for each, message in zip(owed, messages, strict=True) if message is None]:
            await self._until(self._is_level)
            for each in gone:
                self._log.settle(each)
            await self._lose(len(gone))
        for each, message in zip(owed, messages, strict=True):
            if message is not None:
                await self._send_one(each, message)

    async def _send_one(self, owed: Owed, message: Message) -> None:
        await self._until(lambda: len(self.unanswered) < min(self.window, _MOST_UNANSWERED))
        while delay := self._feeder.refill_wait(len(message.body)):
            await asyncio.sleep(delay)
        serial, address, _, stamp = owed.fields[:4]
        age_ms = max(self._broker.clock.now() - stamp, 0) if message.ttl_ms >= 0 else 0
        delivery = Delivery(serial, message, age_ms, stored_at=address)
        self.unanswered[serial] = owed, delivery
        self._unsent.discard(serial)
        self._send(delivery)

    async def _lose(self, count: int) -> None:
        """Both counts must jump at the same place, so nothing is unanswered now."""
        self._log.skip(count)
        self._skip(count)
        await self._broker.stored()

    def _is_level(self) -> bool:
        return not self.unanswered

    def _may_read(self) -> bool:
        return self.window > 0 and sum([owed.fields[2] for owed, _ in self.unanswered.values()]) <= _READ_BYTES

    async def _until(self, is_true: Callable[[], bool]) -> None:
        while not is_true():
            self.changed.clear()
            self._hurry()
            await self.changed.wait()


def _in_reads(owed: list[Owed]) -> Iterator[list[Owed]]:
    some: list[Owed] = []
    size = 0
    for each in owed:
        some.append(each)
        size += each.fields[2]
        if size >= _READ_BYTES or len(some) >= _READ_COUNT:
            yield some
            some, size = [], 0
    if some:
        yield some
