"""A content header's properties: two bytes of flags, then the value of each property whose flag is set."""

import struct
from typing import Final

from adapters.amqp.errors import malformed
from adapters.amqp.tables import LENGTH, long, short
from adapters.transport.integers import two_bytes

CONTENT_TYPE: Final = 1 << 15
CONTENT_ENCODING: Final = 1 << 14
HEADERS: Final = 1 << 13
DELIVERY_MODE: Final = 1 << 12
PRIORITY: Final = 1 << 11
CORRELATION_ID: Final = 1 << 10
REPLY_TO: Final = 1 << 9
EXPIRATION: Final = 1 << 8
MESSAGE_ID: Final = 1 << 7
TIMESTAMP: Final = 1 << 6
TYPE: Final = 1 << 5
USER_ID: Final = 1 << 4
APP_ID: Final = 1 << 3
CLUSTER_ID: Final = 1 << 2

PERSISTENT: Final = b"\x02"
TRANSIENT: Final = b"\x01"

# By flag, each value as it was written but without its length.
Fields = dict[int, bytes]

_SHORT_STRING: Final = 0
_TABLE: Final = -1
_SIZES: Final = {1 << bit: _SHORT_STRING for bit in range(15, 1, -1)} | {
    HEADERS: _TABLE,
    DELIVERY_MODE: 1,
    PRIORITY: 1,
    TIMESTAMP: 8,
}
# For each combination of flags met so far, the flags in it and their sizes.
_layouts: Final[dict[int, list[tuple[int, int]]]] = {}


def split_properties(properties: bytes) -> Fields:
    """The table under HEADERS is not checked."""
    fields: Fields = {}
    at = 2
    try:
        flags = properties[0] << 8 | properties[1]
        for flag, size in _layouts.get(flags) or _layout(flags):
            if size == _SHORT_STRING:
                size = properties[at]
                at += 1
            elif size == _TABLE:
                size = LENGTH.unpack_from(properties, at)[0]
                at += 4
            fields[flag] = properties[at : at + size]
            at += size
    except (IndexError, struct.error):
        at = -1
    if at != len(properties):
        raise malformed("the properties do not fit their content header")
    return fields


def has_reply_to(properties: bytes) -> bool:
    return len(properties) > 1 and properties[0] << 8 & REPLY_TO != 0


def join_properties(fields: Fields) -> bytes:
    flags = sum(fields)
    parts = [two_bytes(flags)]
    for flag, size in _layouts.get(flags) or _layout(flags):
        value = fields[flag]
        parts.append(short(value) if size == _SHORT_STRING else long(value) if size == _TABLE else value)
    return b"".join(parts)


def _layout(flags: int) -> list[tuple[int, int]]:
    if flags & 0b11:
        raise malformed("a content header has flags for properties that do not exist")
    layout = [(flag, size) for flag, size in _SIZES.items() if flags & flag]
    if len(_layouts) < 1024:
        _layouts[flags] = layout
    return layout
