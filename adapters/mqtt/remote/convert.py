"""What another broker publishes to us as a message, and back. No message is refused for what it holds."""

from typing import Final

from adapters.mqtt import properties
from adapters.mqtt.codec import Publish, decode_publish
from adapters.mqtt.codes import MALFORMED, TOO_LARGE, V5, V311, ProtocolError
from adapters.mqtt.convert import properties_for, to_message
from adapters.mqtt.fields import Reader, varint
from adapters.mqtt.properties import MAX_PROPERTY_BYTES, decode_properties, encode_number
from broker.model.message import Message
from broker.model.properties import NEUTRAL, Properties, encode_neutral
from broker.model.topic_syntax import swap_separators

_FIXED_SIZES: Final = {properties.PAYLOAD_FORMAT: 1, properties.MESSAGE_EXPIRY: 4}
_STRING_COUNTS: Final = {
    properties.CONTENT_TYPE: 1,
    properties.RESPONSE_TOPIC: 1,
    properties.CORRELATION_DATA: 1,
    properties.USER_PROPERTY: 2,
}


def read_publish(data: bytes, first: int, start: int, end: int, is_v5: bool) -> Publish:
    try:
        return decode_publish(data, first, start, end, V5 if is_v5 else V311)
    except ProtocolError as error:
        if error.code != TOO_LARGE:
            raise
    # The broker has accepted these properties, and would send them again for ever.
    publish = decode_publish(data, first, start, end, V311)
    reader = Reader(publish.body, 0, len(publish.body))
    publish.properties = reader.take(reader.varint("the length of the properties"), "the list of properties")
    publish.body = publish.body[reader.at :]
    return publish


def incoming(publish: Publish) -> tuple[Message, tuple[int, ...]]:
    """With the identifiers of the subscriptions that it came by."""
    key, raw = swap_separators(publish.topic), publish.properties
    if not raw:
        return to_message(publish, key, "", None), ()
    identifiers: tuple[int, ...] = ()
    try:
        raw, identifiers = _split_identifiers(raw)
        if len(raw) <= MAX_PROPERTY_BYTES:
            given = decode_properties(raw, properties.OF_MESSAGE) if raw else None
            return to_message(publish, key, "", given), identifiers
    except ProtocolError:
        pass
    # Passed on as they are, they could end a subscriber's connection.
    message = to_message(publish, key, "", None)
    message.format, message.properties = NEUTRAL, encode_neutral(Properties(headers={"x-unreadable-properties": raw}))
    return message, identifiers


def properties_field(message: Message) -> bytes:
    raw = properties_for(message)
    if message.ttl_ms >= 0:
        # Rounded up, since Mosquitto takes 0 for no expiry.
        raw = encode_number(properties.MESSAGE_EXPIRY, max((message.ttl_ms + 999) // 1000, 1)) + raw
    return varint(len(raw)) + raw


def _split_identifiers(raw: bytes) -> tuple[bytes, tuple[int, ...]]:
    reader, kept, kept_from = Reader(raw, 0, len(raw)), [], 0
    identifiers = []
    while reader.has_more():
        start = reader.at
        name = reader.take(1, "a property")[0]
        if name == properties.SUBSCRIPTION_ID:
            identifiers.append(reader.varint("a subscription identifier"))
            kept.append(raw[kept_from:start])
            kept_from = reader.at
        elif name in _FIXED_SIZES:
            reader.take(_FIXED_SIZES[name], "a property")
        elif name in _STRING_COUNTS:
            for _ in range(_STRING_COUNTS[name]):
                reader.binary("a property")
        else:
            raise ProtocolError(MALFORMED, f"property {name} does not belong in this packet")
    return b"".join(kept) + raw[kept_from:], tuple(identifiers)
