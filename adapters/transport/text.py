"""Header values and ids in a protocol whose headers are text."""

import base64
import json
import math
import re
from datetime import datetime
from decimal import Decimal
from typing import Any, Final

_BASE64: Final = "base64:"
_MAX_DEPTH: Final = 32


def header_text(value: Any) -> str:
    """Text as it is, and all else as JSON spells it. Each protocol still escapes what its framing cannot carry."""
    plain = plain_value(value)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False, separators=(",", ":"))


def plain_value(value: Any) -> Any:
    """With only the types that JSON has."""
    return _plain(value, _MAX_DEPTH)


def bytes_text(value: bytes) -> str:
    """For an id or a header value: the text if it is UTF-8, else `base64:` and the bytes in that encoding."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return _BASE64 + base64.b64encode(value).decode()


def text_bytes(text: str) -> bytes:
    """The inverse of `bytes_text`, so that a correlation id comes back as it went out."""
    if text.startswith(_BASE64):
        try:
            value = base64.b64decode(text[len(_BASE64) :], validate=True)
        except ValueError:
            return text.encode()
        if bytes_text(value) == text:
            return value
    return text.encode()


def _plain(value: Any, depth: int) -> Any:
    if isinstance(value, bytes | bytearray):
        return bytes_text(bytes(value))
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, Decimal) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)
    if isinstance(value, dict):
        return {str(name): _plain(item, depth - 1) for name, item in value.items()} if depth else "{...}"
    if isinstance(value, list | tuple):
        return [_plain(item, depth - 1) for item in value] if depth else "[...]"
    return value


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
