"""Knows our own messages when they come back from a broker that keeps no path and has no No Local."""

from collections import OrderedDict
from typing import Final

from xxhash import xxh3_64_intdigest

from broker.model.message import Hop, Message

_REMEMBERED: Final = 50_000


class LoopDetector:
    """Gives a returning message its path back. The link then decides, as for any other, where it may not go."""

    def __init__(self) -> None:
        self._paths: OrderedDict[int, tuple[Hop, ...]] = OrderedDict()

    def sent(self, id: bytes, key: bytes, message: Message) -> None:
        """`id` and `key` are those that a source on the same remote would see."""
        self._paths[_digest(id, key, message.body)] = message.path
        if len(self._paths) > _REMEMBERED:
            self._paths.popitem(last=False)

    def recognise(self, message: Message) -> None:
        if self._paths and message.id:
            message.path = self._paths.get(_digest(message.id, message.key, message.body), ())


def _digest(id: bytes, key: bytes, body: bytes) -> int:
    return xxh3_64_intdigest(body, xxh3_64_intdigest(b"%d %b%b" % (len(id), id, key)))
