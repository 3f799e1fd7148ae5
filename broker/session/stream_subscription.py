"""A reader under a prefetch, as AMQP and STOMP have it. An acknowledgement removes nothing, and only earns credit."""

from collections.abc import Iterable

from broker.model.stream_settings import Start, StreamEntry
from broker.queues.subscription import CancelReason, Outcome
from broker.session.streams import Streams
from broker.streams.reader import StreamConsumer


class StreamSubscription:
    """To an adapter it looks like a subscription whose serials are sequence numbers. It keeps no message."""

    def __init__(
        self, streams: Streams, name: str, start: Start, consumer: StreamConsumer, prefetch: int, kind: str, label: str
    ) -> None:
        self.held: dict[int, None] = {}  # in order of delivery
        self._streams = streams
        self._consumer = consumer
        self._reader = streams.read(name, start, self, kind, label, credit=prefetch)

    @property
    def is_active(self) -> bool:
        return self._reader.is_open

    def settle(self, serials: Iterable[int], how: Outcome = Outcome.ACCEPTED) -> None:
        """However it is settled, a message does not come again. Serials that are not held are ignored."""
        held, before = self.held, len(self.held)
        for serial in serials:
            held.pop(serial, None)
        self._reader.unacknowledged = len(held)
        self._streams.count_unsettled(len(held) - before)
        self._reader.grant(before - len(held))

    def pause(self) -> None:
        self._reader.pause()

    def resume(self) -> None:
        self._reader.resume()

    def cancel(self) -> None:
        """What is held may still be settled."""
        self._reader.close()

    # For the reader

    def deliver(self, entries: list[StreamEntry]) -> None:
        held = self.held
        for entry in entries:
            held[entry.sequence] = None
        self._reader.unacknowledged = len(held)
        self._streams.count_unsettled(len(entries))
        try:
            self._consumer.deliver(entries)
        except Exception:
            self.settle([entry.sequence for entry in entries])
            raise

    def ended(self, why: CancelReason) -> None:
        self._consumer.ended(why)
