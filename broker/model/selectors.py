"""What a binding wants, in a form that means the same on an exchange of any type.

A selector is `t` and a topic pattern, or `h` and the arguments of a headers binding.
"""

from collections.abc import Sequence
from typing import Any, Final

from msgspec import MsgspecError, msgpack

from broker.model.settings import Binding, ExchangeType
from broker.model.topic_syntax import LITERAL, ONE, REST
from broker.model.topics import covers, overlap, steps_of, words_of

TOPIC: Final = b"t"
HEADERS: Final = b"h"
EVERYTHING: Final = TOPIC + REST
MAX_SELECTOR_BYTES: Final = 4096


def selector_of(binding: Binding, kind: ExchangeType) -> bytes:
    """`kind` is how the binding matches. One too long to send becomes EVERYTHING, which loses nothing."""
    if kind is ExchangeType.TOPIC:
        selector = TOPIC + b".".join(steps_of(binding.key))
    elif kind is ExchangeType.DIRECT:
        selector = TOPIC + b".".join(LITERAL + word if word in (ONE, REST) else word for word in words_of(binding.key))
    elif kind is ExchangeType.HEADERS:
        selector = HEADERS + msgpack.encode(binding.arguments, order="deterministic")
    else:
        selector = EVERYTHING
    return selector if len(selector) <= MAX_SELECTOR_BYTES else EVERYTHING


def arguments_in(selector: bytes) -> dict[str, Any] | None:
    """None unless it selects by headers in a form that this site can read."""
    try:
        return msgpack.decode(selector[1:], type=dict[str, Any]) if selector.startswith(HEADERS) else None
    except (MsgspecError, RecursionError, ValueError):
        return None


def narrowed(selector: bytes, patterns: Sequence[bytes]) -> list[bytes]:
    """Selectors for at least what it wants within the patterns. None of them, if it wants nothing there."""
    if not patterns or not selector.startswith(TOPIC):
        return [selector]
    wanted = steps_of(selector[1:])
    touched = [steps for steps in map(steps_of, patterns) if overlap(wanted, steps)]
    if all(covers(wanted, steps) for steps in touched):
        return list(dict.fromkeys(TOPIC + b".".join(steps) for steps in touched))
    return [selector]
