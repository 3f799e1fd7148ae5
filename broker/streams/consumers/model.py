"""What a consumer is set up with, and what is stored of it."""

from enum import Enum
from typing import Final

from msgspec import Struct, field

from broker.model.settings import Rate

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


class Definition(Struct, frozen=True):
    """What a consumer was made with, and by whom."""

    vhost: str
    stream: str
    name: str
    creator: str
    created_us: int
    settings: ConsumerSettings


class PendingDelivery(Struct, array_like=True, gc=False):
    """A delivered message that waits for its acknowledgement."""

    sequence: int
    number: int  # of its first delivery
    count: int
    since: int  # its wait runs from here
