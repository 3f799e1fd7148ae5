"""Topic patterns, where `*` is one word and `#` is any number of words."""

from typing import Generic, TypeVar

from broker.spelling import LITERAL, ONE, REST

T = TypeVar("T")


def words_of(name: bytes) -> list[bytes]:
    return name.split(b".") if name else []


def steps_of(pattern: bytes) -> list[bytes]:
    """The pattern's words, with each run of wildcards in one form: its `*`s, then at most one `#`."""
    steps: list[bytes] = []
    for word in words_of(pattern):
        if steps and steps[-1] == REST and word in (ONE, REST):
            if word == ONE:
                steps.insert(-1, ONE)
        else:
            steps.append(word)
    return steps


class _Node(Generic[T]):
    __slots__ = ("children", "is_rest", "items")

    def __init__(self, is_rest: bool) -> None:
        self.children: dict[bytes, _Node[T]] = {}
        self.items: dict[T, None] = {}
        self.is_rest = is_rest


class TopicTrie(Generic[T]):
    """Matching follows all patterns in step, so it visits a node once for each word, however many `#` lead there."""

    def __init__(self) -> None:
        self._root: _Node[T] = _Node(False)

    def add(self, pattern: bytes, item: T) -> None:
        node = self._root
        for step in steps_of(pattern):
            child = node.children.get(step)
            if child is None:
                child = node.children[step] = _Node(step == REST)
            node = child
        node.items[item] = None

    def remove(self, pattern: bytes, item: T) -> None:
        steps, nodes = steps_of(pattern), [self._root]
        for step in steps:
            nodes.append(nodes[-1].children[step])
        del nodes[-1].items[item]
        while steps and not nodes[-1].items and not nodes[-1].children:
            nodes.pop()
            del nodes[-1].children[steps.pop()]

    def match(self, key: bytes) -> list[T]:
        if not self._root.children and not self._root.items:
            return []
        states = _with_empty_rests([self._root])
        for word in words_of(key):
            step = LITERAL + word if word in (ONE, REST) else word
            reached: list[_Node[T]] = []
            for node in states:
                if node.is_rest:
                    reached.append(node)
                children = node.children
                if step in children:
                    reached.append(children[step])
                if ONE in children:
                    reached.append(children[ONE])
            if not reached:
                return []
            states = _with_empty_rests(reached)
        return [item for node in states for item in node.items]


def _with_empty_rests(nodes: list[_Node[T]]) -> dict[_Node[T], None]:
    states = dict.fromkeys(nodes)
    for node in nodes:
        if REST in node.children:
            states[node.children[REST]] = None
    return states
