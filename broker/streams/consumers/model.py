"""What a consumer is set up with, and what it asks of its members."""

from enum import Enum
from typing import Final, Protocol

from msgspec import Struct, field

from broker.model.settings import Rate
from broker.model.stream_settings import StreamEntry

NEVER: Final = 1 << 62  # in site time
MAX_IN_FLIGHT: Final = 100_000
_WORD_BYTES: Final = 400  # a word of a filter's pattern, as a node of its trie


class Acks(Enum):
    NONE = "none"
    ALL = "all"  # acknowledging a message acknowledges those before it
    EACH = "each"


class ConsumerSettings(Struct, frozen=True, omit_defaults=True):
    """Stored as it is, so a field may be added but never renamed."""

    is_durable: bool = False  # it outlives the process
    patterns: tuple[bytes, ...] = ()  # without any, every key is wanted
    acks: Acks = Acks.EACH
    ack_waits_ms: tuple[int, ...] = (30_000,)  # for the first delivery, the second, and so on; the last one repeats
    max_deliveries: int | None = None
    max_in_flight: int = 1000
    rate: Rate | None = field(default=None, name="pace")  # as it is stored
    keeps_intervals: bool = False  # what the stream already holds is delivered as far apart as it came
    unused_ms: int | None = None  # it ends after this long without a member or an acknowledgement
    config: bytes = b""  # its protocol's own

    def memory_cost(self) -> int:
        """About the memory that these settings take. The protocol holds its own part decoded too."""
        return 2 * len(self.config) + _WORD_BYTES * sum([pattern.count(b".") + 1 for pattern in self.patterns])


class GroupDelivery(Struct, gc=False):
    """One message as it is handed to a member."""

    entry: StreamEntry
    count: int  # 1 the first time
    number: int  # counts all deliveries of the consumer
    lag: int  # messages that are still to be delivered for the first time
    now: int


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
