"""The integers and strings that packets are made of."""

import re
from typing import Final

from adapters.mqtt.codes import MALFORMED, ProtocolError
from adapters.transport.integers import BYTES, two_bytes, unsigned

# The standard lets a receiver close the connection on any of these, and Mosquitto's clients do. One such message
# would then block a session for good, so they are neither accepted nor sent.
UNFIT_CHARACTERS: Final = r"\x00-\x1f\x7f-\x9f\ud800-\udfff\ufdd0-\ufdef" + "".join(
    chr(plane << 16 | 0xFFFE) + chr(plane << 16 | 0xFFFF) for plane in range(17)
)
_find_unfit: Final = re.compile(f"[{UNFIT_CHARACTERS}]").search


def varint(number: int) -> bytes:
    if number < 128:
        return BYTES[number]
    digits = bytearray()
    while number >= 128:
        digits.append(number & 127 | 128)
        number >>= 7
    digits.append(number)
    return bytes(digits)


def prefixed(value: bytes) -> bytes:
    """A string or binary field."""
    return two_bytes(len(value)) + value


def check_text(value: bytes, what: str) -> None:
    try:
        text = value.decode()
    except UnicodeDecodeError:
        raise ProtocolError(MALFORMED, f"{what} is not UTF-8") from None
    if not text.isprintable() and (unfit := _find_unfit(text)):
        raise ProtocolError(MALFORMED, f"{what} holds the character U+{ord(unfit[0]):04X}")


def shown(value: bytes) -> str:
    """A client's text, fit for an error message."""
    return repr(value[:100].decode(errors="replace"))


class Reader:
    """Reads the fields of one packet. `what` names the field in an error."""

    def __init__(self, data: bytes, at: int, end: int) -> None:
        self.at = at
        self._data = data
        self._end = end

    def has_more(self) -> bool:
        return self.at < self._end

    def take(self, size: int, what: str) -> bytes:
        start = self._advance(size, what)
        return self._data[start : self.at]

    def number(self, size: int, what: str) -> int:
        start = self._advance(size, what)
        return unsigned(self._data, start, self.at)

    def varint(self, what: str) -> int:
        number = 0
        for shift in (0, 7, 14, 21):
            digit = self.number(1, what)
            number |= (digit & 127) << shift
            if digit < 128:
                return number
        raise ProtocolError(MALFORMED, f"{what} has more than four bytes")

    def binary(self, what: str) -> bytes:
        return self.take(self.number(2, what), what)

    def text(self, what: str) -> bytes:
        value = self.binary(what)
        check_text(value, what)
        return value

    def finish(self, what: str) -> None:
        if self.has_more():
            raise ProtocolError(MALFORMED, f"{what} has {self._end - self.at} bytes too many")

    def _advance(self, size: int, what: str) -> int:
        """Returns where it was."""
        self.at += size
        if self.at > self._end:
            raise ProtocolError(MALFORMED, f"{what} is cut off")
        return self.at - size
