"""What a federated exchange wants: selectors, which mean the same on an exchange of any type, and their paths.

A selector is `t` and a topic pattern, or `h` and the arguments of a headers binding.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Final

from msgspec import Meta, MsgspecError, Struct, field, msgpack

from broker.model.message import Message
from broker.model.settings import Binding, ExchangeType, Federating
from broker.model.topic_syntax import REST
from broker.model.topics import covers, literal_steps, overlap, steps_of

TOPIC: Final = b"t"
HEADERS: Final = b"h"
EVERYTHING: Final = TOPIC + REST
MOST_OFFERED: Final = 1024  # retained values that two sites compare at a time
MAX_SELECTOR_BYTES: Final = 4096
MAX_HOPS: Final = 64
MAX_PATHS: Final = 4  # with a limit on hops, and as many without
UNLIMITED_REACH: Final = 1 << 16


def selector_of(binding: Binding, kind: ExchangeType) -> bytes:
    """`kind` is how the binding matches. One too long to send becomes EVERYTHING, which loses nothing."""
    if kind is ExchangeType.TOPIC:
        selector = TOPIC + b".".join(steps_of(binding.key))
    elif kind is ExchangeType.DIRECT:
        selector = TOPIC + b".".join(literal_steps(binding.key))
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


class InterestPath(Struct, array_like=True, frozen=True):
    """The sites through which one subscriber's interest came."""

    sites: Annotated[tuple[Annotated[str, Meta(max_length=255)], ...], Meta(max_length=MAX_HOPS)]  # the nearest first
    reach: Annotated[int, Meta(ge=0)] = UNLIMITED_REACH  # the most hops that a message may have made on arriving


InterestPaths = Annotated[tuple[InterestPath, ...], Meta(max_length=2 * MAX_PATHS)]
Changes = dict[bytes, InterestPaths]  # by selector; no paths means that it is no longer wanted


class DownstreamRecord(Struct):
    """What the store keeps of the sending side of a federation link."""

    exchange: str
    options: Federating = field(name="terms")  # as it is stored
    peer: str = ""  # the receiving site, once it has been reached


def has_passed(message: Message, site: str) -> bool:
    hops = 0 if message.federation_header is None else message.federation_header.hops
    return bool(hops) and any(hop.site == site for hop in message.path[-hops:])
