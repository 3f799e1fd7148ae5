"""NATS messages to and from the core's.

`Message.properties` is the header block as it came. A reply subject goes before it, on a line of its own that starts
with a space; further words on that line are reserved.
"""

import re
from typing import Any, Final

from adapters.nats import headers
from adapters.nats.codec import Publish
from adapters.nats.subjects import to_key, to_subject
from adapters.transport.text import bytes_text, id_text
from broker.model.message import Message
from broker.model.properties import NATS, Properties, properties_of
from broker.model.reply_addresses import reply_as_key
from broker.model.settings import TOPIC_EXCHANGE

_ID: Final = b"Nats-Msg-Id"
_CORRELATION_ID: Final = b"Correlation-Id"
# A NATS service answers with no headers, so the requester's correlation id travels in the reply subject.
_CORRELATED: Final = b"$correlated."
_LINE_FEED: Final = 10
_SPACE: Final = 32
_DOLLAR: Final = 36
_LONGEST_ID_IN_SUBJECT: Final = 512

_find_id: Final = re.compile(rb"\r\nNats-Msg-Id:([^\r\n]*)").search
_match_correlated: Final = re.compile(rb"\$correlated\.((?:[0-9a-f]{2})+)\.(.+)").fullmatch


def to_message(publish: Publish, sender: str = "") -> Message:
    subject, block = publish.subject, publish.headers
    if subject[0] == _DOLLAR and (parts := _match_correlated(subject)):
        subject = parts[2]
        block = headers.extend(block, [(_CORRELATION_ID, id_text(bytes.fromhex(parts[1].decode())).encode())])
    properties = b" %b\n%b" % (publish.reply, block) if publish.reply else block
    usual_id = headers.sole_id(block)
    message = Message(TOPIC_EXCHANGE, to_key(subject), publish.body, NATS, properties, usual_id)
    if block and not usual_id and (found := _find_id(block)):
        message.id = headers.id_of(found[1].strip(b" \t"))
    if sender:
        message.sender = sender
    return message


def from_message(message: Message) -> Publish:
    if message.format != NATS:
        reply, block = _translate(message)
    else:
        reply, block = _split(message.properties) if message.properties else (b"", b"")
        if message.amended:
            block = headers.extend(block, _pairs({_ID: id_text(message.id)}, message.added or {}))
    return Publish(to_subject(message.key), reply, block, message.body)


def decode_properties(raw: bytes) -> Properties:
    reply, block = _split(raw)
    properties = Properties(reply_key=to_key(reply))
    found: dict[str, list[str | bytes]] = {}
    for name, value in headers.read(block):
        lowered = name.lower()
        if lowered == b"content-type" and not properties.content_type:
            properties.content_type = bytes_text(value)
        elif lowered == b"content-encoding" and not properties.content_encoding:
            properties.content_encoding = bytes_text(value)
        elif lowered == b"correlation-id" and not properties.correlation_id:
            properties.correlation_id = headers.id_of(value)
        elif name != _ID:
            found.setdefault(bytes_text(name), []).append(headers.value_of(value))
    properties.headers = {name: values[0] if len(values) == 1 else values for name, values in found.items()}
    return properties


def without_reply(raw: bytes) -> bytes:
    if not raw or raw[0] != _SPACE:
        return raw
    at = 1
    while at < len(raw) and raw[at] != _LINE_FEED:
        at += 1
    return raw[at + 1 :]


def _split(raw: bytes) -> tuple[bytes, bytes]:
    if not raw or raw[0] != _SPACE:
        return b"", raw
    line, _, block = raw.partition(b"\n")
    words = line.split()
    return words[0] if words else b"", block


def _translate(message: Message) -> tuple[bytes, bytes]:
    if not (message.properties or message.id or message.added):
        return b"", b""
    properties = properties_of(message)
    reply = reply_as_key(properties)
    if reply:
        reply = to_subject(reply)
        if 0 < len(properties.correlation_id) <= _LONGEST_ID_IN_SUBJECT:
            reply = b"%b%b.%b" % (_CORRELATED, properties.correlation_id.hex().encode(), reply)
    known = {
        _ID: id_text(message.id),
        b"Content-Type": properties.content_type,
        b"Content-Encoding": properties.content_encoding,
        _CORRELATION_ID: id_text(properties.correlation_id),
        b"Amqp-Type": properties.type,
        b"Amqp-App-Id": properties.app_id,
        b"Amqp-User-Id": properties.user_id,
        b"Amqp-Timestamp": "" if properties.timestamp is None else str(properties.timestamp),
    }
    return reply, headers.extend(b"", _pairs(known, properties.headers))


def _pairs(known: dict[bytes, str], others: dict[str, Any]) -> list[tuple[bytes, bytes]]:
    pairs = [(name, headers.safe_value(value)) for name, value in known.items() if value]
    for text, value in others.items():
        name = headers.safe_name(text)
        if known.get(name):  # clients differ on which of two equal names they show
            name = b"%%%02X%b" % (name[0], name[1:])
        pairs.append((name, headers.safe_value(value)))
    return pairs
