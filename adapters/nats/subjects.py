"""Subjects and keys. Each key has one valid subject, which leads back to it; most are spelt alike."""

import re
from typing import Final
from urllib.parse import unquote_to_bytes

from broker.model.topic_syntax import LITERAL, ONE, REST

_EMPTY: Final = b"%"
_PERCENT: Final = ord("%")  # found several times faster than `_EMPTY`
# In front of a word that only looks like an escape.
_VERBATIM: Final = b"~"

_is_plain: Final = re.compile(rb"[^\x00-\x20\x7f-\xff.%*>]+(?:\.[^\x00-\x20\x7f-\xff.%*>]+)*").fullmatch
_find_blank: Final = re.compile(rb"[\x00-\x20\x7f]").search
_UNSAFE: Final = re.compile(rb"[\x00-\x20\x7f%*>~]")
_UNSAFE_OR_HIGH: Final = re.compile(rb"[\x00-\x20\x7f-\xff%*>~]")


def to_subject(key: bytes) -> bytes:
    return key if _is_plain(key) else b".".join([_to_token(word) for word in key.split(b".")])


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
    return {b"", b"*", b">"}.isdisjoint(subject.split(b"."))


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
