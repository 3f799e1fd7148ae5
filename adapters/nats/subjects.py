"""Subjects and keys, and the subjects that cover a link's binding keys.

Each key has one valid subject, which leads back to it; most are spelt alike.
"""

import re
from collections.abc import Iterable
from typing import Final
from urllib.parse import unquote_to_bytes

from broker.model import topics
from broker.model.topic_syntax import LITERAL, ONE, REST
from broker.model.topics import TopicTrie, steps_of

EVERYTHING: Final = b">"

_EMPTY: Final = b"%"
_PERCENT: Final = 37  # found several times faster than `_EMPTY`
_STAR: Final = 42
_DOT: Final = 46
_MORE: Final = 62
# In front of a word that only looks like an escape.
_VERBATIM: Final = b"~"

_find_blank: Final = re.compile(rb"[\x00-\x20\x7f]").search
_UNSAFE: Final = re.compile(rb"[\x00-\x20\x7f%*>~]")
_UNSAFE_OR_HIGH: Final = re.compile(rb"[\x00-\x20\x7f-\xff%*>~]")


def is_plain(name: bytes) -> bool:
    """Whether it is printable ASCII without `%`, wildcards or an empty word, and so alike as a key and a subject."""
    before = _DOT
    for at in range(len(name)):
        byte = name[at]
        if byte <= 32 or byte >= 127 or byte in (_PERCENT, _STAR, _MORE) or byte == before == _DOT:
            return False
        before = byte
    return before != _DOT


def to_subject(key: bytes) -> bytes:
    return key if is_plain(key) else b".".join([_to_token(word) for word in key.split(b".")])


def to_key(subject: bytes) -> bytes:
    return b".".join([_to_word(token) for token in subject.split(b".")]) if _PERCENT in subject else subject


def to_pattern(subject: bytes) -> bytes | None:
    """The binding key for a subscription, or None if the subject is invalid."""
    tokens = subject.split(b".")
    if b"" in tokens or b">" in tokens[:-1]:
        return None
    steps: list[bytes] = []
    for token in tokens:
        if token == b"*":
            steps.append(ONE)
        elif token == b">":
            steps += (ONE, REST)
        else:
            word = _to_word(token)
            steps.append(LITERAL + word if word in (ONE, REST) else word)
    return b".".join(steps)


def is_literal(subject: bytes) -> bool:
    return is_plain(subject) or {b"", b"*", b">"}.isdisjoint(subject.split(b"."))


class Matcher:
    """Tests keys against a list of binding keys."""

    def __init__(self, keys: Iterable[bytes]) -> None:
        self._trie: TopicTrie[int] = TopicTrie()
        for position, key in enumerate(keys):
            self._trie.add(key, position)

    @classmethod
    def of_subjects(cls, subjects: Iterable[bytes]) -> "Matcher":
        return cls([to_pattern(subject) or b"" for subject in subjects])

    def matches(self, key: bytes) -> bool:
        return bool(self._trie.match(key))

    def first(self, key: bytes) -> int:
        """The position of the first pattern that matches, or -1."""
        return min(self._trie.match(key), default=-1)


def subjects_for(keys: Iterable[bytes]) -> tuple[list[bytes], bool]:
    """Subjects that cover the keys, and whether they match nothing else. NATS has no `#` but at the end."""
    subjects: dict[bytes, None] = {}
    is_exact = True
    for key in keys:
        steps = steps_of(key)
        end = steps.index(REST) if REST in steps else len(steps)
        head = [b"*" if step == ONE else to_subject(step.removeprefix(LITERAL)) for step in steps[:end]]
        is_exact = is_exact and end >= len(steps) - 1
        if end == len(steps):
            found = [head or [to_subject(b"")]]
        elif head[-1:] == [b"*"]:
            found = [[*head[:-1], b">"]]
        else:
            found = [[*head, b">"], head]
        subjects.update({b".".join(tokens): None for tokens in found if tokens})
    return list(subjects) or [EVERYTHING], is_exact


def covers(filter: bytes, subject: bytes) -> bool:
    """Whether the filter matches all that `subject` does. Both may hold wildcards."""
    return topics.covers(steps_of(to_pattern(filter) or b""), steps_of(to_pattern(subject) or b""))


def common_filter(subjects: list[bytes]) -> bytes:
    """The narrowest subject that covers them all: before version 2.10 a consumer has only one."""
    split = [subject.split(b".") for subject in subjects]
    tokens: list[bytes] = []
    for column in zip(*split, strict=False):
        if b">" in column:
            return b".".join([*tokens, b">"])
        tokens.append(column[0] if len(set(column)) == 1 else b"*")
    if any(len(other) > len(tokens) for other in split):
        tokens[-1] = b">"
    return b".".join(tokens)


def percent_encode(unsafe: re.Pattern[bytes], text: bytes) -> bytes:
    return unsafe.sub(lambda found: b"%%%02X" % found[0][0], text) or _EMPTY


def _to_token(word: bytes) -> bytes:
    return _escape(word) or (word if _unescape(word.lstrip(_VERBATIM)) is None else _VERBATIM + word)


def _to_word(token: bytes) -> bytes:
    word = _unescape(token.lstrip(_VERBATIM))
    if word is None:
        return token
    return token[1:] if token.startswith(_VERBATIM) else word


def _escape(word: bytes) -> bytes:
    """b"" for a word that is a valid token."""
    try:
        word.decode()
    except UnicodeDecodeError:
        return percent_encode(_UNSAFE_OR_HIGH, word)
    return percent_encode(_UNSAFE, word) if word in (b"", b"*", b">") or _find_blank(word) else b""


def _unescape(token: bytes) -> bytes | None:
    """None unless `_escape` could have written the token, so that `100%` and `caf%C3%A9` stand for themselves."""
    if _PERCENT not in token:
        return None
    word = b"" if token == _EMPTY else unquote_to_bytes(token)
    return word if _escape(word) == token else None
