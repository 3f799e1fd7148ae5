"""Topic patterns, where `*` is one word and `#` is any number of words."""

from collections.abc import Sequence
from functools import lru_cache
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


@lru_cache(maxsize=64)
def _shared(step: bytes) -> bytes:
    """An equal one, since the patterns of many devices differ in only one word."""
    return step


class _Node(Generic[T]):
    """Most nodes have one child or one item, so the first of each is kept without a table."""

    __slots__ = ("_child", "_children", "_item", "_items", "step")

    def __init__(self, step: bytes) -> None:
        self.step = step  # that leads here
        self._child: _Node[T] | None = None
        self._children: dict[bytes, _Node[T]] | None = None
        self._item: T | None = None
        self._items: dict[T, None] | None = None

    def child(self, step: bytes) -> "_Node[T] | None":
        if self._children is not None:
            return self._children.get(step)
        return self._child if self._child is not None and self._child.step == step else None

    def child_count(self) -> int:
        return int(self._child is not None) if self._children is None else len(self._children)

    def add_child(self, child: "_Node[T]") -> None:
        if self._children is not None:
            self._children[child.step] = child
        elif self._child is None:
            self._child = child
        else:
            self._children, self._child = {self._child.step: self._child, child.step: child}, None

    def remove_child(self, child: "_Node[T]") -> None:
        if self._children is not None:
            del self._children[child.step]
        self._child, self._children = None, self._children or None

    def add_item(self, item: T) -> None:
        if self._items is not None:
            self._items[item] = None
        elif self._item is None or self._item == item:
            self._item = item
        else:
            self._items, self._item = {self._item: None, item: None}, None

    def remove_item(self, item: T) -> None:
        if self._items is not None:
            del self._items[item]
        elif self._item != item:
            raise KeyError(item)
        self._item, self._items = None, self._items or None

    def collect(self, items: list[T]) -> None:
        if self._items is not None:
            items.extend(self._items)
        elif self._item is not None:
            items.append(self._item)

    def is_bare(self) -> bool:
        return self._item is None and self._items is None and not self.child_count()


class TopicTrie(Generic[T]):
    """Matching follows all patterns in step, so it visits a node once for each word, however many `#` lead there.

    No item may be None.
    """

    def __init__(self) -> None:
        self._root: _Node[T] = _Node(b"")

    def add(self, pattern: bytes, item: T) -> None:
        node = self._root
        for step in steps_of(pattern):
            child = node.child(step)
            if child is None:
                child = _Node(_shared(step))
                node.add_child(child)
            node = child
        node.add_item(item)

    def remove(self, pattern: bytes, item: T) -> None:
        nodes = [self._root]
        for step in steps_of(pattern):
            child = nodes[-1].child(step)
            if child is None:
                raise KeyError(pattern)
            nodes.append(child)
        nodes[-1].remove_item(item)
        while len(nodes) > 1 and nodes[-1].is_bare():
            bare = nodes.pop()
            nodes[-1].remove_child(bare)

    def is_empty(self) -> bool:
        return self._root.is_bare()

    def match(self, key: bytes) -> list[T]:
        items: list[T] = []
        if not self.is_empty():
            for node in self._reached(words_of(key)):
                node.collect(items)
        return items

    def ignores_last_word(self, key: bytes) -> bool:
        """True only if the key would match the same with any other word at its end."""
        for node in self._reached(words_of(key)[:-1]):
            if node.child_count() > (node.child(ONE) is not None) + (node.child(REST) is not None):
                return False
        return True

    def _reached(self, words: list[bytes]) -> list[_Node[T]]:
        states = _with_empty_rests([self._root])
        for word in words:
            step = LITERAL + word if word in (ONE, REST) else word
            reached: list[_Node[T]] = []
            for node in states:
                if node.step == REST:
                    reached.append(node)
                if (child := node.child(step)) is not None:
                    reached.append(child)
                if (child := node.child(ONE)) is not None:
                    reached.append(child)
            if not reached:
                return reached
            states = _with_empty_rests(reached)
        return states


def _with_empty_rests(nodes: list[_Node[T]]) -> list[_Node[T]]:
    """Each once."""
    if len(nodes) == 1 and nodes[0].child(REST) is None:
        return nodes
    states = dict.fromkeys(nodes)
    for node in nodes:
        if (rest := node.child(REST)) is not None:
            states[rest] = None
    return list(states)
