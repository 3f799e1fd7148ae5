"""What a message gains and loses on its way to and from another AMQP broker. Most pass as they are."""

from collections.abc import Container
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any, Final

from msgspec import Struct, ValidationError, convert
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from adapters.amqp.content import (
    DELIVERY_MODE,
    HEADERS,
    MESSAGE_ID,
    PERSISTENT,
    REPLY_TO,
    USER_ID,
    Fields,
    join_properties,
    split_properties,
)
from adapters.amqp.convert import checked_fields, from_message, to_message
from adapters.amqp.errors import AmqpError
from adapters.amqp.server.federation_upstream import PATH_HEADER, TOUR_HEADER, path_value
from adapters.amqp.tables import MAX_SHORT, decode_value, encode_value, join_table, long, split_table
from adapters.transport.text import bytes_text
from broker.model.federation import MAX_HOPS
from broker.model.message import FederationHeader, Hop, Message
from broker.model.properties import AMQP
from broker.model.rabbitmq_federation import CLUSTER, RECEIVED_FROM, site_in
from broker.model.reply_addresses import DIRECT_REPLY

_PATH: Final = PATH_HEADER.encode()
_KEY: Final = b"x-routing-key"
_ATTEMPT: Final = b"x-crossdock-attempt"
_SENT_DEAD: Final = b"x-crossdock-death"  # of a dead letter: its latest death, and the exchange and key that it went to
_RECEIVED_FROM: Final = RECEIVED_FROM.encode()
_TOUR: Final = TOUR_HEADER.encode()
_ARRAY: Final = b"A"
_ARRAY_START: Final = 5
_OFFSET: Final = b"x-stream-offset"
_ANY_ROOM: Final = 1 << 32
_LONGEST_PATH: Final = 64 << 10
_DEATHS: Final = b"x-death"
_DISPLACED: Final = b"x-original-"
# The broker would route further copies by these, or close the channel.
_RENAMED: Final = {b"CC": b"x-cc", b"BCC": b"x-bcc"}
# By these, LavinMQ and RabbitMQ's plugins hold a message back, or confirm and discard it.
_COMMANDS: Final = frozenset((b"x-delay", b"x-deduplication-header"))
# A stream keeps its own routing under these names.
_OF_A_STREAM: Final = frozenset((b"x-exchange", b"x-routing-key", b"x-cc"))
_FILTER: Final = b"x-stream-filter-value"
_DIRECT_REPLY: Final = DIRECT_REPLY.encode()

_Path = tuple[str, tuple[Hop, ...]]  # the origin, and the hops since


class Target(Struct, frozen=True):
    """Where a link publishes."""

    user: bytes  # the link's login
    exchange: str
    queue: bytes | None
    is_stream: bool
    reads_deaths: bool  # the broker believes a publisher's `x-death`


def incoming(exchange: bytes, key: bytes, properties: bytes, body: bytes) -> Message:
    """A delivery as a message. It never fails, or one message would end the connection at each redelivery."""
    name = exchange.decode(errors="replace")
    fields: Fields = {}
    try:
        fields = split_properties(properties)
        message = to_message(name, key, properties, fields, body)
    except AmqpError:
        # Amended, it is never handed to a consumer as it is.
        is_persistent = fields.get(DELIVERY_MODE) == PERSISTENT
        return Message(name, key, body, AMQP, properties, fields.get(MESSAGE_ID, b""), is_persistent, amended=True)
    table = fields.get(HEADERS)
    if table and (b"x-crossdock-" in table or _DEATHS in table):
        _read_history(message)
    return message


def take_offset(properties: bytes) -> tuple[int | None, bytes]:
    """A message's place in its stream, and its properties as they were published."""
    with suppress(AmqpError):
        fields = checked_fields(properties)
        headers = split_table(fields.get(HEADERS, b""))
        offset = decode_value(dict(headers).get(_OFFSET, b"V"))
        if isinstance(offset, int):
            return offset, _with_headers(fields, [header for header in headers if header[0] != _OFFSET])
    return None, properties


def outgoing(message: Message, target: Target) -> tuple[bytes, bytes, bytes]:
    """The routing key, the message-id among the properties, and the properties."""
    key, properties, message_id, queue = message.key, message.properties, message.id, target.queue
    extra: dict[bytes, bytes] = {}
    if queue is None:
        extra[_PATH] = _encode_path(message.origin, message.path)
    elif key and key != queue and (message.format != AMQP or message.exchange):
        extra[_KEY] = encode_value(bytes_text(key))
    if message.attempt:
        extra[_ATTEMPT] = encode_value(message.attempt)
    if message.ttl_ms >= 0:
        message = replace(message, amended=True)  # what is left of it
    if message.format != AMQP or message.amended or not properties or len(key) > MAX_SHORT:
        key, properties = from_message(message, _ANY_ROOM)
        if len(message_id) > MAX_SHORT or not message_id.isascii() or b"\0" in message_id:
            message_id = split_properties(properties).get(MESSAGE_ID, b"")
    if extra or not message.persistent or _may_steer(properties, target):
        try:
            fields = checked_fields(properties)
        except AmqpError:  # another site's are taken unchecked
            if message.amended:
                raise
            return outgoing(replace(message, amended=True), target)
        # The source lets go of it at the confirm, which for a transient message does not outlast a restart.
        fields[DELIVERY_MODE] = PERSISTENT
        headers = _disarmed(fields, extra, target, message.added or ())
        if queue is None and (deaths := dict(headers).get(_DEATHS)):
            headers = [header for header in headers if header[0] != _SENT_DEAD]
            headers.append((_SENT_DEAD, encode_value([_digest(_latest_death(deaths)), target.exchange, key])))
        properties = _with_headers(fields, headers)
    return queue or key, message_id, properties


def _with_headers(fields: Fields, headers: list[tuple[bytes, bytes]]) -> bytes:
    if headers:
        fields[HEADERS] = join_table(headers)
    else:
        fields.pop(HEADERS, None)
    return join_properties(fields)


def _read_history(message: Message) -> None:
    fields = split_properties(message.properties)
    headers = split_table(fields[HEADERS])
    named, spent = dict(headers), {_ATTEMPT, _SENT_DEAD}
    # A dead letter is a new attempt and not a repeat. RabbitMQ 4 starts `x-death` anew at each publish, and two deaths
    # in one second read alike, so the attempt that was sent there counts too.
    if history := named.get(_ATTEMPT, b"") + named.get(_DEATHS, b""):
        message.attempt = xxh3_64_intdigest(history) >> 1
    if _PATH in named and len(named[_PATH]) <= _LONGEST_PATH and (path := _decode_path(named[_PATH])):
        spent.add(_PATH)
        message.origin, hops = path
        # RabbitMQ's plugin, whose hop names no link, takes a message without recording its deaths.
        if _DEATHS in named and hops and hops[-1].link and _has_died_there(message, named):
            spent |= {_TOUR, _RECEIVED_FROM}  # it sets out anew, as our own dead letters do
        else:
            message.path = hops
    if not spent.isdisjoint(named):
        message.properties = _with_headers(fields, [header for header in headers if header[0] not in spent])


def _has_died_there(message: Message, headers: dict[bytes, bytes]) -> bool:
    """Whether it died since a link sent it. If an earlier death passed for that, the message could echo for ever."""
    death = _latest_death(headers[_DEATHS])
    match decode_value(headers.get(_SENT_DEAD, b"V")):
        case [digest, exchange, key] if digest == _digest(death):
            return bool(death.get("exchange") == exchange and (message.exchange, message.key) != (exchange, key))
    return bool(death)


def _digest(death: dict[str, Any]) -> int:
    """A hash of the values alone, since a broker may write the same table in another way."""
    return xxh3_64_intdigest(encode_value([death.get(name) for name in ("queue", "reason", "count", "time")])) >> 1


@lru_cache(maxsize=64)
def _encode_path(origin: str, path: tuple[Hop, ...]) -> bytes:
    return encode_value(path_value(origin, path))


@lru_cache(maxsize=64)
def _decode_path(value: bytes) -> _Path | None:
    try:
        path: _Path = convert(decode_value(value), _Path)
    except ValidationError:
        return None
    return path


# The headers and properties that another broker would take as commands, or lose. Each goes under another name


def _may_steer(properties: bytes, target: Target) -> bool:
    """A quick look, which clears most messages."""
    flags = USER_ID | REPLY_TO | HEADERS if target.is_stream else USER_ID | REPLY_TO
    if len(properties) < 2 or (properties[0] << 8 | properties[1]) & flags:
        return True
    return b"CC" in properties or b"x-de" in properties


def _disarmed(
    fields: Fields, extra: dict[bytes, bytes], target: Target, own: Container[str]
) -> list[tuple[bytes, bytes]]:
    """The headers to send, with `extra` and what it takes out of `fields`. A link has set the `own`, and means them."""
    if fields.get(USER_ID, target.user) != target.user:  # the broker takes only that of the login
        extra[b"x-user-id"] = encode_value(bytes_text(fields.pop(USER_ID)))
    if fields.get(REPLY_TO) == _DIRECT_REPLY:  # and this only from a channel that consumes from it
        extra[b"x-reply-to"] = encode_value(bytes_text(fields.pop(REPLY_TO)))
    headers = []
    for name, value in split_table(fields.get(HEADERS, b"")):
        if (name in _COMMANDS and name.decode() not in own) or (name == _DEATHS and _may_end_a_cycle(value, target)):
            headers.append((_DISPLACED + name, value))
        elif name not in extra:
            headers.append((_RENAMED.get(name, name), value))
    headers += extra.items()
    return [_for_stream(name, value) for name, value in headers] if target.is_stream else headers


def _latest_death(deaths: bytes) -> dict[str, Any]:
    """The first entry in an encoded `x-death`, or an empty one."""
    match decode_value(deaths):
        case [dict(death), *_]:
            return death
    return {}


def _may_end_a_cycle(deaths: bytes, target: Target) -> bool:
    """RabbitMQ 3 discards a dead letter on its way to a queue in `x-death`, unless a consumer has rejected it since."""
    return target.reads_deaths and _latest_death(deaths).get("reason") != "rejected"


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


# Where a federated message has been, as it is written for another AMQP broker and read back from one


class _Headers:
    """The headers of well-formed properties, each as it was written."""

    def __init__(self, properties: bytes) -> None:
        self._fields = checked_fields(properties)
        self.values = dict(split_table(self._fields.get(HEADERS, b"")))

    def received_from(self) -> list[Any]:
        value = self.values.get(_RECEIVED_FROM, b"")
        return decode_value(value) if value.startswith(_ARRAY) else []

    def prepend_received_from(self, entries: bytes) -> None:
        earlier = self.values.get(_RECEIVED_FROM, b"")
        kept = earlier[_ARRAY_START:] if earlier.startswith(_ARRAY) else b""
        self.values[_RECEIVED_FROM] = _ARRAY + long(entries + kept)

    def properties(self) -> bytes:
        self._fields[HEADERS] = join_table(list(self.values.items()))
        return join_properties(self._fields)


def received_entry(uri: str, cluster: str, vhost: str, exchange: str) -> bytes:
    return encode_value({"uri": uri, "exchange": exchange, CLUSTER: cluster, "vhost": vhost})


def with_federation_header(message: Message, properties: bytes) -> bytes:
    """The properties to send to an exchange there. `x-received-from` gains each federated hop that it lacks."""
    header, headers = message.federation_header or FederationHeader("", 0), _Headers(properties)
    listed = set(map(site_in, headers.received_from()))
    hops = [hop for hop in reversed(_federated_hops(message.path, header)) if hop.site not in listed]
    entries = [received_entry(f"crossdock://{hop.site}", hop.site, hop.vhost, hop.exchange) for hop in hops]
    headers.prepend_received_from(b"".join(entries))
    headers.values[_TOUR] = encode_value([header.store, header.serial, header.hops])
    return headers.properties()


def read_federation_header(message: Message, own_entry: bytes) -> None:
    """Sets the federation header and path of a message from the exchange there, which `own_entry` names."""
    if message.amended:  # its properties cannot be read
        return
    headers = _Headers(message.properties)
    header = _federation_header_in(headers.values.pop(_TOUR, b""), len(message.path))
    known = {hop.site for hop in _federated_hops(message.path, header)}
    more = [
        Hop(site, str(entry.get("vhost", "")), str(entry.get("exchange", "")), "")
        for entry in reversed(headers.received_from()[:MAX_HOPS])
        if (site := site_in(entry)) and site not in known and entry[CLUSTER] not in known
    ]
    if hops := min(header.hops + len(more), MAX_HOPS):
        message.path += tuple(more)
        message.federation_header = FederationHeader(header.store, header.serial, hops)
        message.origin = message.origin or message.path[0].site
    headers.prepend_received_from(own_entry)
    message.properties = headers.properties()


def read_crossings(message: Message) -> None:
    """Work that RabbitMQ's plugin took there is no repeat. The plugin lists its crossings in `x-received-from`."""
    if not message.amended and _RECEIVED_FROM in message.properties:
        crossings = _Headers(message.properties).values.get(_RECEIVED_FROM, b"")
        message.attempt = xxh3_64_intdigest(crossings, message.attempt) >> 2


def _federated_hops(path: tuple[Hop, ...], header: FederationHeader) -> tuple[Hop, ...]:
    return path[-header.hops :] if header.hops else ()


def _federation_header_in(value: bytes, path_length: int) -> FederationHeader:
    try:
        header = convert(decode_value(value or b"V"), FederationHeader)
    except ValidationError:
        return FederationHeader("", 0)
    return header if header.hops <= path_length else FederationHeader("", 0)
