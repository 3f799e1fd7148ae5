"""A sender's messages until they are answered: those that wait for the line, and those that have left in batches."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Final

from msgspec.structs import replace

from adapters.link.contract import Delivery, Stamp
from adapters.site import frames
from adapters.site.codec import FRAME_SLACK, FrameError, differences, encode, serials_from
from adapters.site.parts import BodiesUnderWay, resume_at
from broker.api import Broker
from broker.model.message import MAX_TTL_MS, Message

_ENVELOPE_BYTES: Final = 32
_SMALLEST_IN_PARTS: Final = 2 << 10
# After so much, an answer is worth a packet of its own.
_URGENT_COUNT: Final = 64
_URGENT_BYTES: Final = 32 << 10


class Rows:
    """What `keep_delivered` needs of some messages, in columns. A stamp is the time at which one was queued."""

    def __init__(self, serials: list[int], addresses: list[int], sizes: list[int], stamps: list[int]) -> None:
        self.serials = serials
        self.addresses = addresses
        self.sizes = sizes
        self.stamps = stamps

    def __len__(self) -> int:
        return len(self.serials)

    def extend(self, more: "Rows") -> None:
        for column, added in zip(self.columns(), more.columns(), strict=True):
            column.extend(added)

    def take_first(self, count: int) -> "Rows":
        taken = Rows(self.serials[:count], self.addresses[:count], self.sizes[:count], self.stamps[:count])
        for column in self.columns():
            del column[:count]
        return taken

    def pick(self, places: list[int]) -> "Rows":
        serials, addresses, sizes, stamps = [[column[at] for at in places] for column in self.columns()]
        return Rows(serials, addresses, sizes, stamps)

    def columns(self) -> list[list[int]]:
        return [self.serials, self.addresses, self.sizes, self.stamps]


def most_in_batch(stamp: Stamp) -> int:
    """The receiver stores the stamp with each message, so a large one allows fewer."""
    return min(max(FRAME_SLACK // len(encode(stamp)), 1), frames.MOST_IN_BATCH)


class Batcher:
    """Makes one link's frames from the deliveries that wait, in their order.

    `too_large` gets the serial and size of one that fits no frame of `max_frame` bytes. `wake` is called when
    `is_blocked` has ended.
    """

    def __init__(
        self,
        broker: Broker,
        bodies: BodiesUnderWay,
        partial: frames.Partial | None,
        max_frame: int,
        is_federated: bool,
        wake: Callable[[], None],
        too_large: Callable[[int, int], None],
    ) -> None:
        self.waiting = Rows([], [], [], [])
        self.sent = Rows([], [], [], [])  # and unanswered
        self.unstored: dict[int, Message] = {}  # of both, those without an address
        self.is_blocked = False  # by other links' large messages
        self.is_urgent = False  # once all that waits has left, the receiver is to answer without delay
        self.most_in_batch = frames.MOST_IN_BATCH
        self.urgent_after = _URGENT_COUNT
        self._broker = broker
        self._bodies = bodies
        self._partial = partial
        self._max_frame = max_frame
        self._is_federated = is_federated
        self._wake = wake
        self._too_large = too_large
        self._messages: list[Message] = []  # that wait
        self._ends: list[int] = []  # of each of them, in bytes since the first message of all
        self._start = 0  # likewise
        self._has_ages = False  # some that wait have a time to live
        self._offset = -1  # of the next part, while the first that waits goes in parts
        self._last_serial = 0
        self._unurged = self._unurged_bytes = 0

    @property
    def has_frame(self) -> bool:
        return not self.is_blocked if self.waiting else self.is_urgent and bool(self._unurged and self.sent)

    @property
    def waiting_bytes(self) -> int:
        return self._ends[-1] - self._start if self._ends else 0

    def set_window(self, window: int) -> None:
        self.urgent_after = min(max(window // 2, 1), _URGENT_COUNT)

    def add(self, deliveries: list[Delivery]) -> None:
        """This is the only pass over them before they are encoded, so it does all that concerns each."""
        waiting, now, end = self.waiting, self._broker.clock.now(), self._start + self.waiting_bytes
        for delivery in deliveries:
            message = delivery.message
            serial, address, size = delivery.serial, delivery.stored_at, len(message.body)
            waiting.serials.append(serial)
            waiting.addresses.append(address)
            waiting.sizes.append(size)
            if message.ttl_ms >= 0:
                self._has_ages = True
                waiting.stamps.append(now - delivery.age_ms)
            else:
                waiting.stamps.append(now)
            if not address:
                self.unstored[serial] = message
            end += size + len(message.properties) + len(message.key) + _ENVELOPE_BYTES
            self._ends.append(end)
            self._messages.append(self._for_the_line(message))

    def next_frame(self, size: int) -> bytes | None:
        sizes, large = self.waiting.sizes, max(2 * size, _SMALLEST_IN_PARTS)
        if not sizes:
            return self._batch([]) if self.has_frame else None
        if self._offset >= 0 or sizes[0] > large or (self._partial is not None and self._partial.size == sizes[0]):
            return self._next_part(self._messages[0], size)
        count = min(bisect_left(self._ends, self._start + size) + 1, len(sizes), self.most_in_batch)
        return self._batch(self._messages[: count - 1 if sizes[count - 1] > large else count])

    def answered(self, counted: int | list[int], others: list[int]) -> Rows:
        """Returns the `counted` of an answer, whose `others` are answered too. Raises FrameError."""
        sent = self.sent
        if isinstance(counted, int) and counted <= len(sent) and not others:
            return sent.take_first(counted)
        places = {serial: at for at, serial in enumerate(sent.serials)}
        serials = [] if isinstance(counted, int) else serials_from(counted)
        if isinstance(counted, int) or len(set(serials)) < len(serials) or {*serials, *others} - places.keys():
            raise FrameError("an answer is about messages that were not sent")
        rows = sent.pick([places.pop(serial) for serial in serials])
        for serial in others:
            places.pop(serial, None)
        self.sent = sent.pick(list(places.values()))
        return rows

    def close(self) -> None:
        self._bodies.end(self)
        self._take(len(self._messages))
        self.unstored.clear()

    def _for_the_line(self, message: Message) -> Message:
        """Without what means nothing at another site."""
        if self._is_federated:
            return replace(message, sender="") if message.sender else message
        if message.sender or message.more_keys or message.federation_header is not None or message.version is not None:
            return replace(message, sender="", more_keys=(), federation_header=None, version=None)
        return message

    def _next_part(self, message: Message, size: int) -> bytes | None:
        body = message.body
        if self._offset < 0:
            if not self._bodies.begin(self, len(body), self._unblock):
                self.is_blocked = True
                return None
            self._offset, self._partial = resume_at(body, self._partial), None
        if (offset := self._offset) < len(body):
            self._offset += size
            return encode(frames.Part(len(body), offset, body[offset : offset + size]))
        self._offset = -1
        self._bodies.end(self)
        return self._batch([replace(message, body=b"")], True)

    def _unblock(self) -> None:
        self.is_blocked = False
        self._wake()

    def _batch(self, messages: list[Message], has_parts: bool = False) -> bytes | None:
        """Of the first that wait."""
        waiting, now, count = self.waiting, self._broker.clock.now(), len(messages)
        unurged = self._unurged + count
        unurged_bytes = self._unurged_bytes + (self._ends[count - 1] - self._start if count else 0)
        is_last = self.is_urgent and count == len(waiting)
        is_urgent = is_last or unurged >= self.urgent_after or unurged_bytes >= _URGENT_BYTES
        ages = [min(max(now - at, 0), 2 * MAX_TTL_MS) for at in waiting.stamps[:count]] if self._has_ages else []
        steps = differences(waiting.serials[:count], self._last_serial)
        frame = encode(frames.Batch(self._broker.durable_commits, steps, messages, is_urgent, ages, has_parts))
        if len(frame) > self._max_frame and count > 1:  # by headers that were added on the way
            return self._batch(messages[:1])
        rows = self._take(count)
        if len(frame) > self._max_frame:
            self.unstored.pop(rows.serials[0], None)
            self._too_large(rows.serials[0], len(frame))
            return None
        self._unurged, self._unurged_bytes = (0, 0) if is_urgent else (unurged, unurged_bytes)
        self.is_urgent &= not is_last
        self._last_serial = rows.serials[-1] if count else self._last_serial
        self.sent.extend(rows)
        return frame

    def _take(self, count: int) -> Rows:
        self._start = self._ends[count - 1] if count else self._start
        del self._messages[:count], self._ends[:count]
        self._has_ages &= bool(self._messages)
        return self.waiting.take_first(count)
