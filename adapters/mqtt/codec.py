"""Packets: those a client sends from bytes, and those a server sends to bytes. Bad input raises ProtocolError."""

from struct import Struct as Layout
from typing import Final

from msgspec import Struct

from adapters.mqtt import codes, properties
from adapters.mqtt.codes import MALFORMED, PROTOCOL_ERROR, V5, V31, V311, ProtocolError
from adapters.mqtt.fields import Reader, shown, varint
from adapters.mqtt.properties import PropertySet, decode_properties, encode_properties, read_raw

PINGRESP_PACKET: Final = b"\xd0\x00"

_PROTOCOL_NAMES: Final = {V31: b"MQIsdp", V311: b"MQTT", V5: b"MQTT"}
_BRIDGE_FLAG: Final = 0x80
_DUP_FLAG: Final = 0x08
_FLAGGED: Final = (codes.PUBREL, codes.SUBSCRIBE, codes.UNSUBSCRIBE)
_OLD_CONNACK_CODES: Final = {
    codes.SUCCESS: 0,
    codes.UNSUPPORTED_VERSION: 1,
    codes.INVALID_CLIENT_ID: 2,
    codes.UNAVAILABLE: 3,
    codes.BAD_LOGIN: 4,
    codes.NOT_AUTHORIZED: 5,
}
_pack_ack: Final = Layout(">BBH").pack
_pack_two: Final = Layout("BB").pack
_pack_three: Final = Layout("BBB").pack


class Publish(Struct, gc=False):
    topic: bytes  # unchecked, like `properties`
    body: bytes
    qos: int
    retain: bool
    packet_id: int
    properties: bytes


class Connect(Struct):
    level: int
    is_bridge: bool
    clean_start: bool
    keep_alive: int
    properties: PropertySet
    client_id: bytes
    will: Publish | None
    user: bytes | None
    password: bytes


class TopicFilter(Struct, frozen=True):
    """One filter of a SUBSCRIBE."""

    text: bytes
    qos: int
    no_local: bool = False
    keeps_retain: bool = False
    retain_handling: int = 0


class Subscribe(Struct):
    packet_id: int
    identifier: int
    topic_filters: list[TopicFilter]


def frame_at(data: bytes, at: int) -> tuple[int, int]:
    """Where the body of the packet at `at` starts and ends, maybe past the data. (0, 0) if its length is cut off."""
    size, shift, available = 0, 0, len(data)
    at += 1
    while at < available:
        digit = data[at]
        at += 1
        if digit < 128:
            return at, at + (size | digit << shift)
        if shift == 21:
            raise ProtocolError(MALFORMED, "a packet's length has more than four bytes")
        size |= (digit & 127) << shift
        shift += 7
    return 0, 0


def check_flags(first: int, level: int) -> None:
    """For the first byte of any packet but PUBLISH."""
    kind, flags = first >> 4, first & 15
    if level == V31:
        flags &= ~_DUP_FLAG  # 3.1 marks any repeated packet
    if flags != (2 if kind in _FLAGGED else 0):
        raise ProtocolError(MALFORMED, f"a packet of type {kind} has the flags {first & 15:04b}")


def decode_level(reader: Reader) -> tuple[int, bool]:
    """The start of a CONNECT: the protocol level, and whether the client calls itself a bridge."""
    name, marked = reader.binary("the protocol name"), reader.number(1, "the protocol level")
    level = marked & ~_BRIDGE_FLAG
    if name not in _PROTOCOL_NAMES.values():
        raise ProtocolError(PROTOCOL_ERROR, f"the protocol is called {shown(name)}, not 'MQTT'")
    if _PROTOCOL_NAMES.get(level) != name:
        raise ProtocolError(codes.UNSUPPORTED_VERSION, f"{shown(name)} level {level} is not MQTT 3.1, 3.1.1 or 5")
    return level, marked != level and level != V5


def decode_connect(reader: Reader, level: int, is_bridge: bool) -> Connect:
    """The rest of a CONNECT."""
    flags, keep_alive = reader.number(1, "the connect flags"), reader.number(2, "the keep-alive")
    has_will, will_qos, will_retain = bool(flags & 4), flags >> 3 & 3, bool(flags & 32)
    has_password, has_user = bool(flags & 64), bool(flags & 128)
    if flags & 1 or will_qos == 3 or (level != V31 and not has_will and (will_qos or will_retain)):
        raise ProtocolError(MALFORMED, f"the connect flags {flags:08b} are invalid")
    if has_password and not has_user and level == V311:
        raise ProtocolError(MALFORMED, "there is a password but no user name")
    asked = _read_properties(reader, level, properties.OF_CONNECT)
    client_id = reader.text("the client id")
    will = None
    if has_will:
        raw = read_raw(reader) if level == V5 else b""
        will = Publish(reader.binary("the will's topic"), reader.binary("the will"), will_qos, will_retain, 0, raw)
    # In 3.1 the packet's length goes before these two flags.
    user = reader.text("the user name") if has_user and (level != V31 or reader.has_more()) else None
    password = reader.binary("the password") if has_password and (level != V31 or reader.has_more()) else b""
    reader.finish("CONNECT")
    return Connect(level, is_bridge, bool(flags & 2), keep_alive, asked, client_id, will, user, password)


def decode_publish(data: bytes, first: int, start: int, end: int, level: int) -> Publish:
    qos = first >> 1 & 3
    if qos == 3 or (not qos and first & _DUP_FLAG and level != V31):
        raise ProtocolError(MALFORMED, f"PUBLISH has the flags {first & 15:04b}")
    topic_end = start + 2 + (data[start] << 8 | data[start + 1]) if end - start >= 2 else end + 1
    at = topic_end + 2 if qos else topic_end
    if at > end:
        raise ProtocolError(MALFORMED, "PUBLISH is cut off")
    packet_id = data[topic_end] << 8 | data[topic_end + 1] if qos else 0
    if qos and not packet_id:
        raise ProtocolError(MALFORMED, "a packet id is 0")
    raw = b""
    if level == V5:
        if at < end and not data[at]:
            at += 1
        else:
            reader = Reader(data, at, end)
            raw = read_raw(reader)
            at = reader.at
    return Publish(data[start + 2 : topic_end], data[at:end], qos, first & 1 == 1, packet_id, raw)


def decode_ack(data: bytes, start: int, end: int, level: int) -> tuple[int, int]:
    """The packet id and reason code of a PUBACK, PUBREC, PUBREL or PUBCOMP."""
    if end - start == 2 and (packet_id := data[start] << 8 | data[start + 1]):
        return packet_id, codes.SUCCESS
    reader = Reader(data, start, end)
    packet_id = _read_packet_id(reader)
    return packet_id, _read_reason(reader, level, properties.OF_ACK)[0]


def decode_subscribe(reader: Reader, level: int) -> Subscribe:
    packet_id = _read_packet_id(reader)
    identifier = _read_properties(reader, level, properties.OF_SUBSCRIBE).numbers.get(properties.SUBSCRIPTION_ID, 0)
    topic_filters: list[TopicFilter] = []
    while reader.has_more():
        text, options = reader.text("a topic filter"), reader.number(1, "a filter's options")
        if options & 3 == 3 or options >> 4 > 2 or (level != V5 and options > 2):
            raise ProtocolError(MALFORMED, f"the subscription options {options:08b} are invalid")
        topic_filters.append(TopicFilter(text, options & 3, bool(options & 4), bool(options & 8), options >> 4))
    if not topic_filters:
        raise ProtocolError(PROTOCOL_ERROR, "SUBSCRIBE names no topic filter")
    return Subscribe(packet_id, identifier, topic_filters)


def decode_unsubscribe(reader: Reader, level: int) -> tuple[int, list[bytes]]:
    packet_id = _read_packet_id(reader)
    _read_properties(reader, level, properties.OF_UNSUBSCRIBE)
    texts: list[bytes] = []
    while reader.has_more():
        texts.append(reader.text("a topic filter"))
    if not texts:
        raise ProtocolError(PROTOCOL_ERROR, "UNSUBSCRIBE names no topic filter")
    return packet_id, texts


def decode_disconnect(reader: Reader, level: int) -> tuple[int, int | None]:
    """The reason code, and the new session expiry if there is one."""
    code, given = _read_reason(reader, level, properties.OF_DISCONNECT)
    return code, given.numbers.get(properties.SESSION_EXPIRY)


def encode_publish(first: int, head: bytes, body: bytes) -> bytes:
    """`head` is the topic, packet id and properties, as far as the packet has them."""
    size = len(head) + len(body)
    if size < 128:
        return _pack_two(first, size) + head + body
    if size < 16_384:
        return _pack_three(first, size & 127 | 128, size >> 7) + head + body
    return _packet(first, head, body)


def encode_connack(level: int, code: int, session_present: bool, told: PropertySet) -> bytes:
    """Empty where the client's version has no word for this refusal."""
    if level == V5:
        return _packet(codes.CONNACK << 4, _pack_two(session_present, code), _with_length(told))
    if code not in _OLD_CONNACK_CODES:
        return b""
    return _packet(codes.CONNACK << 4, _pack_two(session_present and level != V31, _OLD_CONNACK_CODES[code]), b"")


def encode_ack(kind: int, packet_id: int, code: int = codes.SUCCESS, reason: str = "") -> bytes:
    """Only MQTT 5 can take a code or a reason."""
    first = kind << 4 | (2 if kind == codes.PUBREL else 0)
    if not code:
        return _pack_ack(first, 2, packet_id)
    return _packet(first, packet_id.to_bytes(2) + bytes([code]), _with_length(explain(reason)) if reason else b"")


def encode_suback(level: int, packet_id: int, results: list[int], reason: str = "") -> bytes:
    if level == V5:
        return _packet(codes.SUBACK << 4, packet_id.to_bytes(2) + _with_length(explain(reason)), bytes(results))
    return _packet(codes.SUBACK << 4, packet_id.to_bytes(2), bytes([min(code, codes.FAILURE) for code in results]))


def encode_unsuback(level: int, packet_id: int, results: list[int]) -> bytes:
    return _packet(codes.UNSUBACK << 4, packet_id.to_bytes(2), bytes([0, *results]) if level == V5 else b"")


def encode_disconnect(code: int, reason: str) -> bytes:
    return _packet(codes.DISCONNECT << 4, bytes([code]), _with_length(explain(reason)))


def explain(reason: str) -> PropertySet:
    return PropertySet(strings={properties.REASON_STRING: reason.encode()} if reason else {})


def _packet(first: int, head: bytes, rest: bytes) -> bytes:
    return b"".join((bytes([first]), varint(len(head) + len(rest)), head, rest))


def _with_length(told: PropertySet) -> bytes:
    raw = encode_properties(told)
    return varint(len(raw)) + raw


def _read_packet_id(reader: Reader) -> int:
    packet_id = reader.number(2, "the packet id")
    if not packet_id:
        raise ProtocolError(MALFORMED, "a packet id is 0")
    return packet_id


def _read_properties(reader: Reader, level: int, allowed: frozenset[int]) -> PropertySet:
    return decode_properties(read_raw(reader), allowed) if level == V5 else PropertySet()


def _read_reason(reader: Reader, level: int, allowed: frozenset[int]) -> tuple[int, PropertySet]:
    code = reader.number(1, "the reason code") if level == V5 and reader.has_more() else codes.SUCCESS
    given = _read_properties(reader, level, allowed) if reader.has_more() else PropertySet()
    reader.finish("the packet")
    return code, given
