"""Big-endian integers. Once compiled, these are several times as fast as `int.from_bytes` and `int.to_bytes`."""

from typing import Final

BYTES: Final = [bytes([number]) for number in range(256)]


def unsigned(data: bytes, start: int, end: int) -> int:
    """The bytes must be there."""
    width = end - start
    if width == 1:
        return data[start]
    if width == 2:
        return data[start] << 8 | data[start + 1]
    if width == 4:
        return data[start] << 24 | data[start + 1] << 16 | data[start + 2] << 8 | data[start + 3]
    return int.from_bytes(data[start:end])


def two_bytes(number: int) -> bytes:
    return BYTES[number >> 8] + BYTES[number & 255]


def four_bytes(number: int) -> bytes:
    return b"\0\0\0" + BYTES[number] if number < 256 else number.to_bytes(4)
