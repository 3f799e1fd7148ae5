"""The headers and properties that another AMQP broker would take as commands, or lose. Each goes under another name."""

from collections.abc import Container
from decimal import Decimal
from typing import Any, Final

from msgspec import Struct

from adapters.amqp.content import HEADERS, REPLY_TO, USER_ID, Fields
from adapters.amqp.tables import decode_value, encode_value, split_table
from adapters.transport.text import bytes_text
from broker.model.reply_addresses import DIRECT_REPLY

DEATHS: Final = b"x-death"

_DISPLACED: Final = b"x-original-"
# The broker would route further copies by these, or close the channel.
_RENAMED: Final = {b"CC": b"x-cc", b"BCC": b"x-bcc"}
# By these, LavinMQ and RabbitMQ's plugins hold a message back, or confirm and discard it.
_COMMANDS: Final = frozenset((b"x-delay", b"x-deduplication-header"))
# A stream keeps its own routing under these names.
_OF_A_STREAM: Final = frozenset((b"x-exchange", b"x-routing-key", b"x-cc"))
_FILTER: Final = b"x-stream-filter-value"
_DIRECT_REPLY: Final = DIRECT_REPLY.encode()


class Target(Struct, frozen=True):
    """Where a link publishes."""

    user: bytes  # the link's login
    exchange: str
    queue: bytes | None
    is_stream: bool
    reads_deaths: bool  # the broker believes a publisher's `x-death`


def may_steer(properties: bytes, target: Target) -> bool:
    """A quick look, which clears most messages."""
    flags = USER_ID | REPLY_TO | HEADERS if target.is_stream else USER_ID | REPLY_TO
    if len(properties) < 2 or (properties[0] << 8 | properties[1]) & flags:
        return True
    return b"CC" in properties or b"x-de" in properties


def disarmed(
    fields: Fields, extra: dict[bytes, bytes], target: Target, own: Container[str]
) -> list[tuple[bytes, bytes]]:
    """The headers to send, with `extra` and what it takes out of `fields`. A link has set the `own`, and means them."""
    if fields.get(USER_ID, target.user) != target.user:  # the broker takes only that of the login
        extra[b"x-user-id"] = encode_value(bytes_text(fields.pop(USER_ID)))
    if fields.get(REPLY_TO) == _DIRECT_REPLY:  # and this only from a channel that consumes from it
        extra[b"x-reply-to"] = encode_value(bytes_text(fields.pop(REPLY_TO)))
    headers = []
    for name, value in split_table(fields.get(HEADERS, b"")):
        if (name in _COMMANDS and name.decode() not in own) or (name == DEATHS and _may_end_a_cycle(value, target)):
            headers.append((_DISPLACED + name, value))
        elif name not in extra:
            headers.append((_RENAMED.get(name, name), value))
    headers += extra.items()
    return [_for_stream(name, value) for name, value in headers] if target.is_stream else headers


def latest_death(deaths: bytes) -> dict[str, Any]:
    """The first entry in an encoded `x-death`, or an empty one."""
    match decode_value(deaths):
        case [dict(death), *_]:
            return death
    return {}


def _may_end_a_cycle(deaths: bytes, target: Target) -> bool:
    """RabbitMQ 3 discards a dead letter on its way to a queue in `x-death`, unless a consumer has rejected it since."""
    return target.reads_deaths and latest_death(deaths).get("reason") != "rejected"


def _for_stream(name: bytes, value: bytes) -> tuple[bytes, bytes]:
    """RabbitMQ's streams keep a list or table only under an `x-` name, and close the connection on a decimal."""
    is_nested = value.startswith((b"A", b"F"))
    if is_nested or value.startswith(b"D"):
        decoded = decode_value(value)
        if (plain := _without_decimals(decoded)) != decoded:
            value = encode_value(plain)
    is_lost = name in _OF_A_STREAM or (is_nested and not name.startswith(b"x-"))
    is_refused = name == _FILTER and not value.startswith(b"S")
    return _DISPLACED + name if is_lost or is_refused else name, value


def _without_decimals(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_decimals(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_decimals(item) for item in value]
    return str(value) if isinstance(value, Decimal) else value
