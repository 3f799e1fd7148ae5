"""What entries count for in memory. A body counts once, however many queues hold it."""

from typing import Final

from broker.model.message import Message
from broker.store.pages import Entry

# A lighter message is mostly the objects around it, so neither sharing it nor paging it out would save much.
HEAVY: Final = 1024
_ENTRY_COST: Final = 400  # without its message


class _Body:
    __slots__ = ("cost", "holders", "message")

    def __init__(self, message: Message, cost: int) -> None:
        self.message = message
        self.cost = cost
        self.holders = 1


class Bodies:
    """The heavy messages in memory, by serial. `hold` and `release` return the change for `Backpressure.resident`."""

    def __init__(self) -> None:
        self._by_serial: dict[int, _Body] = {}

    def find(self, serial: int) -> Message | None:
        body = self._by_serial.get(serial)
        return None if body is None else body.message

    def hold(self, entry: Entry) -> int:
        """An entry that was read back gives up its copy of a message that is in memory already."""
        if entry.is_paged_out:
            return _ENTRY_COST + len(entry.message_id)
        if entry.cost < HEAVY:
            return entry.cost
        body = self._by_serial.get(entry.serial)
        if body is None:
            self._by_serial[entry.serial] = _Body(entry.message, entry.cost - _ENTRY_COST)
            return entry.cost
        body.holders += 1
        entry.message = body.message
        return _ENTRY_COST

    def release(self, entries: list[Entry]) -> int:
        cost = 0
        for entry in entries:
            if entry.is_paged_out:
                cost += _ENTRY_COST + len(entry.message_id)
            elif entry.cost < HEAVY:
                cost += entry.cost
            else:
                body = self._by_serial[entry.serial]
                body.holders -= 1
                cost += _ENTRY_COST
                if not body.holders:
                    del self._by_serial[entry.serial]
                    cost += body.cost
        return cost
