"""Method frames: each method's number and the layout of its arguments."""

import struct
from enum import IntEnum
from typing import Any, Final

from adapters.amqp import frames
from adapters.amqp.errors import AmqpError, Code, malformed, precondition_failed
from adapters.amqp.tables import LENGTH, decode_table, encode_table, long, short, utf8


class Method(IntEnum):
    """A method: its class, its number and the layout of its arguments. As a number, the class is the upper 16 bits.

    In a layout, B, H, I and Q are unsigned numbers, and ? is a bit. s and S are short and long strings, as bytes, and n
    is a short string that is a name, as str. F is a table, and _ a reserved H that is neither given nor returned.
    """

    layout: str

    def __new__(cls, class_id: int, method_id: int, layout: str = "") -> "Method":
        method = int.__new__(cls, class_id << 16 | method_id)
        method._value_, method.layout = int(method), layout
        return method

    CONNECTION_START = 10, 10, "BBFSS"
    CONNECTION_START_OK = 10, 11, "FsSs"
    CONNECTION_SECURE = 10, 20, "S"
    CONNECTION_SECURE_OK = 10, 21, "S"
    CONNECTION_TUNE = 10, 30, "HIH"
    CONNECTION_TUNE_OK = 10, 31, "HIH"
    CONNECTION_OPEN = 10, 40, "ns?"
    CONNECTION_OPEN_OK = 10, 41, "s"
    CONNECTION_CLOSE = 10, 50, "HsI"
    CONNECTION_CLOSE_OK = 10, 51
    CONNECTION_BLOCKED = 10, 60, "s"
    CONNECTION_UNBLOCKED = 10, 61
    CONNECTION_UPDATE_SECRET = 10, 70, "Ss"
    CONNECTION_UPDATE_SECRET_OK = 10, 71
    CHANNEL_OPEN = 20, 10, "s"
    CHANNEL_OPEN_OK = 20, 11, "S"
    CHANNEL_FLOW = 20, 20, "?"
    CHANNEL_FLOW_OK = 20, 21, "?"
    CHANNEL_CLOSE = 20, 40, "HsI"
    CHANNEL_CLOSE_OK = 20, 41
    ACCESS_REQUEST = 30, 10, "s?????"
    ACCESS_REQUEST_OK = 30, 11, "H"
    EXCHANGE_DECLARE = 40, 10, "_nn?????F"
    EXCHANGE_DECLARE_OK = 40, 11
    EXCHANGE_DELETE = 40, 20, "_n??"
    EXCHANGE_DELETE_OK = 40, 21
    EXCHANGE_BIND = 40, 30, "_nns?F"
    EXCHANGE_BIND_OK = 40, 31
    EXCHANGE_UNBIND = 40, 40, "_nns?F"
    EXCHANGE_UNBIND_OK = 40, 51
    QUEUE_DECLARE = 50, 10, "_n?????F"
    QUEUE_DECLARE_OK = 50, 11, "nII"
    QUEUE_BIND = 50, 20, "_nns?F"
    QUEUE_BIND_OK = 50, 21
    QUEUE_PURGE = 50, 30, "_n?"
    QUEUE_PURGE_OK = 50, 31, "I"
    QUEUE_DELETE = 50, 40, "_n???"
    QUEUE_DELETE_OK = 50, 41, "I"
    QUEUE_UNBIND = 50, 50, "_nnsF"
    QUEUE_UNBIND_OK = 50, 51
    BASIC_QOS = 60, 10, "IH?"
    BASIC_QOS_OK = 60, 11
    BASIC_CONSUME = 60, 20, "_ns????F"
    BASIC_CONSUME_OK = 60, 21, "s"
    BASIC_CANCEL = 60, 30, "s?"
    BASIC_CANCEL_OK = 60, 31, "s"
    BASIC_PUBLISH = 60, 40, "_ns??"
    BASIC_RETURN = 60, 50, "Hsns"
    BASIC_DELIVER = 60, 60, "sQ?ns"
    BASIC_GET = 60, 70, "_n?"
    BASIC_GET_OK = 60, 71, "Q?nsI"
    BASIC_GET_EMPTY = 60, 72, "s"
    BASIC_ACK = 60, 80, "Q?"
    BASIC_REJECT = 60, 90, "Q?"
    BASIC_RECOVER_ASYNC = 60, 100, "?"
    BASIC_RECOVER = 60, 110, "?"
    BASIC_RECOVER_OK = 60, 111
    BASIC_NACK = 60, 120, "Q??"
    CONFIRM_SELECT = 85, 10, "?"
    CONFIRM_SELECT_OK = 85, 11
    TX_SELECT = 90, 10
    TX_SELECT_OK = 90, 11
    TX_COMMIT = 90, 20
    TX_COMMIT_OK = 90, 21
    TX_ROLLBACK = 90, 30
    TX_ROLLBACK_OK = 90, 31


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
        for letter in method.layout:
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
    for letter in method.layout:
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
