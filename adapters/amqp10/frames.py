"""Frames, the codes of what they carry, and errors. No I/O."""

import struct
from typing import Any, Final

from adapters.amqp10_format.decode import Decoder, Malformed
from adapters.amqp10_format.encode import NULL, composite, string, symbol
from adapters.amqp10_format.values import Described, Symbol
from adapters.transport.integers import unsigned
from broker.model.errors import Reason, Refused

PLAIN_HEADER: Final = b"AMQP\0\1\0\0"
SASL_HEADER: Final = b"AMQP\3\1\0\0"
START: Final = struct.Struct(">IBBH")
START_BYTES: Final = 8
MIN_FRAME: Final = 512
MAX_FRAME: Final = 128 << 10
SERIAL: Final = 0xFFFF_FFFF  # ids and counts wrap around past this

OPEN: Final = 0x10
BEGIN: Final = 0x11
ATTACH: Final = 0x12
FLOW: Final = 0x13
TRANSFER: Final = 0x14
DISPOSITION: Final = 0x15
DETACH: Final = 0x16
END: Final = 0x17
CLOSE: Final = 0x18
ERROR: Final = 0x1D
RECEIVED: Final = 0x23
ACCEPTED: Final = 0x24
REJECTED: Final = 0x25
RELEASED: Final = 0x26
MODIFIED: Final = 0x27
SOURCE: Final = 0x28
TARGET: Final = 0x29
COORDINATOR: Final = 0x30
SASL_MECHANISMS: Final = 0x40
SASL_INIT: Final = 0x41
SASL_CHALLENGE: Final = 0x42
SASL_RESPONSE: Final = 0x43
SASL_OUTCOME: Final = 0x44

_TRANSFER: Final = struct.Struct(">IBxH7sIBIHIBH")
_TRANSFER_LIST: Final = b"\0\x53\x14\xc0\x14\6\x70"  # six fields in 20 bytes, and the type of the first
_NAMES: Final = {
    "open": OPEN, "begin": BEGIN, "attach": ATTACH, "flow": FLOW, "transfer": TRANSFER, "disposition": DISPOSITION,
    "detach": DETACH, "end": END, "close": CLOSE, "received": RECEIVED, "accepted": ACCEPTED, "rejected": REJECTED,
    "released": RELEASED, "modified": MODIFIED, "source": SOURCE, "target": TARGET, "coordinator": COORDINATOR,
    "sasl-init": SASL_INIT, "sasl-response": SASL_RESPONSE,
}  # fmt: skip
_CODES: Final = {f"amqp:{name}:list": code for name, code in _NAMES.items()}
_CONDITIONS: Final = {
    Reason.BUSY: "resource-limit-exceeded",
    Reason.NO_VHOST: "not-found",
    Reason.NOT_FOUND: "not-found",
    Reason.LOCKED: "resource-locked",
    Reason.PRECONDITION: "precondition-failed",
    Reason.TOO_LARGE: "link:message-size-exceeded",
}
_MAX_DESCRIPTION: Final = 400  # so that an error fits the smallest frame


class AmqpError(Exception):
    def __init__(self, condition: str, text: str) -> None:
        super().__init__(text)
        self.condition = condition


def encode_error(error: Exception | None) -> bytes:
    if error is None:
        return NULL
    condition = error.condition if isinstance(error, AmqpError) else "decode-error"
    if isinstance(error, Refused):
        condition = _CONDITIONS.get(error.reason, "unauthorized-access")
    text = str(error).encode(errors="replace")[:_MAX_DESCRIPTION].decode(errors="ignore")
    return composite(ERROR, symbol(f"amqp:{condition}"), string(text))


def frame(channel: int, body: bytes, is_sasl: bool = False) -> bytes:
    return START.pack(START_BYTES + len(body), 2, is_sasl, channel) + body


def transfer_start(channel: int, handle: int, delivery: int, size: int, is_settled: bool, more: bool) -> bytes:
    """The frame of a transfer, up to its `size` bytes of payload. The delivery's number is its tag too."""
    flags = (0x42 - is_settled) << 8 | (0x42 - more)
    return _TRANSFER.pack(
        _TRANSFER.size + size, 2, channel, _TRANSFER_LIST, handle, 0x70, delivery, 0xA004, delivery, 0x43, flags
    )


def frame_start(data: bytes, at: int) -> tuple[int, int, bool, int]:
    """A frame's size, the offset of its body, whether it is SASL's, and its channel."""
    size, words, kind = unsigned(data, at, at + 4), data[at + 4], data[at + 5]
    if size > MAX_FRAME:
        raise AmqpError("connection:framing-error", f"a frame of {size} bytes is larger than {MAX_FRAME}")
    if not START_BYTES <= words * 4 <= size or kind > 1:
        raise AmqpError("connection:framing-error", "a frame's header is not valid")
    return size, words * 4, kind == 1, unsigned(data, at + 6, at + 8)


def performative(body: bytes) -> tuple[int, list[Any], int]:
    """Its code, its fields and where its payload starts."""
    decoder = Decoder(body)
    name, fields = decoder.composite()
    if not isinstance(fields, list):
        raise Malformed("expected a described list")
    return _code_of(name), fields, decoder.at


def unpack(value: Any) -> tuple[int, list[Any]]:
    """The code and the fields of a composite value. The code is 0 for null, and -1 if it is an unknown name."""
    if value is None:
        return 0, []
    if not isinstance(value, Described) or not isinstance(value.value, list):
        raise Malformed("expected a described list")
    return _code_of(value.descriptor), value.value


def _code_of(name: Any) -> int:
    return name if isinstance(name, int) else _CODES.get(name.name, -1) if isinstance(name, Symbol) else -1


def ahead(serial: int, other: int) -> int:
    """How far one serial number is ahead of another; negative if it is behind."""
    return ((serial - other + (1 << 31)) & SERIAL) - (1 << 31)
