"""Ids in header lines. An id is any bytes, and must come back from a responder as it went out."""

import base64
import re
from typing import Final

from adapters.transport.text import bytes_text

_BASE64: Final = "base64:"
# Bytes that a header line cannot hold, or that clients trim.
_is_fragile: Final = re.compile(rb"[\x00-\x1f\x7f]|\A | \Z").search


def id_text(value: bytes) -> str:
    return _BASE64 + base64.b64encode(value).decode() if _is_fragile(value) else bytes_text(value)


def id_bytes(text: str) -> bytes:
    """The inverse of `id_text`. Text that it would not have written stands for itself."""
    if text.startswith(_BASE64):
        try:
            value = base64.b64decode(text.removeprefix(_BASE64), validate=True)
        except ValueError:
            return text.encode()
        if id_text(value) == text:
            return value
    return text.encode()
