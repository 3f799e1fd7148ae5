"""Messages from request headers, and to and from the JSON that batches, events and pulls share."""

import secrets
from collections.abc import Iterable
from typing import Any, Final

from msgspec import json
from msgspec.structs import replace

from adapters.http import header_names
from adapters.http.errors import Failure, invalid
from adapters.http.messages import Delivery, Draft
from adapters.http.urls import QUEUES, TOPICS, topic_key, unquoted, whole_number
from adapters.transport.text import bytes_text, header_text, id_bytes, id_text, text_bytes
from broker.model.message import MAX_TTL_MS, Message
from broker.model.properties import Properties, encode_neutral, properties_of
from broker.model.reply_addresses import reply_as_queue
from broker.model.settings import TOPIC_EXCHANGE
from broker.model.topic_syntax import swap_separators

JSON_TYPE: Final = "application/json"
MAX_PROPERTIES: Final = 64 << 10
_MAX_SHORT: Final = 255  # the most that AMQP can carry in an id, a type or a queue's name
_MAX_NESTING: Final = 16
_HEADER_PREFIX: Final = header_names.PREFIX.lower().encode()
_HEADER_NAMES: Final = header_names.NAMES.lower().encode()
_SINGLE: Final = {
    name.lower().encode(): name
    for name in ("Idempotency-Key", "Content-Type", "Content-Encoding", "Reply-To", "Correlation-Id", "Expiration")
}
_EMPTY: Final = Properties()
_IDS_PER_DRAW: Final = 128

_unused_ids: Final[list[bytes]] = []
_decode_text: Final = json.Decoder(str).decode


def read_headers(raw: Iterable[tuple[bytes, bytes]]) -> Draft:
    single: dict[str, str] = {}
    own: list[tuple[str, str]] = []
    listings: list[str] = []
    for name, value in raw:
        if name in _SINGLE:
            if _SINGLE[name] in single:
                raise invalid(f"the header {_SINGLE[name]} is given twice")
            single[_SINGLE[name]] = _header_value(value)
        elif name.startswith(_HEADER_PREFIX):
            own.append((name[len(_HEADER_PREFIX) :].decode(), _header_value(value)))
        elif name == _HEADER_NAMES:
            listings.append(_header_value(value))
    expiration = single.get("Expiration")
    return Draft(
        id=single.get("Idempotency-Key", ""),
        content_type=single.get("Content-Type", ""),
        content_encoding=single.get("Content-Encoding", ""),
        headers=header_names.from_lines(own, listings) if own or listings else {},
        reply_to=single.get("Reply-To", ""),
        correlation_id=single.get("Correlation-Id", ""),
        expiration=None if expiration is None else whole_number(expiration, "Expiration, in ms,", 0, MAX_TTL_MS),
    )


def to_message(draft: Draft, exchange: str, key: bytes, body: bytes) -> Message:
    """Without an id from the publisher it gets one here, since the answer must name the id that it will keep."""
    properties = _properties(draft)
    encoded = b"" if properties == _EMPTY else encode_neutral(properties)
    if len(encoded) > MAX_PROPERTIES:
        raise Failure(413, "too_large", f"the headers are larger than the limit of {MAX_PROPERTIES} bytes")
    if draft.retain and exchange != TOPIC_EXCHANGE:
        raise invalid("only a message to a topic can be retained")
    return Message(
        exchange,
        key,
        body,
        properties=encoded,
        id=_short(id_bytes(draft.id), "the id"),
        minted=b"" if draft.id else _mint(),
        persistent=True,
        retain=bool(draft.retain),
        priority=draft.priority or 0,
        ttl_ms=-1 if draft.expiration is None else draft.expiration,
    )


def line_to_message(line: Draft, shared: Draft, exchange: str, key: bytes) -> Message:
    """One line of a batch of whole messages, over what the request says for all of them."""
    body, is_json = _line_body(line)
    if line.topic is not None or line.key is not None:
        if not exchange or (line.topic is not None and line.key is not None):
            raise invalid("give at most one of `topic` and `key`, and neither when publishing to a queue")
        key = text_bytes(line.key or "") if line.topic is None else topic_key(line.topic)
    merged = replace(
        line,
        id=line.id or shared.id,
        content_type=line.content_type or (JSON_TYPE if is_json else ""),
        headers=shared.headers | line.headers,
        reply_to=line.reply_to or shared.reply_to,
        correlation_id=line.correlation_id or shared.correlation_id,
        expiration=shared.expiration if line.expiration is None else line.expiration,
        priority=shared.priority if line.priority is None else line.priority,
        retain=shared.retain if line.retain is None else line.retain,
    )
    return to_message(merged, exchange, key, body)


def to_delivery(message: Message) -> Delivery:
    properties = properties_of(message)
    delivery = Delivery(
        message.exchange,
        bytes_text(message.key),
        topic=bytes_text(swap_separators(message.key)) if message.exchange == TOPIC_EXCHANGE else None,
        id=id_text(message.id) or None,
        content_type=_valid_text(properties.content_type),
        content_encoding=_valid_text(properties.content_encoding),
        headers={_valid_text(name): _valid_text(header_text(value)) for name, value in properties.headers.items()},
        reply_to=_valid_text(reply_as_queue(properties)),
        correlation_id=id_text(properties.correlation_id),
        expiration=None if message.ttl_ms < 0 else message.ttl_ms,
        priority=message.priority,
        timestamp=properties.timestamp,
        type=_valid_text(properties.type),
        app_id=_valid_text(properties.app_id),
        user_id=_valid_text(properties.user_id),
    )
    try:
        delivery.body = message.body.decode()
    except UnicodeDecodeError:
        delivery.body_base64 = message.body
    return delivery


def _mint() -> bytes:
    """Drawn many at a time, since each draw is a system call."""
    if not _unused_ids:
        digits = secrets.token_hex(16 * _IDS_PER_DRAW).encode()
        _unused_ids.extend([digits[at : at + 32] for at in range(0, len(digits), 32)])
    return _unused_ids.pop()


def _valid_text(text: str) -> str:
    """Another protocol's decoder may keep bytes that are not UTF-8 as lone surrogates, which JSON cannot carry."""
    return text if text.isascii() else bytes_text(text.encode(errors="surrogateescape"))


def _header_value(value: bytes) -> str:
    """curl sends UTF-8, while browsers and Python's http.client send Latin-1."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.decode("latin-1")


def _properties(draft: Draft) -> Properties:
    _short(draft.content_type.encode(), "the content type")
    _short(draft.content_encoding.encode(), "the content encoding")
    for name, value in draft.headers.items():
        if not _short(name.encode(), "a header's name"):
            raise invalid("a header's name is empty")
        _check_value(value, _MAX_NESTING)
    properties = Properties(draft.content_type, draft.content_encoding, draft.headers, id_bytes(draft.correlation_id))
    reply_to = draft.reply_to
    if reply_to.startswith(TOPICS):
        properties.reply_key = topic_key(unquoted(reply_to.removeprefix(TOPICS), "the reply topic"))
    else:
        is_path = reply_to.startswith(QUEUES)
        properties.reply_queue = unquoted(reply_to.removeprefix(QUEUES), "the reply queue") if is_path else reply_to
        _short(properties.reply_queue.encode(), "the reply queue's name")
    return properties


def _check_value(value: Any, depth: int) -> None:
    if isinstance(value, int) and not -(1 << 63) <= value < 1 << 63:
        raise invalid("a number in a header does not fit in 64 bits")
    if isinstance(value, dict | list):
        if not depth:
            raise invalid(f"a header is nested deeper than the limit of {_MAX_NESTING} levels")
        for item in value.values() if isinstance(value, dict) else value:
            _check_value(item, depth - 1)


def _short(value: bytes, what: str) -> bytes:
    if len(value) > _MAX_SHORT:
        raise invalid(f"{what} is longer than the limit of {_MAX_SHORT} bytes")
    return value


def _line_body(line: Draft) -> tuple[bytes, bool]:
    """The body, and whether it was given as a JSON value other than a string."""
    written = bytes(line.body)
    if bool(written) == (line.body_base64 is not None):
        raise invalid("give one of `body` and `body_base64`")
    if line.body_base64 is not None:
        return line.body_base64, False
    if written.startswith(b'"'):
        return _decode_text(written).encode(), False
    return written, True
