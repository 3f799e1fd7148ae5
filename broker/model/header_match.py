"""How a binding on a headers exchange matches."""

from decimal import Decimal
from typing import Any, Final


def headers_match(wanted: dict[str, Any], headers: dict[str, Any]) -> bool:
    mode = str(wanted.get("x-match", "all"))
    results = (
        name in headers and (value is None or _is_same(value, headers[name]))
        for name, value in wanted.items()
        if name != "x-match" and (mode.endswith("-with-x") or not name.startswith("x-"))
    )
    return any(results) if mode.startswith("any") else all(results)


MATCH_MODES: Final = ("all", "any", "all-with-x", "any-with-x")


def _is_same(wanted: object, found: object) -> bool:
    if isinstance(found, Decimal) and isinstance(wanted, str):
        return wanted == str(found)  # a stored binding holds its decimals as text
    return wanted == found and isinstance(wanted, bool) == isinstance(found, bool)
