"""From sections to the core's message."""

from datetime import UTC, datetime, timedelta
from typing import Any, Final
from uuid import UUID

from msgspec import msgpack

from adapters.sections.addresses import parse_address
from adapters.sections.layout import ANNOTATIONS, APPLICATION, HEADER, PROPERTIES, WithSections, split
from adapters.sections.values import Described, Encoded, Malformed, Symbol, Timestamp, field, number
from adapters.transport.text import text_bytes
from broker.model.errors import Reason, Refused
from broker.model.message import Message
from broker.model.properties import NEUTRAL
from broker.model.settings import TOPIC_EXCHANGE

ENCODED_BODY: Final = "amqp-1.0"  # the type by which other protocols' consumers know a body that is still encoded
_EPOCH: Final = datetime.fromtimestamp(0, UTC)
# They tell of one delivery, and would be untrue of the next.
_OF_A_DELIVERY: Final = ("x-exchange", "x-routing-key", "x-stream-offset")


def to_message(payload: bytes, exchange: str, key: bytes, user: str | None = None) -> Message:
    """Raises Malformed, or Refused if the message names another user than this one as its sender."""
    return read_message(payload, exchange, key, user)[0]


def read_message(payload: bytes, exchange: str, key: bytes, user: str | None) -> tuple[Message, str]:
    """The message with its `to` address."""
    sections, values, body = split(payload)
    header, fields = values.get(HEADER) or [], values.get(PROPERTIES) or []
    view = WithSections(sections=sections)
    message = Message(exchange, key, body, NEUTRAL)
    to = ""
    if header:
        message.persistent = field(header, 0, bool, False)
        message.priority, message.ttl_ms = number(header, 1, 0, 8), number(header, 2, -1)
    if fields:
        message.id, to, reply_to = id_bytes(fields[0]), field(fields, 2, str, ""), field(fields, 4, str, "")
        _read_properties(fields, view)
        if user is not None and field(fields, 1, bytes, b"") not in (b"", user.encode()):
            text = f"user-id is set to {view.user_id[:100]!r} but the authenticated user is {user!r}"
            raise Refused(Reason.DENIED, text)
        view.reply_queue, view.reply_key = reply_parts(reply_to)
    if body and not sections.lead:
        view.type = ENCODED_BODY
    for name, value in (values.get(ANNOTATIONS) or {}).items():
        if (text := name_of(name)).startswith("x-") and text not in _OF_A_DELIVERY:
            view.headers[text] = _neutral(value)
    for name, value in (values.get(APPLICATION) or {}).items():
        view.headers[name_of(name)] = _neutral(value)
    message.properties = msgpack.encode(view)
    return message, to


def reply_parts(address: str) -> tuple[str, bytes]:
    """The reply queue and the reply key. What is neither passes for a queue's name."""
    exchange, key = parse_address(address) or (None, b"")
    if exchange == TOPIC_EXCHANGE and key:
        return "", key
    return key.decode() if exchange == "" else address, b""


def id_bytes(value: Any) -> bytes:
    if value is None or isinstance(value, bytes):
        return value or b""
    if isinstance(value, str):
        return text_bytes(value)
    if isinstance(value, int | UUID):
        return str(value).encode()
    raise Malformed("an id must be a string, a binary, a ulong or a uuid")


def name_of(key: Any) -> str:
    if isinstance(key, bytes):
        return key.decode(errors="replace")
    return key.name if isinstance(key, Symbol) else str(key)


def _read_properties(fields: list[Any], view: WithSections) -> None:
    view.user_id = field(fields, 1, bytes, b"").decode(errors="replace")
    view.type = field(fields, 3, str, "")
    view.correlation_id = id_bytes(fields[5] if len(fields) > 5 else None)
    view.content_type = field(fields, 6, Symbol, Symbol("")).name
    view.content_encoding = field(fields, 7, Symbol, Symbol("")).name
    if (created := field(fields, 9, Timestamp)) is not None and created.ms > 0:
        view.timestamp = created.ms // 1000


def _neutral(value: Any) -> Any:
    if isinstance(value, Symbol | UUID):
        return name_of(value)
    if isinstance(value, Timestamp):
        try:
            return _EPOCH + timedelta(milliseconds=value.ms)
        except OverflowError:
            return value.ms
    if isinstance(value, Described):
        return _neutral(value.value)
    if isinstance(value, list):
        return [_neutral(each) for each in value]
    if isinstance(value, dict):
        return {name_of(name): _neutral(each) for name, each in value.items()}
    return value.raw[1:] if isinstance(value, Encoded) else value
