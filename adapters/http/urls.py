"""Names and options in a request's URL."""

import re
from collections.abc import Collection
from typing import Final
from urllib.parse import parse_qsl, unquote_to_bytes

from fastapi import Request

from adapters.http.errors import invalid, shown
from broker.model.topic_syntax import TopicSyntax, swap_separators, to_key_pattern

TOPICS: Final = "/v1/topics/"
EXCHANGES: Final = "/v1/exchanges/"
QUEUES: Final = "/v1/queues/"
STREAMS: Final = "/v1/streams/"

_DURATION: Final = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)(ms|s|m|h)?")
_SECONDS_IN: Final = {"ms": 0.001, "s": 1, None: 1, "m": 60, "h": 3600}
_FLAGS: Final = {"true": True, "1": True, "": True, "false": False, "0": False}


def header(request: Request, name: bytes) -> str:
    """The first with this name, which is in lower case, or "". It is quicker than `request.headers`."""
    for found, value in request.scope["headers"]:
        if found == name:
            return str(value, "latin-1")
    return ""


def name_in(request: Request, parameter: str) -> str:
    return unquoted(request.path_params[parameter], f"the {parameter}")


def unquoted(text: str, what: str) -> str:
    if text.isascii() and "%" not in text:
        return text
    try:
        return unquote_to_bytes(text).decode()
    except UnicodeDecodeError:
        raise invalid(f"{what} is not percent-encoded UTF-8") from None


def topic_key(topic: str) -> bytes:
    _check_topic(topic)
    if "+" in topic or "#" in topic:
        raise invalid(f"the topic {shown(topic)} has a wildcard, which only a subscriber may use")
    return swap_separators(topic.encode())


def topic_pattern(pattern: str) -> bytes:
    _check_topic(pattern)
    levels = pattern.split("/")
    if "#" in levels[:-1] or any(len(level) > 1 and ("+" in level or "#" in level) for level in levels):
        raise invalid(f"in the pattern {shown(pattern)}, `+` must be a whole level, and `#` the whole last level")
    return to_key_pattern(pattern.encode(), TopicSyntax.TOPIC)


def _check_topic(topic: str) -> None:
    if not topic:
        raise invalid("the topic is empty; in a URL, write the wildcard `#` as %23")
    if "\0" in topic:
        raise invalid("a topic cannot hold a NUL character")


class QueryOptions:
    """The query string. A misspelt option is refused, since ignoring it could send a message to the wrong place."""

    def __init__(self, request: Request, known: Collection[str]) -> None:
        self._known = known
        self._values: dict[str, str] = {}
        if not request.scope["query_string"]:
            return
        try:
            pairs = parse_qsl(request.scope["query_string"].decode(), keep_blank_values=True, errors="strict")
        except UnicodeDecodeError:
            raise invalid("the query is not percent-encoded UTF-8") from None
        for name, value in pairs:
            self.add(name, value)

    def add(self, name: str, value: str) -> None:
        if name not in self._known:
            raise invalid(f"unknown option {shown(name)}; this route takes {', '.join(self._known)}")
        if name in self._values:
            raise invalid(f"the option `{name}` is given twice")
        self._values[name] = value

    def text(self, name: str) -> str | None:
        return self._values.get(name)

    def flag(self, name: str, default: bool) -> bool:
        text = self._values.get(name)
        if text is not None and text.lower() not in _FLAGS:
            raise invalid(f"`{name}` must be true or false, not {shown(text)}")
        return default if text is None else _FLAGS[text.lower()]

    def number(self, name: str, default: int, least: int, most: int) -> int:
        text = self._values.get(name)
        return default if text is None else whole_number(text, f"`{name}`", least, most)

    def seconds(self, name: str, default: float, least: float, most: float) -> float:
        text = self._values.get(name)
        if text is None:
            return default
        match = _DURATION.fullmatch(text)
        if match is None or not least <= (seconds := float(match[1]) * _SECONDS_IN[match[2]]) <= most:
            raise invalid(f"`{name}` must be from {least:g} to {most:g} seconds, not {shown(text)}")
        return seconds


def whole_number(text: str, what: str, least: int, most: int) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 20 and least <= int(text) <= most):
        raise invalid(f"{what} must be a whole number from {least} to {most}, not {shown(text)}")
    return int(text)
