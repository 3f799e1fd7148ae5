"""Writing AMQP 1.0's type system."""

import struct
from datetime import datetime
from typing import Any, Final
from uuid import UUID

from adapters.amqp10_format.decode import MAX_DEPTH
from adapters.amqp10_format.values import Described, Encoded, Symbol, Timestamp
from adapters.transport.integers import BYTES, four_bytes

NULL: Final = b"\x40"
TRUE: Final = b"\x41"
FALSE: Final = b"\x42"


def boolean(value: bool) -> bytes:
    return TRUE if value else FALSE


def ubyte(value: int) -> bytes:
    return b"\x50" + BYTES[value]


def ushort(value: int) -> bytes:
    return b"\x60" + value.to_bytes(2, "big")


def uint(value: int) -> bytes:
    return b"\x52" + BYTES[value] if value < 256 else b"\x70" + four_bytes(value)


def ulong(value: int) -> bytes:
    return b"\x53" + BYTES[value] if value < 256 else b"\x80" + value.to_bytes(8, "big")


def sized(code: int, size: int) -> bytes:
    """What goes before so many bytes. `code` is that of the type's short form."""
    return BYTES[code] + BYTES[size] if size < 256 else BYTES[code | 0x10] + four_bytes(size)


def binary(value: bytes) -> bytes:
    return sized(0xA0, len(value)) + value


def string(value: str) -> bytes:
    raw = value.encode("utf-8", "replace")
    return sized(0xA1, len(raw)) + raw


def symbol(value: str) -> bytes:
    raw = value.encode("ascii", "replace")
    return sized(0xA3, len(raw)) + raw


def symbols(names: list[str]) -> bytes:
    """An array of short ones."""
    return _compound(0xE0, len(names), b"\xa3" + b"".join([symbol(name)[1:] for name in names]))


def descriptor(code: int) -> bytes:
    return b"\0\x53" + BYTES[code]


def composite(code: int, *fields: bytes) -> bytes:
    return descriptor(code) + _compound(0xC0, len(fields), b"".join(fields))


def mapping(keys_and_values: list[bytes]) -> bytes:
    return _compound(0xC1, len(keys_and_values), b"".join(keys_and_values))


def encode(value: Any, depth: int = 2) -> bytes:
    """Integers become longs. What AMQP has no type for becomes text, and what is nested too deep null."""
    if value is None or depth >= MAX_DEPTH:
        return NULL
    if isinstance(value, str):
        return string(value)
    if isinstance(value, bool):
        return boolean(value)
    if isinstance(value, int) and -(1 << 63) <= value < 1 << 64:
        return ulong(value) if value >= 1 << 63 else b"\x81" + value.to_bytes(8, "big", signed=True)
    if isinstance(value, float):
        return b"\x82" + struct.pack(">d", value)
    if isinstance(value, bytes | bytearray):
        return binary(bytes(value))
    if isinstance(value, list | tuple):
        return _compound(0xC0, len(value), b"".join([encode(each, depth + 1) for each in value]))
    if isinstance(value, dict):
        return mapping([encode(each, depth + 1) for pair in value.items() for each in pair])
    if isinstance(value, datetime):
        value = Timestamp(round(value.timestamp() * 1000))
    if isinstance(value, Timestamp):
        return b"\x83" + value.ms.to_bytes(8, "big", signed=True)
    if isinstance(value, Symbol):
        return symbol(value.name)
    if isinstance(value, UUID):
        return b"\x98" + value.bytes
    if isinstance(value, Described):
        return b"\0" + encode(value.descriptor, depth + 1) + encode(value.value, depth + 1)
    return value.raw if isinstance(value, Encoded) else string(str(value))


def _compound(code: int, count: int, content: bytes) -> bytes:
    if len(content) < 255 and count < 256:
        return BYTES[code] + BYTES[len(content) + 1] + BYTES[count] + content
    return struct.pack(">BII", code | 0x10, len(content) + 4, count) + content
