"""The protocol-neutral view of a message's properties, decoded only when someone asks for it."""

from collections.abc import Callable
from typing import Any, Final

from msgspec import Struct, msgpack

from broker.model.message import Message

# Values of `Message.format`. They are stored, so a number never changes its meaning.
NEUTRAL: Final = 0
AMQP: Final = 1
MQTT: Final = 2
STOMP: Final = 3
NATS: Final = 4
AMQP10: Final = 5  # also of RabbitMQ's stream protocol


class Properties(Struct, omit_defaults=True):
    """Header values are None, bool, int, float, Decimal, str, bytes, an aware datetime, or lists and dicts of them."""

    content_type: str = ""
    content_encoding: str = ""
    headers: dict[str, Any] = {}
    correlation_id: bytes = b""
    reply_queue: str = ""  # set by protocols that reply to a queue; see broker.model.reply_addresses
    reply_key: bytes = b""  # set by protocols that reply to a topic
    timestamp: int | None = None  # seconds since 1970
    type: str = ""
    app_id: str = ""
    user_id: str = ""


_decode_neutral: Final = msgpack.Decoder(Properties).decode
_decoders: Final[dict[int, Callable[[bytes], Properties]]] = {NEUTRAL: _decode_neutral}
_reply_tests: Final[dict[int, Callable[[bytes], bool]]] = {NEUTRAL: lambda raw: b"reply_" in raw}


def register(format: int, decoder: Callable[[bytes], Properties]) -> None:
    """The decoder returns a fresh object, and raises ValueError for bytes that it cannot read."""
    _decoders[format] = decoder


def register_reply_test(format: int, test: Callable[[bytes], bool]) -> None:
    """A quick look at raw properties. It may be true of some that have no reply address."""
    _reply_tests[format] = test


def may_want_reply(message: Message) -> bool:
    return bool(message.properties) and _reply_tests.get(message.format, bool)(message.properties)


def encode_neutral(properties: Properties) -> bytes:
    """The raw properties for a message in the NEUTRAL format."""
    return msgpack.encode(properties)


def properties_of(message: Message) -> Properties:
    """Never fails: properties that cannot be read must not keep the body from its consumer."""
    properties = Properties()
    if message.properties:
        try:
            properties = _decoders[message.format](message.properties)
        except (KeyError, ValueError, RecursionError):
            properties.headers["x-unreadable-properties"] = message.properties
    if message.added:
        properties.headers.update(message.added)
    return properties
