"""Between AMQP's properties and the core's message, in both directions."""

from typing import Any, Final

from adapters.amqp import content
from adapters.amqp.content import HEADERS, Fields, join_properties, split_properties
from adapters.amqp.errors import AmqpError, precondition_failed
from adapters.amqp.tables import (
    MAX_SHORT,
    check_table,
    decode_table,
    decode_value,
    encode_value,
    join_table,
    split_table,
    utf8,
)
from adapters.transport.text import bytes_text, text_bytes
from broker.model.message import MAX_TTL_MS, Message
from broker.model.properties import AMQP, Properties, properties_of
from broker.model.reply_addresses import reply_as_queue

# Where that which AMQP has no room for goes instead.
_FULL_KEY: Final = b"x-routing-key"
_LONG_HEADERS: Final = b"x-long-headers"
_OMITTED_HEADERS: Final = b"x-omitted-headers"
_LONG_PROPERTIES: Final = {
    content.CONTENT_TYPE: b"x-content-type",
    content.CONTENT_ENCODING: b"x-content-encoding",
    content.CORRELATION_ID: b"x-correlation-id",
    content.REPLY_TO: b"x-reply-to",
    content.MESSAGE_ID: b"x-message-id",
    content.TYPE: b"x-type",
    content.USER_ID: b"x-user-id",
    content.APP_ID: b"x-app-id",
}
_OMITTED_NAMES: Final = 5
_ROOM_FOR_OMITTED: Final = 64 + _OMITTED_NAMES * (5 + MAX_SHORT)

_NO_PROPERTIES: Final = b"\0\0"
_CC: Final = b"CC"
_BCC: Final = b"BCC"

Headers = list[tuple[bytes, bytes]]


def to_message(exchange: str, key: bytes, properties: bytes, fields: Fields, body: bytes) -> Message:
    """`fields` is `properties`, split. Raises AmqpError for properties that no consumer should be handed."""
    message = Message(
        exchange,
        key,
        body,
        AMQP,
        properties,
        fields.get(content.MESSAGE_ID, b""),
        fields.get(content.DELIVERY_MODE) == content.PERSISTENT,
    )
    if content.PRIORITY in fields:
        message.priority = fields[content.PRIORITY][0]
    if content.EXPIRATION in fields:
        message.ttl_ms = _time_to_live(fields[content.EXPIRATION])
    if table := fields.get(HEADERS):
        check_table(table)
        if table.find(_CC) >= 0:
            _take_more_keys(message, fields)
    return message


def decode_properties(properties: bytes) -> Properties:
    """For other protocols, and for the core's headers exchange."""
    try:
        fields = split_properties(properties)
        headers = decode_table(fields.get(HEADERS, b""))
    except AmqpError as error:
        raise ValueError(error.text) from None

    def text(flag: int) -> str:
        return fields.get(flag, b"").decode(errors="replace")

    return Properties(
        content_type=text(content.CONTENT_TYPE),
        content_encoding=text(content.CONTENT_ENCODING),
        headers=headers,
        correlation_id=text_bytes(bytes_text(fields.get(content.CORRELATION_ID, b""))),
        reply_queue=text(content.REPLY_TO),
        timestamp=int.from_bytes(fields[content.TIMESTAMP]) if content.TIMESTAMP in fields else None,
        type=text(content.TYPE),
        app_id=text(content.APP_ID),
        user_id=text(content.USER_ID),
    )


def checked_fields(properties: bytes) -> Fields:
    """Raises AmqpError unless the headers are well formed too."""
    fields = split_properties(properties)
    check_table(fields.get(HEADERS, b""))
    return fields


def has_user_id(properties: bytes) -> bool:
    return len(properties) > 1 and properties[1] & content.USER_ID != 0


def without_user_id(properties: bytes) -> bytes:
    try:
        fields = split_properties(properties)
    except AmqpError as error:
        raise ValueError(error.text) from None
    return join_properties({flag: value for flag, value in fields.items() if flag != content.USER_ID})


def from_message(message: Message, room: int, delivery_count: int = 0) -> tuple[bytes, bytes]:
    """The routing key and the properties to send, the properties taking at most `room` bytes."""
    own = _own_fields(message)
    fields, headers = own or _foreign_fields(message)
    if own and message.amended:
        _amend(message, fields, headers)
    if delivery_count:
        _set_headers(headers, {"x-delivery-count": delivery_count})
    key = message.key
    if len(key) > MAX_SHORT or not (own or key.isascii()):
        # Several clients drop their connection on a key that is not UTF-8, and would at each redelivery.
        key = key[:MAX_SHORT].decode(errors="ignore").encode()
        if key != message.key:
            headers.append((_FULL_KEY, encode_value(bytes_text(message.key))))
    for flag in [flag for flag, value in fields.items() if len(value) > MAX_SHORT and flag != HEADERS]:
        headers.append((_LONG_PROPERTIES[flag], encode_value(bytes_text(fields.pop(flag)))))
    if headers or HEADERS in fields:
        fields[HEADERS] = join_table(headers)
    properties = join_properties(fields)
    if len(properties) > room:
        fields[HEADERS] = join_table(_without_largest(headers, len(properties) - room))
        properties = join_properties(fields)
    return key, properties


def _time_to_live(expiration: bytes) -> int:
    if not expiration.removeprefix(b"+").isdigit() or int(expiration) > MAX_TTL_MS:
        shown = expiration.decode(errors="replace")
        raise precondition_failed(f"invalid expiration {shown!r}: expected milliseconds, from 0 to {MAX_TTL_MS}")
    return int(expiration)


def _take_more_keys(message: Message, fields: Fields) -> None:
    headers, keys = split_table(fields[HEADERS]), []
    for name, value in headers:
        if name in (_CC, _BCC):
            listed = decode_value(value)
            if not isinstance(listed, list):
                raise precondition_failed(f"invalid message: the header {name.decode()} must be an array")
            keys += [utf8(key) for key in listed if isinstance(key, str)]
    message.more_keys = tuple(key for key in dict.fromkeys(keys) if len(key) <= MAX_SHORT)
    shown = [header for header in headers if header[0] != _BCC]
    if len(shown) < len(headers):
        message.properties = join_properties(fields | {HEADERS: join_table(shown)})


def _own_fields(message: Message) -> tuple[Fields, Headers] | None:
    if message.format != AMQP:
        return None
    try:
        fields = checked_fields(message.properties or _NO_PROPERTIES)
    except AmqpError:
        return None
    return fields, split_table(fields.get(HEADERS, b""))


def _amend(message: Message, fields: Fields, headers: Headers) -> None:
    if message.id and message.id != fields.get(content.MESSAGE_ID):
        fields[content.MESSAGE_ID] = utf8(bytes_text(message.id))
    if message.ttl_ms >= 0:
        fields[content.EXPIRATION] = b"%d" % message.ttl_ms
    else:
        fields.pop(content.EXPIRATION, None)
    if message.added:
        _set_headers(headers, message.added)


def _foreign_fields(message: Message) -> tuple[Fields, Headers]:
    properties = properties_of(message)
    fields: Fields = {}
    _set_text(fields, content.CONTENT_TYPE, properties.content_type)
    _set_text(fields, content.CONTENT_ENCODING, properties.content_encoding)
    _set_text(fields, content.CORRELATION_ID, bytes_text(properties.correlation_id))
    _set_text(fields, content.REPLY_TO, reply_as_queue(properties))
    _set_text(fields, content.EXPIRATION, str(message.ttl_ms) if message.ttl_ms >= 0 else "")
    _set_text(fields, content.MESSAGE_ID, bytes_text(message.id))
    _set_text(fields, content.TYPE, properties.type)
    _set_text(fields, content.USER_ID, properties.user_id)
    _set_text(fields, content.APP_ID, properties.app_id)
    fields[content.DELIVERY_MODE] = content.PERSISTENT if message.persistent else content.TRANSIENT
    if message.priority:
        fields[content.PRIORITY] = bytes((message.priority,))
    if properties.timestamp is not None and 0 <= properties.timestamp < 1 << 64:
        fields[content.TIMESTAMP] = properties.timestamp.to_bytes(8)
    headers: Headers = []
    if properties.headers:
        _set_headers(headers, properties.headers)
    return fields, headers


def _set_text(fields: Fields, flag: int, text: str) -> None:
    if text:
        fields[flag] = utf8(text)


def _set_headers(headers: Headers, values: dict[str, Any]) -> None:
    named = {utf8(name): value for name, value in values.items()}
    if headers:
        headers[:] = [header for header in headers if header[0] not in named]
    headers += [(name, encode_value(value)) for name, value in named.items() if len(name) <= MAX_SHORT]
    if pairs := [[name.decode(), value] for name, value in named.items() if len(name) > MAX_SHORT]:
        headers.append((_LONG_HEADERS, encode_value(pairs)))


def _without_largest(headers: Headers, excess: int) -> Headers:
    """A content header cannot span frames, and clients drop a connection that sends one too large."""
    excess += _ROOM_FOR_OMITTED
    omitted: dict[int, str] = {}
    for index in sorted(range(len(headers)), key=lambda index: -len(headers[index][0]) - len(headers[index][1])):
        if excess <= 0:
            break
        name, value = headers[index]
        excess -= 1 + len(name) + len(value)
        omitted[index] = name.decode(errors="ignore")
    note = {"count": len(omitted), "largest": list(omitted.values())[:_OMITTED_NAMES]}
    kept = [header for index, header in enumerate(headers) if index not in omitted]
    return [*kept, (_OMITTED_HEADERS, encode_value(note))]
