"""One file as a tree of text that knows its places, with `<<` merged and variables filled in."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from msgspec import Struct

from gateway.routes.problems import Findings, Position, quote
from gateway.routes.yaml import syntax
from gateway.routes.yaml.text import Unreadable, read_text
from gateway.routes.yaml.variables import UNKNOWN, Piece, PieceOrigin, Variables

MAX_FILE_BYTES: Final = 2 << 20

_SURROGATE: Final = re.compile("[\ud800-\udfff]")
_FALSE_BULLET: Final = re.compile("[\u2013\u2014\u2022\u2212] ")
_COMMENT_FOLLOWS: Final = re.compile(" *#")


class Scalar(Struct, frozen=True, eq=False, gc=False):
    place: Position
    typed: str
    pieces: tuple[Piece, ...]
    is_quoted: bool = False
    swallowed_by: str = ""  # the `#`, `&`, `>` or `|` that YAML took for syntax, leaving the value empty

    def __repr__(self) -> str:
        """Without its text, which may be a secret."""
        return f"Scalar({self.place})"

    @property
    def text(self) -> str:
        pieces = self.pieces
        return pieces[0].text if len(pieces) == 1 else "".join([piece.text for piece in pieces])

    @property
    def shown(self) -> str:
        """For messages: as typed, so that nothing read from a variable or a file shows."""
        return quote(re.sub(r"(?s)(\$\{\w+:-).*", r"\1...}", self.typed))

    @property
    def is_known(self) -> bool:
        return PieceOrigin.UNKNOWN not in [piece.origin for piece in self.pieces]

    @property
    def is_blank(self) -> bool:
        return not self.typed and not self.is_quoted and self.is_known

    @property
    def is_null(self) -> bool:
        """Whether it is how programs that write YAML spell "nothing"."""
        return not self.is_quoted and self.typed in ("~", "null", "Null", "NULL")


@dataclass(frozen=True, slots=True, eq=False)
class YamlList:
    place: Position
    items: "list[TreeNode]"


@dataclass(frozen=True, slots=True, eq=False)
class YamlMap:
    place: Position
    entries: "dict[str, tuple[Scalar, TreeNode]]"  # by the key's text: the key and its value


TreeNode = Scalar | YamlList | YamlMap


def name_at(place: Position, text: str) -> Scalar:
    return Scalar(place, text, (Piece(text, PieceOrigin.TYPED),))


def describe_earlier(earlier: Position, here: Position) -> str:
    return f"on line {earlier.line}" if earlier.file == here.file else f"at {earlier}"


def read_tree(path: Path, variables: Variables, findings: Findings) -> YamlMap | None:
    """The file's sections, or None once the reason is reported."""
    file = str(path)
    try:
        text = read_text(path, MAX_FILE_BYTES)
    except Unreadable as error:
        findings.error(Position(file, error.line, error.column), f"the file {error.cause}")
        return None
    return parse_tree(text, file, variables, findings)


def parse_tree(text: str, file: str, variables: Variables, findings: Findings) -> YamlMap | None:
    text = re.sub(r"\r\n?", "\n", text)
    if (document := syntax.compose(text, file, findings)) is None:
        return None
    if not isinstance(document, syntax.MappingNode):
        cause = "expected sections such as `listen:` and `queues:`, each with a colon and then a space or a new line"
        findings.error(document.place, cause)
        return None
    return _Builder(file, text, variables, findings).table(document)


class _Builder:
    def __init__(self, file: str, text: str, variables: Variables, findings: Findings) -> None:
        self._file = file
        self._text = text
        self._variables = variables
        self._findings = findings
        self._built: dict[syntax.Node, TreeNode] = {}

    def table(self, node: syntax.MappingNode) -> YamlMap:
        merged: dict[str, tuple[Scalar, TreeNode]] = {}
        own: dict[str, tuple[Scalar, TreeNode]] = {}
        has_merged = False
        for key_node, value_node in node.value:
            if (key := self._key(key_node)) is None:
                continue
            if key.typed == "<<" and isinstance(key_node, syntax.ScalarNode) and not key_node.style:
                if has_merged:
                    self._findings.error(key.place, "duplicate key `<<`; to merge several, write `<<: [*one, *other]`")
                merged = self._to_merge(value_node, key.place) | merged
                has_merged = True
            elif key.typed in own:
                earlier = describe_earlier(own[key.typed][0].place, key.place)
                self._findings.error(key.place, f"duplicate key {key.shown}; the first is {earlier}")
            else:
                own[key.typed] = key, self._value(value_node)
        return YamlMap(node.place, merged | own)

    def _to_merge(self, node: syntax.Node, place: Position) -> dict[str, tuple[Scalar, TreeNode]]:
        value = self._value(node)
        entries: dict[str, tuple[Scalar, TreeNode]] = {}
        for source in reversed(value.items) if isinstance(value, YamlList) else [value]:
            if isinstance(source, YamlMap):
                entries |= source.entries
            else:
                self._findings.error(place, "`<<` needs a mapping, or a list of mappings, as in `<<: *name`")
        return entries

    def _key(self, node: syntax.Node) -> Scalar | None:
        if not isinstance(node, syntax.ScalarNode):
            cause: str | None = f"a key must be text; if this starts a name or a value, {syntax.IN_QUOTES}"
        elif "${" in node.value:
            cause = "`${...}` is read only in values, not in names or keys"
        else:
            cause = self._fault(node)
        if cause:
            self._findings.error(node.place, cause)
            return None
        return name_at(node.place, node.value)

    def _value(self, node: syntax.Node) -> TreeNode:
        if node not in self._built:
            self._built[node] = self._build(node)
        return self._built[node]

    def _build(self, node: syntax.Node) -> TreeNode:
        place = node.place
        if cause := self._fault(node):
            self._findings.error(place, cause)
            return Scalar(place, "", (UNKNOWN,))
        if isinstance(node, syntax.MappingNode):
            return self.table(node)
        if isinstance(node, syntax.SequenceNode):
            return YamlList(place, [self._value(item) for item in node.value])
        assert isinstance(node, syntax.ScalarNode)
        pieces = self._variables.fill(node.value, place)
        if len(pieces) > 1 and any(_SURROGATE.search(piece.text) for piece in pieces):
            self._findings.error(place, "a variable in this value is not valid UTF-8 text")
            pieces = (UNKNOWN,)
        return Scalar(place, node.value, pieces, node.style in ("'", '"'), self._swallowed_by(node))

    def _swallowed_by(self, node: syntax.ScalarNode) -> str:
        if node.value:
            return ""
        if node.style in (">", "|"):
            return node.style
        if self._text.startswith("&", node.start) and not node.style:
            return "&"
        return "#" if _COMMENT_FOLLOWS.match(self._text, node.end) and not node.style else ""

    def _fault(self, node: syntax.Node) -> str | None:
        """What YAML accepts but the writer cannot have meant."""
        if node.has_tag:
            return f"YAML tags are not read; if a value starts with `!`, {syntax.IN_QUOTES}"
        if not isinstance(node, syntax.ScalarNode):
            return None
        text = node.value
        if text.isascii() and " " not in text:
            return None
        if _SURROGATE.search(text):
            return "a `\\u` escape here is half of a character; write the character itself"
        if node.style or not text:
            return None
        if text[0] in syntax.CURLY_QUOTES:
            return syntax.CURLY_QUOTES_CAUSE
        if _FALSE_BULLET.match(text):
            return "a list item starts with a plain hyphen (`- `), not a dash or a bullet"
        if cause := syntax.unseen_space_cause(text):
            return cause
        if " " in text and node.place.line != node.last_line:
            return f"this value runs on to line {node.last_line}; check for a missing `:`, `,` or `- `"
        return None
