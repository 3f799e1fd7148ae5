"""Between sections and the core's message, whichever protocol brought it."""

from datetime import UTC, datetime, timedelta
from functools import lru_cache, partial
from typing import Any, Final
from urllib.parse import quote, unquote, unquote_to_bytes
from uuid import UUID

from msgspec import msgpack
from msgspec.structs import replace

from adapters.amqp10_format.decode import Malformed, decode, field, items, number
from adapters.amqp10_format.encode import (
    NULL,
    boolean,
    composite,
    descriptor,
    encode,
    mapping,
    sized,
    string,
    symbol,
    ubyte,
    uint,
)
from adapters.amqp10_format.sections import (
    ANNOTATIONS,
    APPLICATION,
    DATA,
    HEADER,
    PROPERTIES,
    around,
    split,
    value_of,
)
from adapters.amqp10_format.stored import Released, Sections
from adapters.amqp10_format.values import Described, Encoded, Symbol, Timestamp
from adapters.transport.text import bytes_text, header_text, text_bytes
from broker.model.errors import Reason, Refused
from broker.model.message import Message
from broker.model.properties import AMQP10, NEUTRAL, Properties, properties_of, register, register_reply_test
from broker.model.reply_addresses import reply_as_queue
from broker.model.sender_headers import CLIENT_HEADER, USER_HEADER, register_user_id
from broker.model.settings import TOPIC_EXCHANGE

ENCODED_BODY: Final = "amqp-1.0"  # the type by which other protocols' consumers know a body that is still encoded
_EPOCH: Final = datetime.fromtimestamp(0, UTC)
# They tell of one delivery, and would be untrue of the next.
_OF_A_DELIVERY: Final = ("x-exchange", "x-routing-key", "x-stream-offset")
_USER_ID: Final = 1  # positions in the properties section
_REPLY_TO: Final = 4
_NO_SYMBOL: Final = Symbol("")
_LONGEST_CACHED: Final = 64
_MAX_UINT: Final = (1 << 32) - 1

_decode_sections: Final = msgpack.Decoder(Sections).decode
_decode_released: Final = msgpack.Decoder(Released).decode
_encode_sections: Final = msgpack.Encoder().encode


def register_format() -> None:
    """Lets the core and the other protocols read such messages."""
    register(AMQP10, decode_properties)
    register_reply_test(AMQP10, partial(_may_have_field, _REPLY_TO))
    register_user_id(AMQP10, partial(_may_have_field, _USER_ID), _without_user_id)


def to_message(payload: bytes, exchange: str, key: bytes, user: str | None = None) -> Message:
    """With its delivery annotations, as the stream protocol keeps them. It raises like `read_message`."""
    return read_message(payload, exchange, key, user, True)[0]


def read_message(
    payload: bytes, exchange: str, key: bytes, user: str | None, keeps_delivery: bool = False
) -> tuple[Message, str]:
    """The message with its `to` address. Raises Malformed, or Refused if it names another user as its sender."""
    sections, values, body = split(payload)
    if not keeps_delivery:
        sections.delivery = b""
    message, to = Message(exchange, key, body, AMQP10, _encode_sections(sections)), ""
    if header := values.get(HEADER):
        message.persistent = field(header, 0, bool, False)
        message.priority, message.ttl_ms = number(header, 1, 0, 8), number(header, 2, -1)
    if fields := values.get(PROPERTIES):
        message.id, to, named = id_bytes(fields[0]), field(fields, 2, str, ""), _read_properties(fields).user_id
        if user is not None and field(fields, _USER_ID, bytes, b"") not in (b"", user.encode()):
            raise Refused(Reason.DENIED, f"user-id is set to {named[:100]!r} but the authenticated user is {user!r}")
    return message, to


def decode_properties(raw: bytes) -> Properties:
    """The view for other protocols. Raises ValueError."""
    sections = _decode_sections(raw)
    view = _read_properties(value_of(PROPERTIES, sections.properties) or [])
    if sections.size and not sections.lead:
        view.type = ENCODED_BODY
    for name, value in (value_of(ANNOTATIONS, sections.annotations) or {}).items():
        if (text := name_of(name)).startswith("x-") and text not in _OF_A_DELIVERY:
            view.headers[text] = _neutral(value)
    for name, value in (value_of(APPLICATION, sections.application) or {}).items():
        view.headers[name_of(name)] = _neutral(value)
    return view


def _may_have_field(index: int, raw: bytes) -> bool:
    try:
        fields = value_of(PROPERTIES, _decode_sections(raw).properties) or ()
        return len(fields) > index and fields[index] is not None
    except ValueError:
        return True


def _without_user_id(raw: bytes) -> bytes:
    if not decode_properties(raw).user_id:
        return raw
    sections = _decode_sections(raw)
    fields = items(sections.properties)
    fields[_USER_ID] = NULL
    return msgpack.encode(replace(sections, properties=composite(PROPERTIES, *fields)))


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


def _read_properties(fields: list[Any]) -> Properties:
    view = Properties()
    if not fields:
        return view
    if reply_to := field(fields, _REPLY_TO, str):
        view.reply_queue, view.reply_key = reply_parts(reply_to)
    view.user_id = field(fields, _USER_ID, bytes, b"").decode("utf-8", "replace")
    view.type = field(fields, 3, str, "")
    view.correlation_id = id_bytes(fields[5] if len(fields) > 5 else None)
    view.content_type = field(fields, 6, Symbol, _NO_SYMBOL).name
    view.content_encoding = field(fields, 7, Symbol, _NO_SYMBOL).name
    if (created := field(fields, 9, Timestamp)) is not None and created.ms > 0:
        view.timestamp = created.ms // 1000
    return view


def _neutral(value: Any) -> Any:
    if type(value) in (str, int):
        return value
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


def from_message(
    message: Message, annotations: dict[str, Any] | None = None, delivery_count: int = 0, is_first: bool | None = None
) -> bytes:
    """The header is left as it was unless `is_first` says whether this is the message's first delivery."""
    sections = sections_of(message)
    if is_first is not None:
        _set_header(message, sections, is_first, delivery_count)
    if annotations:
        sections.annotations = _with_entries(ANNOTATIONS, sections.annotations, annotations)
    return around(sections, message.body)


def sections_of(message: Message) -> Sections:
    """Its own, with what has changed on the way, or else new ones that say what its properties do."""
    try:
        sections = _own_sections(message)
    except (ValueError, RecursionError):
        sections = None
    if sections is None:
        return _foreign_sections(message)
    if message.amended:
        _amend(message, sections)
    return sections


def _own_sections(message: Message) -> Sections | None:
    sections = _decode_sections(message.properties) if message.format == AMQP10 else _released_sections(message)
    if sections is None:
        return None
    if sections.size != len(message.body):  # it was replaced on the way
        sections.lead, sections.size = _data_lead(message.body), len(message.body)
    if message.origin:
        # Another site wrote these. Unless they are sound, a client might read in them what was never authorized.
        found, values, body = split(around(sections, message.body))
        fields = values.get(PROPERTIES) or [None]
        id_bytes(fields[0])
        _read_properties(fields)
        if body != message.body or found != replace(sections, delivery=b""):
            return None
    return sections


def _released_sections(message: Message) -> Sections | None:
    """The neutral properties are what was authorized, so the sections must name the same sender and reply address."""
    if message.format != NEUTRAL or not message.properties:
        return None
    old = _decode_released(message.properties)
    if old.sections is None:
        return None
    raw = msgpack.encode(replace(old.sections, delivery=old.verbatim_part[1]))
    view = decode_properties(raw)
    if view.user_id and not old.user_id:  # its sender was not trusted
        raw, view.user_id = _without_user_id(raw), ""
    agrees = (view.user_id, view.reply_queue, view.reply_key) == (old.user_id, old.reply_queue, old.reply_key)
    return _decode_sections(raw) if agrees else None


def _foreign_sections(message: Message) -> Sections:
    properties, sections = properties_of(message), Sections(lead=_data_lead(message.body))
    if properties.reply_key:
        reply_to = exchange_address(TOPIC_EXCHANGE, properties.reply_key)
    else:
        reply_to = properties.reply_queue and queue_address(reply_as_queue(properties))
    seconds = properties.timestamp
    fields = [
        _id(message.id),
        encode(properties.user_id.encode(errors="replace") or None),
        NULL,
        encode(properties.type or None),
        encode(reply_to or None),
        _id(properties.correlation_id),
        symbol(properties.content_type) if properties.content_type else NULL,
        symbol(properties.content_encoding) if properties.content_encoding else NULL,
        NULL,
        encode(Timestamp(seconds * 1000)) if seconds is not None and 0 <= seconds < 1 << 53 else NULL,
    ]
    if fields.count(NULL) < len(fields):
        sections.properties = composite(PROPERTIES, *fields)
    _set_header(message, sections)
    _set_headers(sections, properties.headers)
    return sections


def _amend(message: Message, sections: Sections) -> None:
    fields = items(sections.properties) or [NULL]
    if message.id and message.id != id_bytes(decode(fields[0])):
        sections.properties = composite(PROPERTIES, _id(message.id), *fields[1:])
    if sections.header or message.ttl_ms >= 0:
        _set_header(message, sections)
    added = message.added or {}
    if USER_HEADER in added:
        sections.annotations = _without_forgeries(ANNOTATIONS, sections.annotations, added)
        sections.application = _without_forgeries(APPLICATION, sections.application, added)
    _set_headers(sections, added)


def _without_forgeries(code: int, section: bytes, added: dict[str, Any]) -> bytes:
    """The core empties the other spellings of a stamp among the headers, but not every entry here is a header."""
    names = [name_of(decode(name)) for name in items(section)[::2]]
    forged = {name: added.get(name, "") for name in names if name.strip().lower() in (USER_HEADER, CLIENT_HEADER)}
    return _with_entries(code, section, forged) if forged else section


def _set_header(message: Message, sections: Sections, is_first: bool | None = None, count: int = 0) -> None:
    old = sections.header
    make = _cached_header if len(old) <= _LONGEST_CACHED else _header
    sections.header = make(old, message.persistent, message.priority, message.ttl_ms, is_first, count)


def _header(old: bytes, persistent: bool, priority: int, ttl_ms: int, is_first: bool | None, count: int) -> bytes:
    fields = (items(old) + [NULL] * 5)[:5]
    fields[0] = boolean(persistent)
    if priority:
        fields[1] = ubyte(priority)
    fields[2] = uint(min(ttl_ms, _MAX_UINT)) if ttl_ms >= 0 else NULL
    if is_first is not None:
        fields[3:] = boolean(is_first), uint(min(count, _MAX_UINT))
    return composite(HEADER, *fields)


_cached_header: Final = lru_cache(256)(_header)


def _set_headers(sections: Sections, headers: dict[str, Any]) -> None:
    """Those that start with `x-` are annotations. They also replace an application property of the same name."""
    if not headers:
        return
    present = {name_of(decode(name)) for name in items(sections.application)[::2]}
    annotations = {name: value for name, value in headers.items() if name.startswith("x-") and name.isascii()}
    application = {
        name: header_text(value) if isinstance(value, list | tuple | dict) else value  # only simple types are allowed
        for name, value in headers.items()
        if name not in annotations or name in present
    }
    if annotations:
        sections.annotations = _with_entries(ANNOTATIONS, sections.annotations, annotations)
    if application:
        sections.application = _with_entries(APPLICATION, sections.application, application)


def _with_entries(code: int, section: bytes, entries: dict[str, Any]) -> bytes:
    old = items(section)
    new: list[bytes] = []
    for index in range(0, len(old), 2):
        if name_of(decode(old[index])) not in entries:
            new += old[index : index + 2]
    for name, value in entries.items():
        new.append(symbol(name) if code == ANNOTATIONS else string(name))
        new.append(encode(value))
    return descriptor(code) + mapping(new)


def _id(value: bytes) -> bytes:
    if not value:
        return NULL
    text = bytes_text(value)
    return encode(text if text.encode() == value else value)


def _data_lead(body: bytes) -> bytes:
    return descriptor(DATA) + sized(0xA0, len(body))


# RabbitMQ's addresses: `/queues/NAME` and `/exchanges/NAME/KEY`, with percent-encoded parts


def parse_address(address: str) -> tuple[str, bytes] | None:
    """The exchange and the key. A queue is a key on the exchange "", and may be given by its bare name."""
    if not address.startswith("/"):
        return ("", address.encode()) if address else None
    parts = address.split("/", 4)[1:]
    if len(parts) == 2 and parts[0] == "queues" and parts[1]:
        return "", unquote(parts[1]).encode()
    if len(parts) in (2, 3) and parts[0] == "exchanges" and parts[1]:
        return unquote(parts[1]), unquote_to_bytes(parts[2]) if len(parts) == 3 else b""
    return None


def queue_address(name: str) -> str:
    return "/queues/" + quote(name, safe="", errors="replace")


def exchange_address(name: str, key: bytes) -> str:
    return f"/exchanges/{quote(name, safe='')}/{quote(key, safe='')}"
