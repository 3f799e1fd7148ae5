"""MQTT 5 properties: bytes to values and back."""

from typing import Final

from msgspec import Struct

from adapters.mqtt.codes import INVALID_TOPIC_ALIAS, MALFORMED, PROTOCOL_ERROR, TOO_LARGE, ProtocolError
from adapters.mqtt.fields import Reader, prefixed, varint

MAX_PROPERTY_BYTES: Final = 256 << 10

PAYLOAD_FORMAT: Final = 1
MESSAGE_EXPIRY: Final = 2
CONTENT_TYPE: Final = 3
RESPONSE_TOPIC: Final = 8
CORRELATION_DATA: Final = 9
SUBSCRIPTION_ID: Final = 11
SESSION_EXPIRY: Final = 17
ASSIGNED_CLIENT_ID: Final = 18
AUTHENTICATION_METHOD: Final = 21
AUTHENTICATION_DATA: Final = 22
REQUEST_PROBLEM_INFORMATION: Final = 23
WILL_DELAY: Final = 24
REQUEST_RESPONSE_INFORMATION: Final = 25
SERVER_REFERENCE: Final = 28
REASON_STRING: Final = 31
RECEIVE_MAXIMUM: Final = 33
TOPIC_ALIAS_MAXIMUM: Final = 34
TOPIC_ALIAS: Final = 35
USER_PROPERTY: Final = 38
MAXIMUM_PACKET_SIZE: Final = 39

# What a client may send, beside user properties.
OF_MESSAGE: Final = frozenset({PAYLOAD_FORMAT, MESSAGE_EXPIRY, CONTENT_TYPE, RESPONSE_TOPIC, CORRELATION_DATA})
OF_PUBLISH: Final = OF_MESSAGE | {TOPIC_ALIAS}
OF_WILL: Final = OF_MESSAGE | {WILL_DELAY}
OF_CONNECT: Final = frozenset(
    {
        SESSION_EXPIRY,
        AUTHENTICATION_METHOD,
        AUTHENTICATION_DATA,
        REQUEST_PROBLEM_INFORMATION,
        REQUEST_RESPONSE_INFORMATION,
        RECEIVE_MAXIMUM,
        TOPIC_ALIAS_MAXIMUM,
        MAXIMUM_PACKET_SIZE,
    }
)
OF_ACK: Final = frozenset({REASON_STRING})
OF_SUBSCRIBE: Final = frozenset({SUBSCRIPTION_ID})
OF_UNSUBSCRIBE: Final[frozenset[int]] = frozenset()
OF_DISCONNECT: Final = frozenset({SESSION_EXPIRY, REASON_STRING, SERVER_REFERENCE})

_VARIABLE: Final = 0
_NUMBER_SIZES: Final = {
    PAYLOAD_FORMAT: 1,
    MESSAGE_EXPIRY: 4,
    SUBSCRIPTION_ID: _VARIABLE,
    SESSION_EXPIRY: 4,
    REQUEST_PROBLEM_INFORMATION: 1,
    WILL_DELAY: 4,
    REQUEST_RESPONSE_INFORMATION: 1,
    RECEIVE_MAXIMUM: 2,
    TOPIC_ALIAS_MAXIMUM: 2,
    TOPIC_ALIAS: 2,
    MAXIMUM_PACKET_SIZE: 4,
}
_BINARY: Final = frozenset({CORRELATION_DATA, AUTHENTICATION_DATA})
_NEVER_ZERO: Final = frozenset({SUBSCRIPTION_ID, RECEIVE_MAXIMUM, TOPIC_ALIAS, MAXIMUM_PACKET_SIZE})
_LABELS: Final = [f"property {name}" for name in range(256)]


class PropertySet(Struct):
    numbers: dict[int, int] = {}
    strings: dict[int, bytes] = {}
    user: list[tuple[bytes, bytes]] = []
    raw: bytes = b""  # what they were decoded from, until one is taken out

    def take(self, name: int) -> int:
        """Takes a number out. It is 0 if there is none."""
        if name not in self.numbers:
            return 0
        self.raw = b""
        return self.numbers.pop(name)


def read_raw(reader: Reader) -> bytes:
    """The properties at the reader's place, unchecked."""
    size = reader.varint("the length of the properties")
    if size > MAX_PROPERTY_BYTES:
        raise ProtocolError(TOO_LARGE, f"the properties take {size} bytes, and the limit is {MAX_PROPERTY_BYTES}")
    return reader.take(size, "the list of properties")


def decode_properties(raw: bytes, allowed: frozenset[int]) -> PropertySet:
    found, reader = PropertySet({}, {}, [], raw), Reader(raw, 0, len(raw))
    while reader.has_more():
        name = reader.number(1, "a property")
        if name == USER_PROPERTY:
            found.user.append((reader.text("a user property's name"), reader.text("a user property's value")))
            continue
        what = _LABELS[name]
        if name not in allowed:
            raise ProtocolError(MALFORMED, f"{what} does not belong in this packet")
        if name in found.numbers or name in found.strings:
            raise ProtocolError(PROTOCOL_ERROR, f"{what} is given twice")
        size = _NUMBER_SIZES.get(name)
        if size is None:
            found.strings[name] = reader.binary(what) if name in _BINARY else reader.text(what)
            continue
        number = found.numbers[name] = reader.varint(what) if size == _VARIABLE else reader.number(size, what)
        if (size == 1 and number > 1) or (not number and name in _NEVER_ZERO):
            code = INVALID_TOPIC_ALIAS if name == TOPIC_ALIAS else PROTOCOL_ERROR
            raise ProtocolError(code, f"{what} cannot be {number}")
    return found


def encode_number(name: int, number: int) -> bytes:
    size = _NUMBER_SIZES[name]
    return varint(name) + (varint(number) if size == _VARIABLE else number.to_bytes(size))


def encode_properties(properties: PropertySet) -> bytes:
    """Without the length in front."""
    parts = [encode_number(name, number) for name, number in properties.numbers.items()]
    parts += [varint(name) + prefixed(value) for name, value in properties.strings.items()]
    parts += [varint(USER_PROPERTY) + prefixed(name) + prefixed(value) for name, value in properties.user]
    return b"".join(parts)
