"""Field tables, with the type letters that RabbitMQ and its clients use. A table here is without its length."""

import struct
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, Final

from adapters.amqp.errors import AmqpError, Code, malformed
from adapters.transport.integers import BYTES, four_bytes

MAX_DEPTH: Final = 32  # tables and arrays within each other, the outermost included
MAX_SHORT: Final = 255

LENGTH: Final = struct.Struct(">I")
_NUMBERS: Final = {
    ord(letter): struct.Struct(f">{layout}") for letter, layout in zip("tbBsuIilLfd", "?bBhHiIqqfd", strict=True)
}
_DECIMAL: Final = struct.Struct(">Bi")
_TIMESTAMP: Final = struct.Struct(">Q")
_SIZES: Final = {kind: number.size for kind, number in _NUMBERS.items()} | {ord("D"): 5, ord("T"): 8, ord("V"): 0}
_TEXT: Final = ord("S")
_BYTES: Final = ord("x")
_TABLE: Final = ord("F")
_ARRAY: Final = ord("A")
_LAST_SECOND: Final = 253_402_300_799  # of the year 9999


def short(value: bytes) -> bytes:
    """A short string. What is too long is cut, never within a character."""
    if len(value) > MAX_SHORT:
        value = value[:MAX_SHORT].decode(errors="ignore").encode()
    return BYTES[len(value)] + value


def long(value: bytes) -> bytes:
    return four_bytes(len(value)) + value


def check_table(table: bytes) -> None:
    """Raises AmqpError unless the table is well formed. It builds no values."""
    at, end, has_names = 0, len(table), True
    outer: list[tuple[int, bool]] = []
    try:
        while True:
            while at < end:
                if has_names:
                    at += 1 + table[at]
                kind = table[at]
                if kind == _TEXT or kind == _BYTES:  # noqa: SIM109 (the usual case, kept cheap)
                    at += 5 + LENGTH.unpack_from(table, at + 1)[0]
                elif kind in _SIZES:
                    at += 1 + _SIZES[kind]
                elif kind in (_TABLE, _ARRAY):
                    outer.append((end, has_names))
                    if len(outer) >= MAX_DEPTH:
                        raise AmqpError(Code.SYNTAX_ERROR, f"a field table is nested deeper than {MAX_DEPTH} levels")
                    end, has_names = at + 5 + LENGTH.unpack_from(table, at + 1)[0], kind == _TABLE
                    at += 5
                else:
                    raise malformed(f"unknown field type {chr(kind)!r} in a table")
            if at > end:
                break
            if not outer:
                return
            end, has_names = outer.pop()
    except (IndexError, struct.error):
        pass
    raise malformed("a field runs past the end of its table")


def decode_table(table: bytes) -> dict[str, Any]:
    """A long string that is not UTF-8 becomes bytes, and a timestamp past the year 9999 a number."""
    check_table(table)
    return _decode_fields(table)


def split_table(table: bytes) -> list[tuple[bytes, bytes]]:
    """The names in a checked table, each with its value as it was written."""
    fields, at = [], 0
    while at < len(table):
        start = at + 1 + table[at]
        end = _value_end(table, start)
        fields.append((table[at + 1 : start], table[start:end]))
        at = end
    return fields


def join_table(fields: list[tuple[bytes, bytes]]) -> bytes:
    return b"".join([short(name) + value for name, value in fields])


def decode_value(value: bytes) -> Any:
    """One value of a checked table, with its type letter."""
    kind = value[0]
    if kind == _TEXT:
        try:
            return value[5:].decode()
        except UnicodeDecodeError:
            return value[5:]
    if kind in _NUMBERS:
        return _NUMBERS[kind].unpack_from(value, 1)[0]
    if kind == _BYTES:
        return value[5:]
    if kind == _TABLE:
        return _decode_fields(value[5:])
    if kind == _ARRAY:
        items, at = [], 5
        while at < len(value):
            start, at = at, _value_end(value, at)
            items.append(decode_value(value[start:at]))
        return items
    if kind == ord("D"):
        places, digits = _DECIMAL.unpack_from(value, 1)
        return Decimal(digits).scaleb(-places)
    if kind == ord("T"):
        seconds = _TIMESTAMP.unpack_from(value, 1)[0]
        return datetime.fromtimestamp(seconds, UTC) if seconds <= _LAST_SECOND else seconds
    return None


def encode_table(table: Mapping[Any, Any], depth: int = 1) -> bytes:
    """A name that is not text is written as text."""
    return join_table([(utf8(str(name)), encode_value(value, depth)) for name, value in table.items()])


def encode_value(value: Any, depth: int = 1) -> bytes:
    """Never fails: what AMQP has no type for is written as text. `depth` is that of the table that holds it."""
    if isinstance(value, str):
        return b"S" + long(utf8(value))
    if value is None:
        return b"V"
    if isinstance(value, bool):
        return b"t\x01" if value else b"t\x00"
    if isinstance(value, int) and -(1 << 63) <= value < 1 << 63:
        return b"l" + value.to_bytes(8, signed=True)
    if isinstance(value, float):
        return b"d" + struct.pack(">d", value)
    if isinstance(value, bytes | bytearray):
        return b"x" + long(bytes(value))
    if isinstance(value, dict | list | tuple) and depth >= MAX_DEPTH:
        return b"S" + long(b"...")
    if isinstance(value, dict):
        return b"F" + long(encode_table(value, depth + 1))
    if isinstance(value, list | tuple):
        return b"A" + long(b"".join([encode_value(item, depth + 1) for item in value]))
    if isinstance(value, datetime):
        seconds = int(value.timestamp())
        return b"T" + _TIMESTAMP.pack(seconds) if seconds >= 0 else encode_value(value.isoformat())
    if isinstance(value, Decimal) and isinstance(exponent := value.as_tuple().exponent, int) and -256 < exponent < 10:
        places = max(-exponent, 0)
        digits = int(value.scaleb(places))
        if -(1 << 31) <= digits < 1 << 31:
            return b"D" + _DECIMAL.pack(places, digits)
    return encode_value(str(value))


def utf8(text: str) -> bytes:
    return text.encode("utf-8", "replace")


def _decode_fields(table: bytes) -> dict[str, Any]:
    return {name.decode("utf-8", "replace"): decode_value(value) for name, value in split_table(table)}


def _value_end(data: bytes, at: int) -> int:
    size = _SIZES.get(data[at])
    return at + 1 + (4 + LENGTH.unpack_from(data, at + 1)[0] if size is None else size)
