"""What a message counts for in a budget. It is apart from `Message` so that it can be compiled."""

from typing import Final

from msgspec import msgpack

from broker.model.message import Message

# What the objects around one queued message take, beside its own bytes.
_OVERHEAD: Final = 500
_KEY_OVERHEAD: Final = 48
_USUAL_ENVELOPE: Final = 512


def memory_cost(message: Message) -> int:
    """Roughly the bytes of memory that holding this message costs."""
    cost = len(message.body) + len(message.properties) + len(message.key) + _OVERHEAD
    if message.more_keys:
        cost += sum(map(len, message.more_keys)) + _KEY_OVERHEAD * len(message.more_keys)
    return cost + _unusual_bytes(message) if message.origin else cost


def _unusual_bytes(message: Message) -> int:
    """Of its envelope, beyond the usual. It matters once it has an origin: another site can make any field large."""
    size = len(message.id) + len(message.minted) + len(message.origin) + len(message.exchange)
    for hop in message.path:
        size += len(hop.site) + len(hop.vhost) + len(hop.exchange) + len(hop.link) + len(hop.key) + _KEY_OVERHEAD
    if message.version is not None:
        size += len(message.version[1])
    if message.added:
        size += len(msgpack.encode(message.added))
    return max(size - _USUAL_ENVELOPE, 0)
