"""What a message counts for in a budget. It is apart from `Message` so that it can be compiled."""

from typing import Final

from msgspec import msgpack

from broker.model.message import Hop, Message

# What the objects around one queued message take, beside its own bytes.
MESSAGE_OVERHEAD: Final = 500
_KEY_OVERHEAD: Final = 48
_USUAL_ENVELOPE: Final = 512


def memory_cost(message: Message) -> int:
    """Roughly the bytes of memory that holding this message costs."""
    cost = len(message.body) + len(message.properties) + len(message.key) + MESSAGE_OVERHEAD
    if message.more_keys:
        cost += sum(map(len, message.more_keys)) + _KEY_OVERHEAD * len(message.more_keys)
    return cost + _unusual_bytes(message) if message.origin else cost


class _Paths:
    """The messages of a batch share their path, so it is measured once."""

    def __init__(self) -> None:
        self._last: tuple[Hop, ...] = ()
        self._size = 0

    def size_of(self, path: tuple[Hop, ...]) -> int:
        if path is not self._last:
            sizes = [len(hop.site) + len(hop.vhost) + len(hop.exchange) + len(hop.link) + len(hop.key) for hop in path]
            self._last, self._size = path, sum(sizes) + _KEY_OVERHEAD * len(path)
        return self._size


_paths: Final = _Paths()


def _unusual_bytes(message: Message) -> int:
    """Of its envelope, beyond the usual. It matters once it has an origin: another site can make any field large."""
    size = len(message.id) + len(message.minted) + len(message.origin) + len(message.exchange)
    size += _paths.size_of(message.path)
    if message.version is not None:
        size += len(message.version[1])
    if message.added:
        size += len(msgpack.encode(message.added))
    return max(size - _USUAL_ENVELOPE, 0)
