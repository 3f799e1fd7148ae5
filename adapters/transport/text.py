"""Header values and ids in a protocol whose headers are text."""

import base64
import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from typing import Any, Final

_BASE64: Final = "base64:"
_MAX_DEPTH: Final = 32


def header_text(value: Any) -> str:
    """Text as it is, and all else as JSON spells it. Each protocol still escapes what its framing cannot carry."""
    plain = plain_value(value)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False, separators=(",", ":"))


def bytes_text(value: bytes) -> str:
    """For an id or a header value: the text if it is UTF-8, else `base64:` and the bytes in that encoding."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return _BASE64 + base64.b64encode(value).decode()


def text_bytes(text: str) -> bytes:
    """The inverse of `bytes_text`, so that a correlation id comes back as it went out."""
    return _from_base64(text, bytes_text) if text.startswith(_BASE64) else text.encode()


def plain_value(value: Any, depth: int = _MAX_DEPTH) -> Any:
    """With only the types that JSON has."""
    if isinstance(value, bytes | bytearray):
        return bytes_text(bytes(value))
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, Decimal) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)
    if isinstance(value, dict):
        return {str(name): plain_value(item, depth - 1) for name, item in value.items()} if depth else "{...}"
    if isinstance(value, list | tuple):
        return [plain_value(item, depth - 1) for item in value] if depth else "[...]"
    return value


# Bytes that a header line cannot hold, or that clients trim.
_is_fragile: Final = re.compile(rb"[\x00-\x1f\x7f]|\A | \Z").search


def id_text(value: bytes) -> str:
    return _BASE64 + base64.b64encode(value).decode() if _is_fragile(value) else bytes_text(value)


def id_bytes(text: str) -> bytes:
    """The inverse of `id_text`. Text that it would not have written stands for itself."""
    return _from_base64(text, id_text) if text.startswith(_BASE64) else text.encode()


def _from_base64(text: str, to_text: Callable[[bytes], str]) -> bytes:
    with suppress(ValueError):
        value = base64.b64decode(text.removeprefix(_BASE64), validate=True)
        if to_text(value) == text:
            return value
    return text.encode()
