"""YAML text to nodes, within limits. PyYAML's own messages quote the file, secrets included, so none is passed on."""

import re
from collections.abc import Callable
from typing import Any, Final, cast

import yaml
from msgspec import Struct
from yaml.reader import ReaderError

from gateway.routes.problems import Findings, Position

MAX_DEPTH: Final = 32
MAX_ALIASED_VALUES: Final = 100_000
_CHARACTERS_PER_VALUE: Final = 100  # a long text counts as several values
_PLAIN_TAGS: Final = (None, "!", "tag:yaml.org,2002:str", "tag:yaml.org,2002:seq", "tag:yaml.org,2002:map")
# Where libyaml may accept more than PyYAML's own parser does, or give other places.
_READ_DIFFERENTLY: Final = re.compile(r"[\t\r\x85\u2028\u2029\ufeff?!]|[|>][-+\d]*#|^%", re.MULTILINE)
_COMMENT_LINE: Final = re.compile(r"(?m)^ *#[ -~]*$")

IN_QUOTES: Final = "put it in quotes"
CURLY_QUOTES: Final = "\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb"
CURLY_QUOTES_CAUSE: Final = 'curly quotes are not quotes in YAML; use straight ones (")'
FULL_WIDTH_COLON: Final = "\uff1a"
FULL_WIDTH_CAUSE: Final = "a full-width colon is not a colon in YAML; type a plain one (:)"
_UNSEEN_SPACE: Final = re.compile("[\u00a0\u2000-\u200b\u202f\u2060\u3000\ufeff]")
_QUOTED: Final = re.compile(r"""(?<![^\s\[{,])(?:"(?:[^"\\\n]|\\.)*"|'[^'\n]*')""")
_VALUE_START: Final = r"(?:: +|^ *- +|[\[,] *)"
# Tried in order on the line where the parser stopped, and on the one where what it was reading began.
_TRAPS: Final = (
    (re.compile(f"[{CURLY_QUOTES}]"), CURLY_QUOTES_CAUSE),
    (re.compile(r"^(?:<{7}|={7}|>{7})(?: |$)"), "the file holds a merge conflict marker"),
    (re.compile(f"^[^:]*(?P<at>{FULL_WIDTH_COLON})"), FULL_WIDTH_CAUSE),
    (re.compile("^```"), "this line is a Markdown code fence; remove it"),
    (re.compile(r"[\[{][^$]*(?P<at>\$\{)"), f"a value that holds `${{` inside braces or brackets: {IN_QUOTES}"),
    (re.compile(r": +(?P<at>\{\w+\}|\{\{)"), f"a value that starts with `{{`: {IN_QUOTES}"),
    (re.compile(r": +(?P<at>\[)[\w:.%]*\]:"), f"a value that starts with `[`: {IN_QUOTES}"),
    (re.compile(r"[\[{][^{]*\w[./-]?(?P<at>\{)\w+\}"), f"a value that holds `{{` inside braces: {IN_QUOTES}"),
    (re.compile(_VALUE_START + r"(?P<at>\*)(?![\w-]+(?:[\s,\]}]|$))"), f"a value that starts with `*`: {IN_QUOTES}"),
    (re.compile(_VALUE_START + r"(?P<at>>)"), f"a value that starts with `>`: {IN_QUOTES}"),
    (re.compile(_VALUE_START + r"(?P<at>#)(?:[^ ].*| *)[\]}]"), f"a value that starts with `#`: {IN_QUOTES}"),
    (re.compile(_VALUE_START + r"(?P<at>[@%`!|])"), f"a value that starts with punctuation: {IN_QUOTES}"),
)
_LONGEST_LINE_EXAMINED: Final = 1000


class Node(Struct, eq=False, gc=False):
    """A value as it is written. A large file has many, and they hold no cycle, so the collector need not see them."""

    place: Position
    has_tag: bool
    value: Any


class ScalarNode(Node):
    value: str
    style: str  # its quote, `|` or `>`, or nothing
    start: int  # in the text, as is `end`
    end: int
    last_line: int


class SequenceNode(Node):
    value: list[Node]


class MappingNode(Node):
    value: list[tuple[Node, Node]]


class _Refused(Exception):
    def __init__(self, mark: Any, cause: str) -> None:
        self.mark = mark
        self.cause = cause


class _Composer:
    """Makes nodes of a parser's events, with limits on nesting and aliases.

    It measures each node as it is composed, so that aliases are never expanded to learn their size.
    """

    def __init__(self, file: str, next_event: Callable[[], Any]) -> None:
        self._file = file
        self._next_event = next_event
        self._size = 0  # of all so far, with aliases expanded
        self._deepest = 0  # within the node that is being composed
        self._aliased = 0
        self.blanks: list[int] = []  # where each value that is left out would begin
        self._anchors: dict[str, tuple[Node, int, int] | None] = {}  # with size and height, once it has ended

    def document(self) -> Node | None:
        self._next_event()  # the stream's start
        if isinstance(self._next_event(), yaml.StreamEndEvent):
            return None
        node = self._node(self._next_event(), 1)
        self._next_event()  # the document's end
        if not isinstance(event := self._next_event(), yaml.StreamEndEvent):
            raise _Refused(event.start_mark, "a route file is one YAML document; remove this `---`, or use `include`")
        return node

    def _node(self, event: Any, depth: int) -> Node:
        if event.anchor is None:
            return self._written(event, depth)
        if isinstance(event, yaml.AliasEvent):
            return self._aliased_node(event, depth)
        if event.anchor in self._anchors:
            raise _Refused(event.start_mark, "an anchor above already has this name")
        size, deepest, self._deepest, self._anchors[event.anchor] = self._size, self._deepest, 0, None
        node = self._written(event, depth)
        self._anchors[event.anchor] = node, self._size - size, self._deepest - depth + 1
        self._deepest = max(self._deepest, deepest)
        return node

    def _written(self, event: Any, depth: int) -> Node:
        start = event.start_mark
        if depth > self._deepest:
            self._reach(depth, start)
        place, has_tag = place_of(self._file, start), event.tag not in _PLAIN_TAGS
        if type(event) is yaml.ScalarEvent:
            value, style, end = event.value, event.style or "", cast(Any, event.end_mark)
            self._size += 1 + len(value) // _CHARACTERS_PER_VALUE
            if not value and not style:
                self.blanks.append(start.index)
            return ScalarNode(place, has_tag, value, style, start.index, end.index, end.line + 1)
        self._size += 1
        items = []
        while not isinstance(inner := self._next_event(), yaml.CollectionEndEvent):
            items.append(self._node(inner, depth + 1))
        if isinstance(event, yaml.SequenceStartEvent):
            return SequenceNode(place, has_tag, items)
        return MappingNode(place, has_tag, list(zip(items[::2], items[1::2], strict=True)))

    def _aliased_node(self, event: Any, depth: int) -> Node:
        if event.anchor not in self._anchors:
            raise _Refused(event.start_mark, f"no anchor above has this name; if `*` starts a value, {IN_QUOTES}")
        if (anchored := self._anchors[event.anchor]) is None:
            raise _Refused(event.start_mark, "this alias is inside its own anchor")
        node, size, height = anchored
        self._reach(depth + height - 1, event.start_mark)
        self._size, self._aliased = self._size + size, self._aliased + size
        if self._aliased > MAX_ALIASED_VALUES:
            raise _Refused(event.start_mark, f"aliases expand to more than the limit of {MAX_ALIASED_VALUES:,} values")
        return node

    def _reach(self, depth: int, mark: Any) -> None:
        if depth > MAX_DEPTH:
            raise _Refused(mark, f"the nesting is deeper than the limit of {MAX_DEPTH} levels")
        self._deepest = max(self._deepest, depth)


def compose_quickly(text: str, file: str) -> Node | None:
    """With libyaml, which is ten times as fast. None leaves the file, and its faults, to PyYAML's own parser.

    That one is there on every platform, so it decides what a file means.
    """
    if not yaml.__with_libyaml__ or _READ_DIFFERENTLY.search(_COMMENT_LINE.sub("", text)):
        return None
    composer = _Composer(file, yaml.CBaseLoader(text).get_event)
    try:
        node = composer.document()
    except (_Refused, yaml.YAMLError, ValueError):
        return None
    # Between brackets, libyaml puts a blank value at what follows it and not at its colon.
    return node if all(text[start - 1 : start] in (":", "-") for start in composer.blanks) else None


def place_of(file: str, mark: Any) -> Position:
    return Position(file, mark.line + 1, mark.column + 1)


def unseen_space_cause(text: str) -> str | None:
    found = _UNSEEN_SPACE.search(text)
    return found and f"a no-break or invisible space (U+{ord(found[0]):04X}) is not a space in YAML; retype it"


def compose(text: str, file: str, findings: Findings) -> Node | None:
    """The file's one document, or None once the reason is reported."""
    try:
        loader = yaml.BaseLoader(text)
    except ReaderError as error:
        before = text[: error.position]
        place = Position(file, before.count("\n") + 1, len(before) - before.rfind("\n"))
        code = ord(text[error.position])
        reason = "it may be cut off, or not be text" if code == 0 else "remove it"
        findings.error(place, f"the file holds the control character U+{code:04X}; {reason}")
        return None
    try:
        node = compose_quickly(text, file) or _Composer(file, loader.get_event).document()
    except _Refused as refusal:
        findings.error(place_of(file, refusal.mark), refusal.cause)
    except yaml.MarkedYAMLError as error:
        findings.error(*_explain(error, text, file))
    except (ValueError, OverflowError):  # PyYAML does not check the range of a \U escape or of a %YAML number
        findings.error(place_of(file, loader.get_mark()), "this number is out of range")
    else:
        if node is None or not node.value:
            findings.error(Position(file), "the file is empty")
            return None
        return node
    return None


def _explain(error: yaml.MarkedYAMLError, text: str, file: str) -> tuple[Position, str]:
    problem, context = error.problem or "", error.context or ""
    stop = error.problem_mark
    assert stop is not None
    start = error.context_mark or stop
    if text[stop.index : stop.index + 1] == "\t":
        return place_of(file, stop), "YAML does not allow a tab here; use spaces"
    if "double-quoted" in context and "escape" in problem:
        return place_of(file, stop), "a backslash in double quotes starts an escape; use single quotes"

    # A block begins at its first key, which may be far from the fault; anything else begins close to it.
    began_nearby = not context.startswith("while parsing a block")
    for mark in (start, stop) if began_nearby else (stop,):
        if trap := _find_trap(text, mark, file):
            return trap

    cut_off = "" if text[stop.index :].strip() else "; the file may be cut off"
    if "quoted scalar" in context:
        return place_of(file, start), f"this quote is never closed{cut_off}"
    if "simple key" in context:
        return place_of(file, start), f"expected `key: value`, with a space after the colon{cut_off}"
    if "flow" in context and cut_off:
        opening = start if start.index < stop.index else None
        place = place_of(file, opening) if opening else Position(file, text.rstrip().count("\n") + 1)
        return place, f"a `{{` or `[` is never closed{cut_off}"
    if "flow mapping" in context or "flow sequence" in context:
        opening_text, closing = ("{", "}") if "mapping" in context else ("[", "]")
        cause = f"expected `,` or the `{closing}` for the `{opening_text}` on line {start.line + 1}"
        return place_of(file, stop), f"{cause}; if a value holds punctuation, {IN_QUOTES}"
    line_start = text.rfind("\n", 0, stop.index) + 1
    if unseen := _unseen_space_above(text[:line_start], file):
        return unseen
    if "mapping values" in problem:
        cause = "unexpected `:`; check the indentation and the colon on the line above"
        return place_of(file, stop), f"{cause}, or if a value holds `: `, {IN_QUOTES}"
    if not cut_off and not text[line_start : stop.index].strip():
        return place_of(file, stop), "this line does not fit those above; check its indentation"
    return place_of(file, stop), f"this is not valid YAML{cut_off or f'; if it is part of a value, {IN_QUOTES}'}"


def _unseen_space_above(text: str, file: str) -> tuple[Position, str] | None:
    """One after a colon makes plain text of its line, and the parser stops only at the next that holds anything."""
    for number, line in reversed(list(enumerate(text.split("\n"), start=1))):
        if written := _QUOTED.sub("", line[:_LONGEST_LINE_EXAMINED]).partition("#")[0].strip(" "):
            cause = unseen_space_cause(written)
            return (Position(file, number), cause) if cause else None
    return None


def _find_trap(text: str, mark: Any, file: str) -> tuple[Position, str] | None:
    begin = text.rfind("\n", 0, mark.index) + 1
    line = text[begin : begin + _LONGEST_LINE_EXAMINED].partition("\n")[0]
    line = _QUOTED.sub(lambda quoted: '"' * len(quoted[0]), line)
    line = re.sub(r"(?<!\S)# [^\]}]*$", "", line)
    if cause := unseen_space_cause(line):
        return place_of(file, mark), cause
    for pattern, cause in _TRAPS:
        if found := pattern.search(line):
            return Position(file, mark.line + 1, found.start(found.lastgroup or 0) + 1), cause
    return None
