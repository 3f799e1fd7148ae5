"""A consumer's hold on a stream, with the same calls as a subscription to a queue."""

from collections.abc import Iterable
from typing import Protocol

from broker.model.stream_settings import Start, StreamEntry
from broker.queues.subscription import UNLIMITED, CancelReason, ConsumeOptions, Outcome
from broker.session.streams import Streams


class StreamSubscriber(Protocol):
    """A consumer that can be served by a stream. The same object may also be a queue's `Consumer`."""

    def deliver_from_stream(self, entries: list[StreamEntry]) -> None: ...
    def ended(self, why: CancelReason) -> None: ...


class StreamSubscription:
    """A stream reader under a prefetch and a credit. Its serials are sequence numbers, and it keeps no message.

    Settling removes nothing from the stream, and only makes room under the prefetch.
    """

    def __init__(
        self, streams: Streams, name: str, consumer: StreamSubscriber, options: ConsumeOptions, start: Start, kind: str
    ) -> None:
        self.options = options  # only `prefetch` and `tag` have an effect
        self.held: dict[int, None] = {}  # unsettled, in order of delivery
        self.credit = UNLIMITED
        self.counts_deliveries = False
        self.ack_timeout_ms: int | None = None
        self._streams = streams
        self._consumer = consumer
        self.reader = streams.read(name, start, self, kind, options.tag, credit=options.prefetch)

    @property
    def is_active(self) -> bool:
        return self.reader.is_open

    def settle(self, serials: Iterable[int], how: Outcome = Outcome.ACCEPTED) -> None:
        """However it is settled, a message does not come again. Serials that are not held are ignored."""
        held, before = self.held, len(self.held)
        for serial in serials:
            held.pop(serial, None)
        self.reader.unacknowledged = len(held)
        self._streams.count_unsettled(len(held) - before)
        self.set_credit(self.credit)

    def set_credit(self, credit: int) -> None:
        self.credit, self.reader.credit = credit, 0
        self.reader.grant(min(credit, self.options.prefetch - len(self.held)))

    def pause(self) -> None:
        self.reader.pause()

    def resume(self) -> None:
        self.reader.resume()

    def cancel(self) -> None:
        """Deliver no more. What is held may still be settled."""
        self.reader.close()

    def close(self) -> None:
        """Cancel, and forget what is held."""
        self.cancel()
        self.settle(list(self.held))

    # For the reader

    def deliver(self, entries: list[StreamEntry]) -> None:
        held = self.held
        for entry in entries:
            held[entry.sequence] = None
        if self.credit < UNLIMITED:
            self.credit -= len(entries)
        self.reader.unacknowledged = len(held)
        self._streams.count_unsettled(len(entries))
        try:
            self._consumer.deliver_from_stream(entries)
        except Exception:
            self.settle([entry.sequence for entry in entries])
            raise

    def ended(self, why: CancelReason) -> None:
        self._consumer.ended(why)
