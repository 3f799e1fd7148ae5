"""Frames: a type, a channel, a length, the payload and an end mark."""

import struct
from typing import Final

from adapters.amqp.errors import malformed

PROTOCOL_HEADER: Final = b"AMQP\x00\x00\x09\x01"

METHOD: Final = 1
HEADER: Final = 2
BODY: Final = 3
HEARTBEAT: Final = 8

END: Final = b"\xce"
END_BYTE: Final = 0xCE
START_BYTES: Final = 7
OVERHEAD: Final = 8
HEADER_FIELDS_BYTES: Final = 12  # of a content header, before its properties
BASIC_CLASS: Final = 60

HEARTBEAT_FRAME: Final = b"\x08\0\0\0\0\0\0\xce"
MIN_FRAME: Final = 4096
MAX_FRAME: Final = 131_072
MAX_CHANNELS: Final = 2047

START: Final = struct.Struct(">BHI")
_HEADER_START: Final = struct.Struct(">BHIHHQ")
_END_AND_START: Final = struct.Struct(">BBHI")


def frame(kind: int, channel: int, payload: bytes) -> bytes:
    return START.pack(kind, channel, len(payload)) + payload + END


def frame_end(data: bytes, at: int, frame_max: int) -> int:
    """Where the frame that starts at `at` ends. Past the end of `data`, it says how much is needed to go on."""
    if len(data) - at < START_BYTES:
        return at + START_BYTES
    kind, _, size = START.unpack_from(data, at)
    if kind not in (METHOD, HEADER, BODY, HEARTBEAT):
        raise malformed(f"unknown frame type {kind}")
    # Some clients take `frame_max` for the size of the payload, which RabbitMQ lets pass.
    if size > frame_max:
        raise malformed(f"a frame of {size + OVERHEAD} bytes is larger than the negotiated frame_max of {frame_max}")
    end: int = at + size + OVERHEAD
    if end <= len(data) and data[end - 1] != END_BYTE:
        raise malformed(f"a frame of type {kind} lacks its end mark")
    return end


def room_for_properties(frame_max: int) -> int:
    return frame_max - OVERHEAD - HEADER_FIELDS_BYTES


def add_content(parts: list[bytes], channel: int, properties: bytes, body: bytes, frame_max: int) -> None:
    """Append the header and body frames that follow a publish, deliver, return or get-ok."""
    size, step = len(body), frame_max - OVERHEAD
    start = _HEADER_START.pack(HEADER, channel, HEADER_FIELDS_BYTES + len(properties), BASIC_CLASS, 0, size)
    if 0 < size <= step:
        parts += (start, properties, _END_AND_START.pack(END_BYTE, BODY, channel, size), body, END)
        return
    parts += (start, properties, END)
    for at in range(0, size, step):
        parts += (START.pack(BODY, channel, min(step, size - at)), body[at : at + step], END)
