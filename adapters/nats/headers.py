"""The header block of a NATS message."""

import json
import re
from typing import Any, Final

from adapters.nats.codec import HEADER_VERSION
from adapters.nats.subjects import percent_encode
from adapters.transport.text import header_text, id_bytes
from broker.model.sender_headers import CLIENT_HEADER, USER_HEADER

EMPTY_BLOCK: Final = HEADER_VERSION + b"\r\n\r\n"

_BEFORE_ID: Final = HEADER_VERSION + b"\r\nNats-Msg-Id: "
_NOT_IN_NAMES: Final = re.compile(rb"[^!#$%&'*+\-.^_`|~0-9A-Za-z]")
# Clients trim the ends of a value.
_find_unsafe: Final = re.compile(r"[\x00-\x08\x0a-\x1f]|\A[ \t]|[ \t]\Z").search
# Some clients end a line at a bare LF or CR, so a header could hide in another's value.
_split_lines: Final = re.compile(rb"\r\n|\r|\n").split
_STAMPS: Final = frozenset({USER_HEADER.encode(), CLIENT_HEADER.encode()})


def read(block: bytes) -> list[tuple[bytes, bytes]]:
    """Names and values in order. A status on the first line reads as clients show it."""
    first, *lines = block.split(b"\r\n")
    status = first[len(HEADER_VERSION) :].split(None, 1)
    pairs = list(zip((b"Status", b"Description"), status, strict=False))
    for line in lines:
        if line:
            name, _, value = line.partition(b":")
            pairs.append((name.strip(), value.strip(b" \t")))
    return pairs


def sole_id(block: bytes) -> bytes:
    """The id, if that is all that the block holds and is written as most clients do; else b""."""
    start, end = len(_BEFORE_ID), len(block) - 4
    if end <= start or block[:start] != _BEFORE_ID or block[end] != 13:
        return b""
    for at in range(start, end):
        if block[at] <= 32 or block[at] == 58:  # a colon, as in `base64:`
            return b""
    return block[start:end]


def extend(block: bytes, pairs: list[tuple[bytes, bytes]]) -> bytes:
    """The block with these headers, which replace any of the same names. They must be safe already."""
    if not pairs:
        return block
    names = {name for name, _ in pairs}
    stamps = names & _STAMPS  # these replace other spellings too
    first, *lines = _split_lines(block or EMPTY_BLOCK)
    named = ((line.partition(b":")[0].strip(), line) for line in lines if line)
    kept = [line for name, line in named if name not in names and name.lower() not in stamps]
    return b"\r\n".join([first, *kept, *(b"%b: %b" % pair for pair in pairs), b"", b""])


def without_status(block: bytes) -> bytes:
    return HEADER_VERSION + block[block.find(b"\r\n") :]


def safe_name(name: str) -> bytes:
    return percent_encode(_NOT_IN_NAMES, name.encode(errors="replace"))


def safe_value(value: Any) -> bytes:
    text = header_text(value)
    return (json.dumps(text, ensure_ascii=False) if _find_unsafe(text) else text).encode(errors="replace")


def value_of(raw: bytes) -> str | bytes:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw


def id_of(raw: bytes) -> bytes:
    return id_bytes(raw.decode()) if raw.startswith(b"base64:") and raw.isascii() else raw
