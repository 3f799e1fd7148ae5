"""Reading AMQP 1.0's type system. Numbers lose their width here, so what must survive is kept as bytes."""

import struct
from typing import Any, Final
from uuid import UUID

from adapters.amqp10_format.values import Described, Encoded, Symbol, Timestamp
from adapters.transport.integers import unsigned

MAX_DEPTH: Final = 24
MAX_VALUES: Final = 65_536  # for one `Decoder`
# Likewise. The elements of an array of nulls take no bytes, so a tiny frame could otherwise cost as much as a huge one.
MAX_SIZELESS: Final = 256

_SIGNED: Final = frozenset((0x51, 0x54, 0x55, 0x61, 0x71, 0x81))


class Malformed(ValueError):
    """The bytes are not valid AMQP 1.0."""


COMPOUND_KEY: Final = Symbol("(compound)")  # stands for a list, a map or a described value that is a key of a map


def extent(data: bytes, at: int, code: int) -> tuple[int, int]:
    """Where the content of a value starts and ends. `at` is just after its type's code."""
    kind = code >> 4
    if kind < 4:
        raise Malformed(f"unknown type 0x{code:02x}")
    if kind < 0xA:
        start, end = at, at + (1 << (kind - 4) >> 1)  # 0, 1, 2, 4, 8 or 16 bytes
    else:
        start = at + (4 if kind & 1 else 1)
        end = start + unsigned(data, at, start) if start <= len(data) else start
    if end > len(data):
        raise Malformed("a value is cut short")
    return start, end


def code_at(data: bytes, at: int) -> int:
    if at >= len(data):
        raise Malformed("a value is cut short")
    return data[at]


def skip(data: bytes, at: int) -> int:
    """The end of the value that starts here, without a look inside it."""
    owed = 1
    for _ in range(2 * MAX_DEPTH + 1):
        code = code_at(data, at)
        at, owed = (extent(data, at + 1, code)[1], owed - 1) if code else (at + 1, owed + 1)
        if not owed:
            return at
    raise Malformed(f"values are nested more than {MAX_DEPTH} deep")


def items(data: bytes) -> list[bytes]:
    """The encoded items of a list or a map, described or not, that is known to be sound. Null has none."""
    at = skip(data, 1) if data and not data[0] else 0
    if at >= len(data) or data[at] not in (0xC0, 0xD0, 0xC1, 0xD1):
        return []
    start, end = extent(data, at + 1, data[at])
    at = start + (4 if data[at] & 0x10 else 1)
    found: list[bytes] = []
    while at < end:
        start, at = at, skip(data, at)
        found.append(data[start:at])
    return found


def decode(data: bytes) -> Any:
    return Decoder(data).value()


def field(fields: list[Any], index: int, kind: type, default: Any = None) -> Any:
    """One field of a composite type, which may be null or left off the end."""
    value = fields[index] if index < len(fields) else None
    if value is None:
        return default
    if type(value) is not kind:
        raise Malformed(f"field {index} is of the type {type(value).__name__}, not {kind.__name__}")
    return value


def number(fields: list[Any], index: int, default: int | None = None, bits: int = 32) -> int:
    """An unsigned field, which is mandatory if it has no default."""
    value: int | None = field(fields, index, int)
    if value is None:
        if default is None:
            raise Malformed(f"field {index} is mandatory")
        return default
    if value < 0 or value >> bits:
        raise Malformed(f"field {index} is out of range: {value}")
    return value


class Decoder:
    """Reads one value after another, within limits on their number and depth."""

    def __init__(self, data: bytes, at: int = 0) -> None:
        self.at = at
        self._data = data
        self._room = MAX_VALUES
        self._sizeless = 0

    def value(self, depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            raise Malformed(f"values are nested more than {MAX_DEPTH} deep")
        code = self._code()
        if code:
            return self._content(code, depth)
        self._spend(2)
        return Described(self.value(depth + 1), self.value(depth + 1))

    def composite(self) -> tuple[Any, Any]:
        """The descriptor and the value of a described value, without a `Described` around them."""
        if self._code():
            raise Malformed("expected a described value")
        self._spend(2)
        return self.value(1), self.value(1)

    def _code(self) -> int:
        code = code_at(self._data, self.at)
        self.at += 1
        return code

    def _spend(self, count: int) -> None:
        self._room -= count
        if self._room < 0:
            raise Malformed(f"there are more than {MAX_VALUES} values")

    def _content(self, code: int, depth: int) -> Any:
        if 0x40 <= code <= 0x44:
            return None if code == 0x40 else code == 0x41 if code <= 0x42 else 0
        start, end = extent(self._data, self.at, code)
        self.at = end
        if code in (0x50, 0x52, 0x53, 0x60, 0x70, 0x80):
            return unsigned(self._data, start, end)
        if code in (0x45, 0xC0, 0xD0, 0xC1, 0xD1, 0xE0, 0xF0):
            return [] if code == 0x45 else self._compound(code, start, end, depth + 1)
        try:
            return _scalar(code, self._data[start:end])
        except UnicodeDecodeError:
            raise Malformed("a string is not valid Unicode") from None

    def _compound(self, code: int, start: int, end: int, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise Malformed(f"values are nested more than {MAX_DEPTH} deep")
        self.at = start + (4 if code & 0x10 else 1)
        if self.at > end:
            raise Malformed("the size of a list, map or array is not that of its items")
        count = unsigned(self._data, start, self.at)
        self._spend(count)
        values = self._array(count, depth) if code >= 0xE0 else [self.value(depth) for _ in range(count)]
        if self.at != end:
            raise Malformed("the size of a list, map or array is not that of its items")
        if code not in (0xC1, 0xD1):
            return values
        if count % 2:
            raise Malformed("a map has a key without a value")
        return {_hashable(values[index]): values[index + 1] for index in range(0, count, 2)}

    def _array(self, count: int, depth: int) -> list[Any]:
        code = self._code()
        if code >> 4 == 4:
            self._sizeless += count
            if self._sizeless > MAX_SIZELESS:
                raise Malformed(f"arrays have more than {MAX_SIZELESS} elements that take no bytes")
        if code:
            return [self._content(code, depth) for _ in range(count)]
        if depth > MAX_DEPTH:
            raise Malformed(f"values are nested more than {MAX_DEPTH} deep")
        self._spend(count + 1)
        descriptor = self.value(depth + 1)
        return [Described(descriptor, each) for each in self._array(count, depth + 1)]


def _hashable(key: Any) -> Any:
    if isinstance(key, str):
        return key
    if isinstance(key, UUID):  # its hash is not salted, so thousands could be made to collide
        return str(key)
    # Python has no such keys. They are not spelled out, as an array repeats its descriptor for each element.
    return COMPOUND_KEY if isinstance(key, list | dict | Described) else key


def _scalar(code: int, raw: bytes) -> Any:
    if code in (0xA1, 0xB1):
        return raw.decode()
    if code in (0xA0, 0xB0):
        return raw
    if code in (0xA3, 0xB3):
        return Symbol(raw.decode())
    if code in _SIGNED:
        return int.from_bytes(raw, "big", signed=True)
    if code == 0x56:
        return raw != b"\0"
    if code in (0x72, 0x82):
        return struct.unpack(">f" if code == 0x72 else ">d", raw)[0]
    if code == 0x83:
        return Timestamp(int.from_bytes(raw, "big", signed=True))
    if code == 0x73:
        return raw.decode("utf-32-be")
    if code == 0x98:
        return UUID(bytes=raw)
    if code in (0x74, 0x84, 0x94):
        return Encoded(bytes((code,)) + raw)
    raise Malformed(f"unknown type 0x{code:02x}")
