"""YAML text to nodes, within limits. PyYAML's own messages quote the file, secrets included, so none is passed on."""

import re
from typing import Any, Final

import yaml
from yaml.reader import ReaderError

from gateway.routes.problems import Findings, Position

MAX_DEPTH: Final = 32
MAX_ALIASED_VALUES: Final = 100_000
_CHARACTERS_PER_VALUE: Final = 100  # a long text counts as several values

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


class _Refused(Exception):
    def __init__(self, mark: Any, cause: str) -> None:
        self.mark = mark
        self.cause = cause


class _BoundedLoader(yaml.BaseLoader):
    """PyYAML's own parser, which is there on every platform, with limits on nesting and aliases.

    It measures each node as it is composed, so that aliases are never expanded to learn their size.
    """

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._aliased = 0
        self._measures: dict[yaml.Node, tuple[int, int]] = {}  # size and height

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        is_alias = isinstance(event, yaml.AliasEvent)
        if is_alias and event.anchor not in self.anchors:
            raise _Refused(event.start_mark, f"no anchor above has this name; if `*` starts a value, {IN_QUOTES}")
        if not is_alias and event.anchor in self.anchors:
            raise _Refused(event.start_mark, "an anchor above already has this name")
        self._check_depth(event.start_mark, 1)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        assert node is not None
        if is_alias:
            self._count_alias(node, event.start_mark)
        else:
            self._measures[node] = self._measure(node)
        return node

    def _check_depth(self, mark: Any, height: int) -> None:
        if self._depth + height > MAX_DEPTH:
            raise _Refused(mark, f"the nesting is deeper than the limit of {MAX_DEPTH} levels")

    def _count_alias(self, node: yaml.Node, mark: Any) -> None:
        if node not in self._measures:
            raise _Refused(mark, "this alias is inside its own anchor")
        size, height = self._measures[node]
        self._check_depth(mark, height)
        self._aliased += size
        if self._aliased > MAX_ALIASED_VALUES:
            raise _Refused(mark, f"aliases expand to more than the limit of {MAX_ALIASED_VALUES:,} values")

    def _measure(self, node: yaml.Node) -> tuple[int, int]:
        if isinstance(node, yaml.ScalarNode):
            return 1 + len(node.value) // _CHARACTERS_PER_VALUE, 1
        children = node.value if isinstance(node, yaml.SequenceNode) else [n for pair in node.value for n in pair]
        measures = [self._measures[child] for child in children]
        return 1 + sum(size for size, _ in measures), 1 + max((height for _, height in measures), default=0)


def place_of(file: str, mark: Any) -> Position:
    return Position(file, mark.line + 1, mark.column + 1)


def unseen_space_cause(text: str) -> str | None:
    found = _UNSEEN_SPACE.search(text)
    return found and f"a no-break or invisible space (U+{ord(found[0]):04X}) is not a space in YAML; retype it"


def compose(text: str, file: str, findings: Findings) -> yaml.Node | None:
    """The file's one document, or None once the reason is reported."""
    try:
        loader = _BoundedLoader(text)
    except ReaderError as error:
        before = text[: error.position]
        place = Position(file, before.count("\n") + 1, len(before) - before.rfind("\n"))
        code = ord(text[error.position])
        reason = "it may be cut off, or not be text" if code == 0 else "remove it"
        findings.error(place, f"the file holds the control character U+{code:04X}; {reason}")
        return None
    try:
        node = loader.get_single_node()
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
    if "single document" in context:
        return place_of(file, stop), "a route file is one YAML document; remove this `---`, or use `include`"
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
