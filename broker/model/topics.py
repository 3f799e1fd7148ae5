"""Topic patterns, where `*` is one word and `#` is any number of words."""

from collections.abc import Sequence
from typing import Generic, TypeVar

from broker.model.topic_syntax import LITERAL, ONE, REST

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


def literal_steps(key: bytes) -> list[bytes]:
    """The steps of the pattern that matches only this key."""
    return [LITERAL + word if word in (ONE, REST) else word for word in words_of(key)]


def overlap(left: Sequence[bytes], right: Sequence[bytes]) -> bool:
    """Whether some key matches both patterns."""
    for ours, theirs in zip(left, right, strict=False):  # most pairs part at a literal word near the start
        if REST in (ours, theirs):
            break
        if ours != theirs and ONE not in (ours, theirs):
            return False
    waiting = [(0, 0)]
    seen = set(waiting)
    while waiting:
        i, j = waiting.pop()
        if i == len(left) and j == len(right):
            return True
        a, b = tuple(left[i : i + 1]), tuple(right[j : j + 1])
        if (REST,) in (a, b):
            steps = [(i + len(a), j), (i, j + len(b))]
        else:
            steps = [(i + 1, j + 1)] if a and b and (a == b or (ONE,) in (a, b)) else []
        waiting += (step for step in steps if step not in seen)
        seen.update(steps)
    return False


def covers(wide: Sequence[bytes], narrow: Sequence[bytes]) -> bool:
    """True only if every key that matches `narrow` matches `wide`."""
    used = {0}  # how many steps of `narrow` those of `wide` so far can stand for
    for step in wide:
        if step == REST:
            used = set(range(min(used), len(narrow) + 1))
        else:
            used = {n + 1 for n in used if n < len(narrow) and narrow[n] != REST and step in (ONE, narrow[n])}
        if not used:
            return False
    return len(narrow) in used


def common_part(left: Sequence[bytes], right: Sequence[bytes]) -> list[bytes] | None:
    """A pattern whose keys match both. It has all such keys unless a `#` is followed by more."""
    shared: list[bytes] = []
    for ours, theirs in zip(left, right, strict=False):
        if REST in (ours, theirs):
            break
        if ours != theirs and ONE not in (ours, theirs):
            return None
        shared.append(theirs if ours == ONE else ours)
    left, right = left[len(shared) :], right[len(shared) :]
    if covers(left, right):
        return [*shared, *right]
    return [*shared, *left] if covers(right, left) else None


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

    def is_empty(self) -> bool:
        return not self._root.children and not self._root.items

    def match(self, key: bytes) -> list[T]:
        if self.is_empty():
            return []
        return [item for node in self._reached(words_of(key)) for item in node.items]

    def ignores_last_word(self, key: bytes) -> bool:
        """True only if the key would match the same with any other word at its end."""
        for node in self._reached(words_of(key)[:-1]):
            if len(node.children) > (ONE in node.children) + (REST in node.children):
                return False
        return True

    def _reached(self, words: list[bytes]) -> list[_Node[T]]:
        states = _with_empty_rests([self._root])
        for word in words:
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
                return reached
            states = _with_empty_rests(reached)
        return states


def _with_empty_rests(nodes: list[_Node[T]]) -> list[_Node[T]]:
    """Each once."""
    if len(nodes) == 1 and REST not in nodes[0].children:
        return nodes
    states = dict.fromkeys(nodes)
    for node in nodes:
        if REST in node.children:
            states[node.children[REST]] = None
    return list(states)
