"""Sends a receiver that was restored what it has lost, from the link's `keep_delivered`."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Final

from msgspec.structs import replace

from adapters.link.contract import Delivery, Feeder, LocalHistory, Nack
from adapters.site.batches import Rows
from adapters.site.frames import Position
from adapters.site.settlement import Settlement
from broker.api import IN_ITS_STREAM, Broker, DeliveredLog, Owed
from broker.model.history import History
from broker.model.message import Message

_MOST_UNANSWERED: Final = 1024
_READ_COUNT: Final = 256
_READ_BYTES: Final = 1 << 20  # and up to twice as much is unanswered


class Refill:
    """Reads what the log owes, in order, and passes it to `send` at the link's pace.

    `skip` tells the receiver of a loss, and `hurry` asks it for its answers.
    """

    def __init__(
        self,
        broker: Broker,
        log: DeliveredLog,
        feeder: Feeder,
        source: LocalHistory | None,
        settlement: Settlement,
        send: Callable[[Delivery], None],
        skip: Callable[[int], None],
        hurry: Callable[[], None],
    ) -> None:
        self.unanswered: dict[int, tuple[Owed, Delivery]] = {}
        self._window = 0  # the link's, and 0 while it is paused
        self._changed = asyncio.Event()  # of those two
        self._broker = broker
        self._log = log
        self._feeder = feeder
        self._source = source
        self._settlement = settlement
        self._send = send
        self._skip = skip
        self._hurry = hurry
        self._unread: deque[list[int]] | None = None  # for each page that is yet to be read, its lowest serials
        self._unsent: set[int] = set()  # of the page that was read last

    async def run(self, position: Position) -> None:
        log = self._log
        await self._broker.stored()  # the receiver's count must not move on before ours, with what it owes, is stored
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
                await self._send_all([each for each in some if not self._is_received(each, position)])
                self._unsent.difference_update([each.fields[0] for each in some])

    def set_window(self, window: int) -> None:
        self._window = window
        self._changed.set()

    def answered(self, taken: list[int], nacks: list[Nack]) -> tuple[list[int], list[Nack]]:
        """Returns those that were not owed."""
        taken = [serial for serial in taken if not self._finish(serial, None)]
        return taken, [nack for nack in nacks if not self._finish(nack.serial, nack)]

    def without_owed(self, history: History) -> History:
        """The source has finished with what is owed, but no floor may say that the receiver has it."""
        if self._unread is None:
            return replace(history, done=[])
        return history.before([*self.unanswered, *self._unsent, *chain.from_iterable(self._unread)])

    async def _settle_received(self, position: Position) -> None:
        """Before any is sent, since its answer would take the count past these, and so let their receipts go."""
        for page, turn in self._log.owed_runs():
            if self._log.record.count >= position.count:
                return
            for owed in await self._log.read_run(page, turn) or ():
                self._is_received(owed, position)

    def _is_received(self, owed: Owed, position: Position) -> bool:
        """If the receiver has it after all, it is settled."""
        serial, address, size, stamp = owed.fields[:4]
        count, received = self._log.record.count, self._settlement.received
        at = received.receipts.pop(serial, 0)
        # If either store was put to a later point of this refill, the receipts have gone, and the owed are next.
        if not at and count < position.settled and not received.parked.may_have(serial):
            at = count + 1
        if at:
            self._settlement.count(at - 1, Rows([serial], [address], [size], [stamp]))
        elif not received.has(serial):
            return False
        self._log.settle(owed)
        return True

    def _finish(self, serial: int, nack: Nack | None) -> bool:
        if (found := self.unanswered.get(serial)) is not None:
            if nack is not None:
                self._feeder.refill_refused(found[1], nack)
            del self.unanswered[serial]
            self._log.settle(found[0])
            self._changed.set()
        return found is not None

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
        await self._until(lambda: len(self.unanswered) < min(self._window, _MOST_UNANSWERED))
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
        return self._window > 0 and sum([owed.fields[2] for owed, _ in self.unanswered.values()]) <= _READ_BYTES

    async def _until(self, is_true: Callable[[], bool]) -> None:
        while not is_true():
            self._changed.clear()
            self._hurry()
            await self._changed.wait()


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
