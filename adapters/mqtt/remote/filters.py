"""Topic filters: how a binding key is spelt as one, and how to subscribe so that no topic matches two."""

from collections.abc import Container, Iterable
from itertools import zip_longest
from typing import Final

from broker.model.topic_syntax import LITERAL, ONE, swap_separators

SHARED: Final = b"$share/"
_WILDCARDS: Final = (b"+", b"#")


def filter_of(binding_key: bytes) -> bytes:
    """The route file allows only keys that MQTT can spell."""
    levels = [b"+" if word == ONE else word.removeprefix(LITERAL) for word in binding_key.split(b".")]
    return swap_separators(b".".join(levels))


def has_wildcard(text: bytes) -> bool:
    return any(level in _WILDCARDS for level in text.split(b"/"))


def matches(text: bytes, topic: bytes) -> bool:
    return bool(_cover(text.split(b"/"), topic.split(b"/")))


def disjoint(filters: Iterable[bytes], refused: Container[bytes] = ()) -> dict[bytes, list[bytes]]:
    """Joins filters that overlap into the narrowest that covers them, unless that is `refused`. Lists those of each."""
    joined: dict[bytes, list[bytes]] = {}
    levels: dict[bytes, list[bytes]] = {}  # of those that others may join
    for text in filters:
        parts = [text]
        while not text.startswith(SHARED):  # a group's share of the messages is another matter
            own = text.split(b"/")
            covers = ((other, _cover(own, theirs)) for other, theirs in levels.items())
            found = next(((other, cover) for other, cover in covers if cover and cover not in refused), None)
            if found is None:
                levels[text] = own
                break
            other, text = found
            parts = joined.pop(other) + parts
            del levels[other]
        joined[text] = parts
    return joined


def _cover(one: list[bytes], other: list[bytes]) -> bytes:
    """Empty if no topic matches both."""
    if one[0] != other[0] and (one[0].startswith(b"$") or other[0].startswith(b"$")):
        return b""
    cover: list[bytes] = []
    for mine, theirs in zip_longest(one, other):
        if b"#" in (mine, theirs):
            return b"/".join([*cover, b"#"])
        if mine is None or theirs is None or (mine != theirs and b"+" not in (mine, theirs)):
            return b""
        cover.append(mine if mine == theirs else b"+")
    return b"/".join(cover)
