"""A durable consumer's records. Each is apart because it changes at its own rate."""

from collections.abc import Callable
from typing import Final

from msgspec import Struct, msgpack

from broker.store.records import Records
from broker.streams.consumers.model import ConsumerSettings

# Any other part is a run of pending deliveries.
DEFINITION: Final = -1
PROGRESS: Final = -2
PICKS: Final = -3


class Definition(Struct, frozen=True):
    vhost: str
    stream: str
    name: str
    creator: str
    created_us: int
    settings: ConsumerSettings


class Saver:
    def __init__(self, records: Records, kind: str, stream_id: str, name: str) -> None:
        self._records = records
        self._kind = _record_kind(kind)
        self._owner = stream_id, name

    def save(self, part: int, encode: Callable[[], bytes | None]) -> None:
        self._records.put_later(self._kind, msgpack.encode((*self._owner, part)), encode)


def recall(records: Records, kind: str) -> dict[tuple[str, str], dict[int, bytes]]:
    """The parts of each consumer, by its stream's id and its name."""
    found: dict[tuple[str, str], dict[int, bytes]] = {}
    decode = msgpack.Decoder(tuple[str, str, int]).decode
    for key, value in records.take(_record_kind(kind)).items():
        stream_id, name, part = decode(key)
        found.setdefault((stream_id, name), {})[part] = value
    return found


def _record_kind(kind: str) -> str:
    return f"{kind} consumer"
