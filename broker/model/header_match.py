"""How a binding on a headers exchange matches, and an index of such bindings."""

from decimal import Decimal
from typing import Any, Final, Generic, TypeVar

T = TypeVar("T")

MATCH_MODES: Final = ("all", "any", "all-with-x", "any-with-x")

_INDEXED_DEPTH: Final = 4  # of lists and tables within a value

# A header's name, and a hashable form of its value or None for any. Equal values have equal forms.
_Term = tuple[str, object]


def headers_match(wanted: dict[str, Any], headers: dict[str, Any]) -> bool:
    is_any, conditions = _conditions(wanted)
    return _satisfies(is_any, conditions, headers)


def _conditions(wanted: dict[str, Any]) -> tuple[bool, list[tuple[str, Any]]]:
    """Whether one of them is enough, and the headers that count. A void value asks only for the header's presence."""
    mode = str(wanted.get("x-match", "all"))
    with_x = mode.endswith("-with-x")
    names = [name for name in wanted if name != "x-match" and (with_x or not name.startswith("x-"))]
    return mode.startswith("any"), [(name, wanted[name]) for name in sorted(names)]


def _satisfies(is_any: bool, conditions: list[tuple[str, Any]], headers: dict[str, Any]) -> bool:
    for name, value in conditions:
        if (name in headers and (value is None or _is_same(value, headers[name]))) == is_any:
            return is_any
    return not is_any


def _is_same(wanted: object, found: object) -> bool:
    if isinstance(found, Decimal) and isinstance(wanted, str):
        return wanted == str(found)  # a stored binding holds its decimals as text
    return wanted == found and isinstance(wanted, bool) == isinstance(found, bool)


def _hashable(value: object, depth: int = _INDEXED_DEPTH) -> object:
    if isinstance(value, (str, int)):
        return value
    if isinstance(value, (list, tuple)):
        return tuple([_hashable(item, depth - 1) for item in value]) if depth else ()
    if isinstance(value, dict):
        return frozenset([(name, _hashable(item, depth - 1)) for name, item in value.items()]) if depth else ()
    if isinstance(value, (bytearray, memoryview)):
        return bytes(value)
    try:
        hash(value)
    except TypeError:
        return ()
    return value


class _Entry(Generic[T]):
    def __init__(self, item: T, number: int, wanted: dict[str, Any]) -> None:
        self.item = item
        self.number = number
        self.is_any, self.conditions = _conditions(wanted)
        terms: list[_Term] = [(name, _hashable(value)) for name, value in self.conditions]
        self.paths = [[term] for term in terms] if self.is_any else [terms]


class _Node(Generic[T]):
    __slots__ = ("children", "entries")

    def __init__(self) -> None:
        self.children: dict[_Term, _Node[T]] = {}
        self.entries: dict[int, _Entry[T]] = {}


class HeaderIndex(Generic[T]):
    """A trie of conditions, in the order of their names. A message visits only the paths that its headers satisfy."""

    def __init__(self) -> None:
        self.entries: dict[T, _Entry[T]] = {}
        self._root: _Node[T] = _Node()
        self._names: dict[str, int] = {}  # how many conditions ask about each header
        self._added = 0

    def add(self, wanted: dict[str, Any], item: T) -> None:
        self._added += 1
        entry = self.entries[item] = _Entry(item, self._added, wanted)
        for path in entry.paths:
            node = self._root
            for term in path:
                self._names[term[0]] = self._names.get(term[0], 0) + 1
                if term not in node.children:
                    node.children[term] = _Node()
                node = node.children[term]
            node.entries[entry.number] = entry

    def remove(self, item: T) -> None:
        entry = self.entries.pop(item)
        for path in entry.paths:
            nodes = [self._root]
            for term in path:
                nodes.append(nodes[-1].children[term])
                if left := self._names.pop(term[0]) - 1:
                    self._names[term[0]] = left
            del nodes[-1].entries[entry.number]
            while path and not nodes[-1].entries and not nodes[-1].children:
                nodes.pop()
                del nodes[-1].children[path.pop()]

    def match(self, headers: dict[str, Any]) -> list[T]:
        """In the order in which they were added."""
        found = self.candidates(headers)
        entries = [found[number] for number in sorted(found)]
        return [entry.item for entry in entries if _satisfies(entry.is_any, entry.conditions, headers)]

    def candidates(self, headers: dict[str, Any]) -> dict[int, _Entry[T]]:
        """Those that match, and the few whose values only look alike here, such as true and 1."""
        terms: set[_Term] = set()
        for name, value in headers.items():
            if name in self._names:
                terms.add((name, None))
                terms.add((name, _hashable(value)))
                if isinstance(value, Decimal):
                    terms.add((name, str(value)))
        found: dict[int, _Entry[T]] = {}
        nodes = [self._root]
        while nodes:
            node = nodes.pop()
            found.update(node.entries)
            children = node.children
            if len(children) < len(terms):
                nodes += [child for term, child in children.items() if term in terms]
            else:
                nodes += [children[term] for term in terms if term in children]
        return found
