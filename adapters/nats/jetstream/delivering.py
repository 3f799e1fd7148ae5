"""What pull requests and push subscriptions share: the form of a delivery and of a heartbeat."""

from typing import Final

from adapters.nats import headers
from adapters.nats.codec import Publish
from adapters.nats.convert import from_message
from adapters.nats.jetstream.consumer_config import stored_config
from adapters.nats.jetstream.replies import status
from adapters.nats.jetstream.wire_format import shown_name
from broker.api import Acks, ConsumerGroup, GroupDelivery

_CARRIAGE_RETURN: Final = 13


class Form:
    """How one consumer's messages look."""

    def __init__(self, consumer: ConsumerGroup) -> None:
        self.consumer = consumer
        self.tokens = f"{shown_name(consumer.stream.name)}.{consumer.name}".encode()
        self.refresh()

    def refresh(self) -> None:
        settings = self.consumer.settings
        self.config = stored_config(settings.config)
        # Without acknowledgements, a crash between the commit and the delivery would lose the message.
        self.waits = settings.is_durable and settings.acks is not Acks.NONE

    def encode(self, delivery: GroupDelivery) -> Publish:
        entry = delivery.entry
        out = from_message(entry.message)
        out.reply = b"$JS.ACK.%b.%d.%d.%d.%d000.%d" % (
            self.tokens, delivery.count, entry.sequence, delivery.number, entry.time_us, delivery.lag,
        )  # fmt: skip
        if (
            out.headers and out.headers[8] != _CARRIAGE_RETURN
        ):  # or clients would take a publisher's status line for the server's
            out.headers = headers.without_status(out.headers)
        if self.config.headers_only:
            out.headers, out.body = headers.extend(out.headers, [(b"Nats-Msg-Size", b"%d" % len(out.body))]), b""
        return out

    def heartbeat(self, *more: tuple[bytes, object]) -> bytes:
        consumer = self.consumer
        last = (b"Nats-Last-Consumer", consumer.deliveries), (b"Nats-Last-Stream", consumer.cursor.position - 1)
        return status("100 Idle Heartbeat", *last, *more)
