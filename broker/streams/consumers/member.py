"""What a consumer asks of its members, and what it hands them."""

from typing import Protocol

from broker.model.stream_settings import StreamEntry


class GroupDelivery:
    """One message as it is handed to a member."""

    def __init__(self, entry: StreamEntry, count: int, number: int, lag: int, now: int) -> None:
        self.entry = entry
        self.count = count  # 1 the first time
        self.number = number  # counts all deliveries of the consumer
        self.lag = lag  # messages that are still to be delivered for the first time
        self.now = now


class GroupMember(Protocol):
    """One of those who share a consumer's messages. Any of these calls may make it `leave`."""

    def room(self) -> int:
        """How many messages it could take now. After 0, it must `wake` the consumer once it has room."""

    def take(self, delivery: GroupDelivery) -> bool:
        """Only buffers. What a durable consumer delivers should be passed on after the next commit, which counts it."""

    def caught_up(self) -> None:
        """The consumer has nothing more to deliver for now."""

    def pass_time(self, now: int) -> int:
        """Returns when to be called again."""

    def ended(self) -> None:
        """The consumer or its stream was deleted, or `take` failed. It must leave."""
