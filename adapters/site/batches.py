"""A sender's messages until they are answered: those that wait for the line, and those that have left in batches."""

from collections import deque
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
_URGENT_BYTES: Final = 16 << 10

# What `keep_delivered` needs of a message: its serial, its address in the store, its size, and when it was queued.
Row = tuple[int, int, int, int]


def most_in_batch(stamp: Stamp) -> int:
    """The receiver stores the stamp with each message, so a large one allows fewer."""
    return min(max(FRAME_SLACK // len(encode(stamp)), 1), frames.MOST_IN_BATCH)


class Batcher:
    """Makes one link's frames from the deliveries that wait, in their order.

    `too_large` gets a delivery that fits no frame of `max_frame` bytes. `wake` is called when `is_blocked` has ended.
    """

    def __init__(
        self,
        broker: Broker,
        bodies: BodiesUnderWay,
        partial: frames.Partial | None,
        max_frame: int,
        is_federated: bool,
        wake: Callable[[], None],
        too_large: Callable[[Delivery, int], None],
    ) -> None:
        self.waiting: deque[Delivery] = deque()
        self.waiting_bytes = 0
        self.sent: list[Row] = []  # and unanswered
        self.unstored: dict[int, Message] = {}  # of those, the ones without an address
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
        self._queued_at: dict[int, int] = {}  # of those with a time to live, less their age then
        self._offset = -1  # of the next part, while the first that waits goes in parts
        self._last_serial = 0
        self._unurged = self._unurged_bytes = 0

    @property
    def has_frame(self) -> bool:
        return not self.is_blocked if self.waiting else self.is_urgent and bool(self._unurged and self.sent)

    def set_window(self, window: int) -> None:
        self.urgent_after = min(max(window // 2, 1), _URGENT_COUNT)

    def add(self, deliveries: list[Delivery]) -> None:
        size = 0
        for delivery in deliveries:
            size += len(delivery.message.body)
            if delivery.message.ttl_ms >= 0:
                self._queued_at[delivery.serial] = self._broker.clock.now() - delivery.age_ms
        self.waiting += deliveries
        self.waiting_bytes += size

    def next_frame(self, size: int) -> bytes | None:
        waiting, large = self.waiting, max(2 * size, _SMALLEST_IN_PARTS)
        if not waiting:
            return self._batch([], []) if self.has_frame else None
        body = waiting[0].message.body
        if self._offset >= 0 or len(body) > large or (self._partial is not None and self._partial.size == len(body)):
            return self._next_part(waiting[0], size)
        deliveries: list[Delivery] = []
        messages: list[Message] = []
        while waiting and size > 0 and len(messages) < self.most_in_batch:
            message = waiting[0].message
            if len(message.body) > large:
                break
            size -= len(message.body) + len(message.properties) + len(message.key) + _ENVELOPE_BYTES
            deliveries.append(waiting.popleft())
            messages.append(self._for_the_line(message))
        return self._batch(deliveries, messages)

    def answered(self, counted: int | list[int], others: list[int]) -> list[Row]:
        """Returns the rows of the `counted` of an answer. Raises FrameError."""
        sent = self.sent
        if isinstance(counted, int) and counted <= len(sent) and not others:
            rows = sent[:counted]
            del sent[:counted]
            return rows
        by_serial = {row[0]: row for row in sent}
        serials = [] if isinstance(counted, int) else serials_from(counted)
        if isinstance(counted, int) or len(set(serials)) < len(serials) or {*serials, *others} - by_serial.keys():
            raise FrameError("an answer is about messages that were not sent")
        rows = [by_serial.pop(serial) for serial in serials]
        for serial in others:
            by_serial.pop(serial, None)
        self.sent = list(by_serial.values())
        return rows

    def close(self) -> None:
        self._bodies.end(self)
        self.waiting.clear()
        self.unstored.clear()

    def _for_the_line(self, message: Message) -> Message:
        """Without what means nothing at another site."""
        if self._is_federated:
            return replace(message, sender="") if message.sender else message
        if message.sender or message.more_keys or message.federation_header is not None or message.version is not None:
            return replace(message, sender="", more_keys=(), federation_header=None, version=None)
        return message

    def _next_part(self, delivery: Delivery, size: int) -> bytes | None:
        body = delivery.message.body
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
        return self._batch([self.waiting.popleft()], [replace(self._for_the_line(delivery.message), body=b"")], True)

    def _unblock(self) -> None:
        self.is_blocked = False
        self._wake()

    def _batch(self, deliveries: list[Delivery], messages: list[Message], has_parts: bool = False) -> bytes | None:
        now, queued_at, size = self._broker.clock.now(), self._queued_at, 0
        rows: list[Row] = []
        serials: list[int] = []
        for delivery in deliveries:
            serials.append(delivery.serial)
            size += len(delivery.message.body)
            stamp = queued_at.get(delivery.serial, now) if queued_at else now
            rows.append((delivery.serial, delivery.stored_at, len(delivery.message.body), stamp))
        unurged, unurged_bytes = self._unurged + len(rows), self._unurged_bytes + size
        is_last = self.is_urgent and not self.waiting
        is_urgent = is_last or unurged >= self.urgent_after or unurged_bytes >= _URGENT_BYTES
        ages = [min(max(now - row[3], 0), 2 * MAX_TTL_MS) for row in rows] if queued_at else []
        steps = differences(serials, self._last_serial)
        frame = encode(frames.Batch(self._broker.durable_commits, steps, messages, is_urgent, ages, has_parts))
        if len(frame) > self._max_frame and len(deliveries) > 1:  # by headers that were added on the way
            self.waiting.extendleft(reversed(deliveries[1:]))
            return self._batch(deliveries[:1], messages[:1])
        self.waiting_bytes -= size
        for serial in serials if queued_at else ():
            queued_at.pop(serial, None)
        if len(frame) > self._max_frame:
            self._too_large(deliveries[0], len(frame))
            return None
        self._unurged, self._unurged_bytes = (0, 0) if is_urgent else (unurged, unurged_bytes)
        self.is_urgent &= not is_last
        self._last_serial = serials[-1] if serials else self._last_serial
        self.sent += rows
        for delivery in deliveries:
            if not delivery.stored_at:
                self.unstored[delivery.serial] = delivery.message
        return frame
