"""What a message counts for in a budget. It is apart from `Message` so that it can be compiled."""

from typing import Final

from broker.model.message import Message

# What the objects around one queued message take, beside its own bytes.
_OVERHEAD: Final = 500
_KEY_OVERHEAD: Final = 48


def memory_cost(message: Message) -> int:
    """Roughly the bytes of memory that holding this message costs."""
    cost = len(message.body) + len(message.properties) + len(message.key) + _OVERHEAD
    if message.more_keys:
        cost += sum(map(len, message.more_keys)) + _KEY_OVERHEAD * len(message.more_keys)
    return cost
