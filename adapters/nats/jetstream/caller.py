"""Who makes a call to the API, and what it may reach."""

from adapters.nats.jetstream import wire_format
from adapters.nats.jetstream.errors import ApiError, Code
from adapters.nats.jetstream.service import Service
from broker.api import ConsumerGroup, Session, Stream
from broker.model.identity import Right


class Caller:
    __slots__ = ("service", "session")

    def __init__(self, service: Service, session: Session) -> None:
        self.service = service
        self.session = session

    def stream_name(self, shown: str) -> str:
        return shown if "%" not in shown or self.session.streams.has(shown) else wire_format.unescaped_name(shown)

    def find(self, shown: str) -> Stream:
        """With any right to it."""
        return self.session.streams.find(self.stream_name(shown))

    def open(self, shown: str) -> Stream:
        """With the right to read it."""
        return self.session.streams.open(self.stream_name(shown))

    def check(self, right: Right, stream: str) -> None:
        self.session.check_queue(right, stream)

    def consumer(self, stream: Stream, name: str) -> ConsumerGroup:
        consumer = self.service.consumers.of(stream).get(name)
        if consumer is None:
            raise ApiError(Code.CONSUMER_NOT_FOUND, "consumer not found")
        return consumer

    def check_may_change(self, consumer: ConsumerGroup) -> None:
        """Readers of a stream do not get to delete or redirect each other's consumers."""
        is_own = consumer.definition.creator == self.session.identity.user
        self.check(Right.READ if is_own else Right.CONFIGURE, consumer.stream.name)
