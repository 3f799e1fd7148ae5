"""What the store keeps of a stream beside its messages. It is decoded, so it cannot be in a compiled module."""

from typing import Final

from msgspec import Struct

from broker.model.stream_settings import StreamSettings

STREAM_RECORD: Final = "stream"
BOUNDS_RECORD: Final = "stream ends"


class StreamRecord(Struct):
    number: int  # never reused, so a deleted stream's chunks cannot pass for its successor's
    id: str
    created_us: int
    settings: StreamSettings
    config: bytes = b""  # an adapter's own
    runs: list[tuple[int, int]] = []  # for each later run that has appended, its first sequence number and a salt


class LogBounds(Struct, array_like=True):
    """A log's ends, stored with every change so that no removal or damage lets a sequence number be used again."""

    first: int = 1
    last: int = 0
    count: int = 0
    last_us: int = 0
    last_id: bytes = b""
    is_deleted: bool = False  # it stays until the last chunk is swept
