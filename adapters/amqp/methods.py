"""Method frames: each method's number and the layout of its arguments."""

import struct
from enum import IntEnum
from typing import Any, Final

from adapters.amqp import frames
from adapters.amqp.errors import AmqpError, Code, malformed, precondition_failed
from adapters.amqp.tables import LENGTH, decode_table, encode_table, long, short, utf8


class Method(IntEnum):
    """The class in the upper 16 bits, and the method in the lower."""

    CONNECTION_START = 10 << 16 | 10
    CONNECTION_START_OK = 10 << 16 | 11
    CONNECTION_SECURE = 10 << 16 | 20
    CONNECTION_SECURE_OK = 10 << 16 | 21
    CONNECTION_TUNE = 10 << 16 | 30
    CONNECTION_TUNE_OK = 10 << 16 | 31
    CONNECTION_OPEN = 10 << 16 | 40
    CONNECTION_OPEN_OK = 10 << 16 | 41
    CONNECTION_CLOSE = 10 << 16 | 50
    CONNECTION_CLOSE_OK = 10 << 16 | 51
    CONNECTION_BLOCKED = 10 << 16 | 60
    CONNECTION_UNBLOCKED = 10 << 16 | 61
    CONNECTION_UPDATE_SECRET = 10 << 16 | 70
    CONNECTION_UPDATE_SECRET_OK = 10 << 16 | 71
    CHANNEL_OPEN = 20 << 16 | 10
    CHANNEL_OPEN_OK = 20 << 16 | 11
    CHANNEL_FLOW = 20 << 16 | 20
    CHANNEL_FLOW_OK = 20 << 16 | 21
    CHANNEL_CLOSE = 20 << 16 | 40
    CHANNEL_CLOSE_OK = 20 << 16 | 41
    ACCESS_REQUEST = 30 << 16 | 10
    ACCESS_REQUEST_OK = 30 << 16 | 11
    EXCHANGE_DECLARE = 40 << 16 | 10
    EXCHANGE_DECLARE_OK = 40 << 16 | 11
    EXCHANGE_DELETE = 40 << 16 | 20
    EXCHANGE_DELETE_OK = 40 << 16 | 21
    EXCHANGE_BIND = 40 << 16 | 30
    EXCHANGE_BIND_OK = 40 << 16 | 31
    EXCHANGE_UNBIND = 40 << 16 | 40
    EXCHANGE_UNBIND_OK = 40 << 16 | 51
    QUEUE_DECLARE = 50 << 16 | 10
    QUEUE_DECLARE_OK = 50 << 16 | 11
    QUEUE_BIND = 50 << 16 | 20
    QUEUE_BIND_OK = 50 << 16 | 21
    QUEUE_PURGE = 50 << 16 | 30
    QUEUE_PURGE_OK = 50 << 16 | 31
    QUEUE_DELETE = 50 << 16 | 40
    QUEUE_DELETE_OK = 50 << 16 | 41
    QUEUE_UNBIND = 50 << 16 | 50
    QUEUE_UNBIND_OK = 50 << 16 | 51
    BASIC_QOS = 60 << 16 | 10
    BASIC_QOS_OK = 60 << 16 | 11
    BASIC_CONSUME = 60 << 16 | 20
    BASIC_CONSUME_OK = 60 << 16 | 21
    BASIC_CANCEL = 60 << 16 | 30
    BASIC_CANCEL_OK = 60 << 16 | 31
    BASIC_PUBLISH = 60 << 16 | 40
    BASIC_RETURN = 60 << 16 | 50
    BASIC_DELIVER = 60 << 16 | 60
    BASIC_GET = 60 << 16 | 70
    BASIC_GET_OK = 60 << 16 | 71
    BASIC_GET_EMPTY = 60 << 16 | 72
    BASIC_ACK = 60 << 16 | 80
    BASIC_REJECT = 60 << 16 | 90
    BASIC_RECOVER_ASYNC = 60 << 16 | 100
    BASIC_RECOVER = 60 << 16 | 110
    BASIC_RECOVER_OK = 60 << 16 | 111
    BASIC_NACK = 60 << 16 | 120
    CONFIRM_SELECT = 85 << 16 | 10
    CONFIRM_SELECT_OK = 85 << 16 | 11
    TX_SELECT = 90 << 16 | 10
    TX_SELECT_OK = 90 << 16 | 11
    TX_COMMIT = 90 << 16 | 20
    TX_COMMIT_OK = 90 << 16 | 21
    TX_ROLLBACK = 90 << 16 | 30
    TX_ROLLBACK_OK = 90 << 16 | 31


# B, H, I, Q: unsigned numbers. ?: a bit. s, S: short and long strings, as bytes. n: a short string that is a name, as
# str. F: a table. _: a reserved H that is neither given nor returned. A method that is not listed has no arguments.
LAYOUTS: Final = {
    Method.CONNECTION_START: "BBFSS",
    Method.CONNECTION_START_OK: "FsSs",
    Method.CONNECTION_SECURE: "S",
    Method.CONNECTION_SECURE_OK: "S",
    Method.CONNECTION_TUNE: "HIH",
    Method.CONNECTION_TUNE_OK: "HIH",
    Method.CONNECTION_OPEN: "ns?",
    Method.CONNECTION_OPEN_OK: "s",
    Method.CONNECTION_CLOSE: "HsI",
    Method.CONNECTION_BLOCKED: "s",
    Method.CONNECTION_UPDATE_SECRET: "Ss",
    Method.CHANNEL_OPEN: "s",
    Method.CHANNEL_OPEN_OK: "S",
    Method.CHANNEL_FLOW: "?",
    Method.CHANNEL_FLOW_OK: "?",
    Method.CHANNEL_CLOSE: "HsI",
    Method.ACCESS_REQUEST: "s?????",
    Method.ACCESS_REQUEST_OK: "H",
    Method.EXCHANGE_DECLARE: "_nn?????F",
    Method.EXCHANGE_DELETE: "_n??",
    Method.EXCHANGE_BIND: "_nns?F",
    Method.EXCHANGE_UNBIND: "_nns?F",
    Method.QUEUE_DECLARE: "_n?????F",
    Method.QUEUE_DECLARE_OK: "nII",
    Method.QUEUE_BIND: "_nns?F",
    Method.QUEUE_PURGE: "_n?",
    Method.QUEUE_PURGE_OK: "I",
    Method.QUEUE_DELETE: "_n???",
    Method.QUEUE_DELETE_OK: "I",
    Method.QUEUE_UNBIND: "_nnsF",
    Method.BASIC_QOS: "IH?",
    Method.BASIC_CONSUME: "_ns????F",
    Method.BASIC_CONSUME_OK: "s",
    Method.BASIC_CANCEL: "s?",
    Method.BASIC_CANCEL_OK: "s",
    Method.BASIC_PUBLISH: "_ns??",
    Method.BASIC_RETURN: "Hsns",
    Method.BASIC_DELIVER: "sQ?ns",
    Method.BASIC_GET: "_n?",
    Method.BASIC_GET_OK: "Q?nsI",
    Method.BASIC_GET_EMPTY: "s",
    Method.BASIC_ACK: "Q?",
    Method.BASIC_REJECT: "Q?",
    Method.BASIC_RECOVER_ASYNC: "?",
    Method.BASIC_RECOVER: "?",
    Method.BASIC_NACK: "Q??",
    Method.CONFIRM_SELECT: "?",
}

_BY_NUMBER: Final = {method.value: method for method in Method}
_NUMBERS: Final = {letter: struct.Struct(f">{letter}") for letter in "BHIQ"}


def label(method: Method) -> str:
    """As in `basic.get_ok`."""
    return method.name.lower().replace("_", ".", 1)


def method_of(payload: bytes) -> Method:
    if len(payload) < 4:
        raise malformed("a method frame is too short to name its method")
    number = int.from_bytes(payload[:4])
    method = _BY_NUMBER.get(number)
    if method is None:
        raise AmqpError(Code.COMMAND_INVALID, f"unknown method {number & 0xFFFF} of class {number >> 16}")
    return method


def decode_arguments(method: Method, payload: bytes) -> list[Any]:
    values: list[Any] = []
    at, bit = 4, 8
    try:
        for letter in LAYOUTS.get(method, ""):
            if letter == "?":
                if bit == 8:
                    at, bit = at + 1, 0
                values.append(bool(payload[at - 1] >> bit & 1))
                bit += 1
                continue
            bit = 8
            if letter == "_":
                at += 2
            elif letter in _NUMBERS:
                values.append(_NUMBERS[letter].unpack_from(payload, at)[0])
                at += _NUMBERS[letter].size
            elif letter in "sn":
                start, at = at + 1, at + 1 + payload[at]
                values.append(payload[start:at] if letter == "s" else decode_name(payload[start:at]))
            else:
                start, at = at + 4, at + 4 + LENGTH.unpack_from(payload, at)[0]
                values.append(payload[start:at] if letter == "S" else decode_table(payload[start:at]))
    except (IndexError, struct.error):
        at = -1
    if at != len(payload):
        raise malformed(f"the arguments of {label(method)} do not fit its frame")
    return values


def decode_name(name: bytes) -> str:
    try:
        return name.decode()
    except UnicodeDecodeError:
        raise precondition_failed(f"the name {name!r} is not valid UTF-8") from None


def encode_method(channel: int, method: Method, *values: Any) -> bytes:
    """The whole frame."""
    payload = bytearray(method.to_bytes(4))
    remaining, bit = iter(values), 8
    for letter in LAYOUTS.get(method, ""):
        value: Any = 0 if letter == "_" else next(remaining)
        if letter == "?":
            if bit == 8:
                payload.append(0)
                bit = 0
            payload[-1] |= bool(value) << bit
            bit += 1
            continue
        bit = 8
        if letter in "sn":
            payload += short(value if letter == "s" else utf8(value))
        elif letter in "SF":
            payload += long(value if letter == "S" else encode_table(value))
        else:
            payload += _NUMBERS["H" if letter == "_" else letter].pack(value)
    return frames.frame(frames.METHOD, channel, bytes(payload))
