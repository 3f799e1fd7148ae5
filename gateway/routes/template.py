"""Templates for keys and addresses: `{key}`, `{site}` and `{1}`, `{2}`... for what the source's wildcards matched."""

import re
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Final
from urllib.parse import quote_from_bytes, unquote_to_bytes

from adapters.link.keys import Address
from broker.model.topic_syntax import LITERAL, ONE, REST, TopicSyntax, respell, wildcards
from gateway.routes.model import MAX_NAME_BYTES, Pattern, Template
from gateway.routes.problems import BadValue, did_you_mean, quote

# As indexes, these pick the last two of the values that `KeyRenderer.render` fills in.
_KEY: Final = -1
_SITE: Final = -2
_TOKEN: Final = re.compile(r"\{\{|\}\}|\{[^{}]*\}|[{}]|[^{}]+")

# What a URL's path or query may hold as it is, with the escapes that are already in it.
URL_CHARACTERS: Final = "/?%:@!$&'()*+,;="
MAX_ADDRESS_BYTES: Final = 8000  # common web servers refuse a longer request line
# A slash starts another part on RabbitMQ. On ActiveMQ a comma starts another destination, and `?` its options.
_UNFIT_IN_DESTINATION: Final = re.compile("[/,?\0-\x1f\x7f\udc80-\udcff]")
_has_dot_segment: Final = re.compile(rb"(?:\A|[/\\])\.\.?(?:[/\\;]|\Z)").search

# Literal bytes in the `key` syntax, `_KEY`, `_SITE`, or the index of a wildcard.
_Part = bytes | int


def _parse(template: Template, may_quote: bool = False) -> list[_Part]:
    parts: list[_Part] = []
    for token in _TOKEN.findall(template.text):
        if token in ("{{", "}}"):
            parts.append(token[0].encode())
        elif token in ("{", "}"):
            raise BadValue(f"the template has an unmatched `{token}`; write `{token * 2}` for the character")
        elif not token.startswith("{"):
            parts.append(respell(token.encode(), template.syntax))
        elif token in ("{key}", "{site}"):
            parts.append(_KEY if token == "{key}" else _SITE)
        elif re.fullmatch(r"\{[1-9][0-9]{0,3}\}", token):
            parts.append(int(token[1:-1]) - 1)
        else:
            hint = did_you_mean(token, ("{key}", "{site}")) or "; use `{key}`, `{site}` or `{1}`, `{2}`..."
            raise BadValue(f"unknown placeholder{' ' + quote(token) if may_quote else ''}{hint}")
    return parts


def shape_of(template: Template, may_quote: bool = False) -> bytes:
    """A key that the template could give."""
    return b"".join(part if isinstance(part, bytes) else b"x" for part in _parse(template, may_quote))


def check_template(template: Template, *, may_quote: bool = True) -> None:
    """Refuse what is wrong whatever the source is. Text that came from a variable may not be quoted."""
    shape = shape_of(template, may_quote)
    levels = shape.split(b".")
    if {b"*", b"#", b"+", b">"}.intersection(levels) or (
        template.syntax is TopicSyntax.TOPIC and re.search(rb"[+#]", shape)
    ):
        raise BadValue("a template cannot hold a wildcard; write `{1}` for what the source's first one matched")
    if template.syntax is TopicSyntax.SUBJECT and (b"" in levels or b" " in shape):
        raise BadValue("a subject cannot hold a space or an empty level")
    if len(shape) > MAX_NAME_BYTES:
        raise BadValue(f"the template makes keys longer than {MAX_NAME_BYTES} bytes")


def check_address(address: Address) -> None:
    """Refuse what is wrong whatever the source is. No message quotes the text."""
    shape = shape_of(Template(address.text))
    if len(shape) > MAX_ADDRESS_BYTES:
        raise BadValue(f"is longer than the limit of {MAX_ADDRESS_BYTES} bytes")
    if not address.is_path:
        return
    if not shape.startswith((b"/", b"?")):
        raise BadValue("must start with `/` or `?`, as in `/orders/{key}`; it is added to the remote's URL")
    if b"#" in shape:
        raise BadValue("cannot hold a `#`; write `%23` for the character, or `{1}` for what a wildcard matched")
    if climbs(shape):
        raise BadValue("cannot have a `.` or `..` segment; write the path that it leads to")


def climbs(path: bytes) -> bool:
    """Whether it has a `.` or `..` segment, also for a server that reads the escapes first."""
    return _has_dot_segment(unquote_to_bytes(path.partition(b"?")[0])) is not None


class KeyRenderer:
    """Makes a message's key at the destination from its key at the source, both in the `key` syntax.

    The result may be longer than a key can be: the caller checks.
    """

    __slots__ = ("_around_key", "_format", "_matchers", "_parts", "_pick", "_unmatched", "is_identity")

    def __init__(self, template: Template, patterns: Sequence[Pattern] = ()) -> None:
        self._parts = _parse(template)
        needed = max((part + 1 for part in self._parts if isinstance(part, int) and part >= 0), default=0)
        if needed and not patterns:
            raise BadValue(f"`{{{needed}}}` stands for a wildcard, but the source has no pattern")
        if needed > (fewest := min(map(_count_wildcards, patterns), default=0)):
            which = "the source's pattern" if len(patterns) == 1 else "one of the source's patterns"
            raise BadValue(f"`{{{needed}}}` stands for wildcard {needed}, but {which} has {fewest or 'none'}")
        self._matchers = [_Matcher(pattern) for pattern in patterns] if needed else []
        self._unmatched: list[bytes | None] = [None] * needed
        self.is_identity: bool = self._parts == [_KEY]  # the key stays as it is, so `render` can be skipped
        self._format = b"".join(part.replace(b"%", b"%%") if isinstance(part, bytes) else b"%b" for part in self._parts)
        placeholders = [part for part in self._parts if isinstance(part, int)] or [_KEY]
        self._pick: Callable[[Sequence[object]], object] = itemgetter(*placeholders)
        self._around_key = _split_at_key(self._parts) if set(placeholders) == {_KEY} else None  # quicker still

    def render(self, key: bytes, site: str) -> bytes:
        """Wildcards come from the first pattern that matches. If none does, each counts as having matched no word."""
        if self._around_key is not None:
            return key.join(self._around_key)
        if not self._matchers:
            return self._format % self._pick((site.encode(), key))
        captures = self._captures(key)
        if None not in captures:
            return self._format % self._pick((*captures, site.encode(), key))
        pieces = self._pieces(captures, key, site)
        return _join_without_gaps(pieces) if None in pieces else b"".join(filter(None, pieces))

    def _pieces(self, captures: list[bytes | None], key: bytes, site: str) -> list[bytes | None]:
        values = (*captures, site.encode(), key)
        return [part if isinstance(part, bytes) else values[part] for part in self._parts]

    def _captures(self, key: bytes) -> list[bytes | None]:
        words = key.split(b".") if key else []
        for matcher in self._matchers:
            if (captures := matcher.captures(words)) is not None:
                return captures
        return self._unmatched


class AddressRenderer(KeyRenderer):
    """Escapes what it fills in, so that the template alone decides which parts an address has."""

    __slots__ = ("_escape", "_is_path", "varies")

    def __init__(self, address: Address, patterns: Sequence[Pattern] = ()) -> None:
        super().__init__(Template(address.text), patterns)
        self.varies: bool = any(isinstance(part, int) for part in self._parts)
        self._is_path = address.is_path
        self._escape = _escape_for_path if address.is_path else _escape_for_destination
        if address.is_path:
            self._parts = [
                quote_from_bytes(part, URL_CHARACTERS).encode() if isinstance(part, bytes) else part
                for part in self._parts
            ]

    def render(self, key: bytes, site: str) -> bytes:
        captures = self._captures(key) if self._matchers else self._unmatched
        pieces = [
            piece if piece is None or isinstance(part, bytes) else self._escape(piece)
            for part, piece in zip(self._parts, self._pieces(captures, key, site), strict=True)
        ]
        if None in pieces and not self._is_path:
            return _join_without_gaps(pieces)
        return b"".join(filter(None, pieces))


def _split_at_key(parts: list[_Part]) -> list[bytes]:
    """The text before, between and after each `{key}`."""
    texts = [b""]
    for part in parts:
        if isinstance(part, bytes):
            texts[-1] += part
        else:
            texts.append(b"")
    return texts


def _escape_for_path(value: bytes) -> bytes:
    return quote_from_bytes(value, "").encode()


def _escape_for_destination(value: bytes) -> bytes:
    text = value.decode(errors="surrogateescape")
    return _UNFIT_IN_DESTINATION.sub(lambda found: f"%{ord(found[0]) & 0xFF:02X}", text).encode()


def _join_without_gaps(pieces: list[bytes | None]) -> bytes:
    """Leave out each level that consists only of a `#` that matched no word: `out.{1}` gives `out`, not `out.`."""
    levels = [b""]
    gaps = set()
    for piece in pieces:
        if piece is None:
            gaps.add(len(levels) - 1)
        else:
            first, *others = piece.split(b".")
            levels[-1] += first
            levels += others
    return b".".join(level for index, level in enumerate(levels) if level or index not in gaps)


def _count_wildcards(pattern: Pattern) -> int:
    marks = wildcards(pattern.syntax)
    return sum(word in marks for word in respell(pattern.text.encode(), pattern.syntax).split(b"."))


class _Matcher:
    """Finds what each wildcard of one pattern matched. An earlier `#` takes as few words as it can."""

    __slots__ = ("_ends_in_more", "_first_ones", "_runs")

    def __init__(self, pattern: Pattern) -> None:
        # The stretches between `#`s, with None for `*`. Each has a fixed length, so taking its first fit is never
        # wrong and nothing is tried twice.
        self._runs: list[list[bytes | None]] = [[]]
        for word in pattern.binding_key.split(b"."):
            if word == REST:
                self._runs.append([])
            else:
                self._runs[-1].append(None if word == ONE else word.removeprefix(LITERAL))
        self._first_ones = [index for index, word in enumerate(self._runs[0]) if word is None]
        # `>` is bound as `*.#` but is one wildcard.
        self._ends_in_more = pattern.syntax is TopicSyntax.SUBJECT and len(self._runs) > 1

    def captures(self, words: list[bytes]) -> list[bytes | None] | None:
        """One item per wildcard, None for a `#` that matched no word. None if the key does not match."""
        runs = self._runs
        if not _fits(runs[0], words, 0):
            return None
        found: list[bytes | None] = [words[index] for index in self._first_ones]
        position = len(runs[0])
        last = len(runs) - 1
        for index in range(1, last + 1):
            run = runs[index]
            latest = len(words) - len(run)
            start = max(position, latest) if index == last else position
            while start <= latest and not _fits(run, words, start):
                start += 1
            if start > latest:
                return None
            found.append(b".".join(words[position:start]) if start > position else None)
            for offset, wanted in enumerate(run):
                if wanted is None:
                    found.append(words[start + offset])
            position = start + len(run)
        if position != len(words):
            return None
        if self._ends_in_more:
            found[-2:] = [b".".join(words[len(runs[0]) - 1 :])]
        return found


def _fits(run: list[bytes | None], words: list[bytes], start: int) -> bool:
    if start + len(run) > len(words):
        return False
    for wanted in run:
        if wanted is not None and wanted != words[start]:
            return False
        start += 1
    return True
