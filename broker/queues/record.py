"""What is stored of a durable queue, beside its pages."""

from msgspec import Struct

from broker.model.settings import QueueSettings, Use


class QueueRecord(Struct):
    number: int
    settings: QueueSettings  # as they were given
    claimants: tuple[str, ...]
    use: Use | None = None  # None in a record of release 0.1.0
