"""RabbitMQ's regular expressions as globs and key patterns. The result may match less, but never more."""

import re
import warnings
from collections.abc import Callable
from functools import cache
from itertools import product
from typing import Final, NamedTuple

_MOST_GLOBS: Final = 64
_MOST_NESTING: Final = 16
_TOKEN: Final = re.compile(r"(?s)\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\(\?:|\(\?.|\{[0-9,]+\}|.")
_START: Final = "\x02"
_END: Final = "\x03"


class Globs(NamedTuple):
    globs: list[str]
    is_exact: bool


def to_globs(regex: str) -> Globs:
    """As in RabbitMQ, it may match anywhere in a name, and an empty one matches nothing."""
    if not regex:
        return Globs([], True)
    # A flag or a look around changes what the rest means.
    if matcher(regex) is None or re.search(r"\(\?(?!:)", regex) or not regex.isprintable():
        return Globs([], False)
    reader = _Reader(regex)
    globs = []
    for text in reader.alternatives(0):
        text = text.lstrip(_START) if text.startswith(_START) else f"*{text}"
        text = text.rstrip(_END) if text.endswith(_END) else f"{text}*"
        if _START in text or _END in text or re.search(r"\{\w*\}", text):  # braces would be a placeholder
            reader.is_exact = False
        elif text:
            globs.append(re.sub(r"\*+", "*", text))
    return Globs(["*"] if "*" in globs else list(dict.fromkeys(globs)), reader.is_exact or "*" in globs)


@cache
def matcher(regex: str) -> Callable[[str], bool] | None:
    """None if Python would not read it as RabbitMQ does."""
    if re.search(r"\[:|\{,|\\[vZ]", regex):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            search = re.compile(regex.encode()).search
    except (re.error, ValueError, RecursionError, OverflowError):
        return None
    return lambda name: search(name.encode(errors="replace")) is not None


def to_key_patterns(regex: str, is_for_bindings: bool) -> Globs:
    """RabbitMQ matches a binding's key as text, so `^a\\..*` lets it bind `a.#`, and that takes `a` too."""
    globs, is_exact = to_globs(regex)
    patterns = []
    for glob in globs:
        head = glob.removesuffix("*").replace("?", ".")  # where a dot was not escaped
        is_exact &= "?" not in glob
        if glob == "*":
            patterns.append("#")
        elif glob.endswith(".?*") and not re.search(r"[*?#]", glob[:-2]):
            patterns.append(glob[:-2] + "*.#")
        elif re.search(r"[*#]", head):
            is_exact = False
        elif not glob.endswith("*"):
            patterns.append(head)
        elif head.endswith("."):
            patterns.append(head + ("#" if is_for_bindings else "*.#"))
        else:
            patterns.append(f"{head}.#")
            is_exact = False
    return Globs(patterns, is_exact)


class _Reader:
    """Spells out each way through the expression. One with a part that no glob can say is dropped."""

    def __init__(self, regex: str) -> None:
        self.is_exact = True
        self._tokens = _TOKEN.findall(regex)[::-1]

    def alternatives(self, depth: int) -> list[str]:
        found = self._sequence(depth)
        while self._tokens and self._tokens.pop() == "|":
            found += self._sequence(depth)
        return found

    def _sequence(self, depth: int) -> list[str]:
        ways = [""]
        while self._tokens and self._tokens[-1] not in ("|", ")"):
            parts = self._repeated(self._atom(self._tokens.pop(), depth))
            ways = list(map("".join, product(ways, parts))) if len(ways) * len(parts) <= _MOST_GLOBS else self._lose()
        return ways

    def _atom(self, token: str, depth: int) -> list[str]:
        if token in ("(", "(?:"):
            if depth < _MOST_NESTING:
                return self.alternatives(depth + 1)
            self._tokens.clear()
            return self._lose()
        if token in (".", "^", "$"):
            return [{".": "?", "^": _START, "$": _END}[token]]
        if token.startswith("[") and re.fullmatch(r"[\w./:@-]+", members := token[1:-1], re.A):
            return [char for char in map(chr, range(33, 127)) if re.fullmatch(f"[{members}]", char)]
        if token.startswith("\\") and not token[1].isalnum() and token[1] not in "*?":
            return [token[1]]
        return [token] if len(token) == 1 and token not in "*?" else self._lose()

    def _repeated(self, ways: list[str]) -> list[str]:
        if not self._tokens or not re.fullmatch(r"[*+?]|\{.+\}", self._tokens[-1]):
            return ways
        repeat = self._tokens.pop()
        if self._tokens[-1:] == ["?"]:  # lazy, which matches the same names
            self._tokens.pop()
        elif self._tokens[-1:] == ["+"]:
            self._tokens.pop()
            return self._lose()
        if not all(way.isascii() for way in ways):  # RabbitMQ would repeat its last byte
            return self._lose()
        if repeat == "?":
            return ["", *ways]
        if ways == ["?"] and repeat in ("*", "+"):
            return ["*" if repeat == "*" else "?*"]
        return self._lose()

    def _lose(self) -> list[str]:
        self.is_exact = False
        return []
