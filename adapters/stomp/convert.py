"""Frames to and from messages. A message keeps its STOMP headers as their lines, escaped as in 1.2."""

from typing import Any, Final

from adapters.stomp.codec import V1_2, StompError, header_lines, is_number, number, parse_header_lines
from adapters.stomp.destinations import format_destination, parse_destination, reply_destination
from adapters.transport.text import header_text, id_bytes, id_text
from broker.model.message import MAX_TTL_MS, Message
from broker.model.properties import STOMP, Properties, properties_of
from broker.model.settings import TOPIC_EXCHANGE

ID: Final = "amqp-message-id"

# These steer one frame. A message's own header of such a name is shown under the prefix.
_FRAMING: Final = frozenset(
    {"destination", "content-length", "receipt", "transaction", "message-id", "subscription", "ack", "redelivered", ""}
)
# The site has checked these, so no ordinary header may pass for one.
_VOUCHED_FOR: Final = ("user-id", "reply-to")
_DISPLACED: Final = "x-original-"


def to_message(exchange: str, key: bytes, headers: dict[str, str], body: bytes) -> Message:
    """`headers` are a SEND's without `destination`, `receipt` and `transaction`, and may be changed."""
    if not headers:
        return Message(exchange, key, body, STOMP)
    if not _FRAMING.isdisjoint(headers):
        if "message-id" in headers and ID not in headers:
            headers[ID] = headers.pop("message-id")
        headers = _without_framing(headers)
    message = Message(exchange, key, body, STOMP, header_lines(headers, V1_2))
    message.persistent = headers.get("persistent") == "true"
    if ID in headers:
        message.id = id_bytes(headers[ID])
    if "priority" in headers:
        message.priority = number("priority", headers["priority"], 255)
    if "expiration" in headers:
        message.ttl_ms = number("expiration", headers["expiration"], MAX_TTL_MS)
    return message


def message_lines(message: Message, version: str) -> bytes:
    """The header lines that belong to the message itself, not to one delivery of it."""
    raw = message.properties
    # What came over a link is read before it is trusted to be whole lines.
    if message.format == STOMP and not message.amended and not message.origin and (version == V1_2 or b"\\" not in raw):
        return raw
    return header_lines(message_headers(message), version)


def message_headers(message: Message) -> dict[str, str]:
    headers = _own_headers(message)
    if headers is None:
        properties = properties_of(message)
        headers, extra = _standard_headers(properties), properties.headers
        if message.priority:
            headers["priority"] = str(message.priority)
    else:
        extra = message.added or {}
        for name in (ID, "expiration", *extra):
            headers.pop(name, None)
    if message.id:
        headers[ID] = id_text(message.id)
    if message.ttl_ms >= 0:
        headers["expiration"] = str(message.ttl_ms)
    if message.persistent:
        headers["persistent"] = "true"
    for name, value in extra.items():
        name = _without_nul(name)
        while name in _FRAMING or name in headers or name in _VOUCHED_FOR:
            name = _DISPLACED + name
        headers[name] = _without_nul(header_text(value))
    return headers


def decode_properties(raw: bytes) -> Properties:
    headers: dict[str, Any] = parse_header_lines(raw)
    for in_envelope in (ID, "persistent", "priority", "expiration"):
        headers.pop(in_envelope, None)
    properties = Properties(
        content_type=headers.pop("content-type", ""),
        content_encoding=headers.pop("content-encoding", ""),
        correlation_id=id_bytes(headers.pop("correlation-id", "")),
        type=headers.pop("type", ""),
        app_id=headers.pop("app-id", ""),
        user_id=headers.pop("user-id", ""),
        headers=headers,
    )
    if is_number(headers.get("timestamp", "")):
        properties.timestamp = int(headers.pop("timestamp"))
    if "reply-to" in headers:
        _set_reply(properties, headers.pop("reply-to"))
    return properties


def may_have_user_id(raw: bytes) -> bool:
    return raw.find(b"user-id") >= 0


def without_user_id(raw: bytes) -> bytes:
    headers = parse_header_lines(raw)
    return raw if headers.pop("user-id", None) is None else header_lines(headers, V1_2)


def _set_reply(properties: Properties, address: str) -> None:
    try:
        destination = parse_destination(address)
    except StompError:
        destination = None
    if destination is not None and destination.exchange == TOPIC_EXCHANGE:
        properties.reply_key = destination.key
    elif destination is not None and destination.queue:
        properties.reply_queue = destination.queue
    else:
        properties.headers["reply-to"] = address  # no other protocol has a reply address of this kind


def _own_headers(message: Message) -> dict[str, str] | None:
    if message.format != STOMP:
        return None
    try:
        return _without_framing(parse_header_lines(message.properties))
    except StompError:
        return None


def _without_framing(headers: dict[str, str]) -> dict[str, str]:
    return {(_DISPLACED + name if name in _FRAMING else name): value for name, value in headers.items()}


def _standard_headers(properties: Properties) -> dict[str, str]:
    texts = (
        ("content-type", properties.content_type),
        ("content-encoding", properties.content_encoding),
        ("type", properties.type),
        ("app-id", properties.app_id),
        ("user-id", properties.user_id),
    )
    headers = {name: _without_nul(text) for name, text in texts if text}
    if properties.correlation_id:
        headers["correlation-id"] = id_text(properties.correlation_id)
    if properties.timestamp is not None:
        headers["timestamp"] = str(properties.timestamp)
    if properties.reply_key:
        headers["reply-to"] = format_destination(TOPIC_EXCHANGE, properties.reply_key)
    elif properties.reply_queue:
        headers["reply-to"] = reply_destination(properties.reply_queue)
    return headers


def _without_nul(text: str) -> str:
    return id_text(text.encode(errors="replace")) if "\0" in text else text
