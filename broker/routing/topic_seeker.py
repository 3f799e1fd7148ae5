"""Finding the keys that match topic patterns among keys in order, without looking at most of the others."""

from collections.abc import Sequence
from heapq import heappop, heapreplace
from typing import Final

from broker.model.topic_syntax import LITERAL, ONE, REST
from broker.model.topics import TopicTrie, steps_of, words_of

_DOT: Final = b"."
_PAST_DOT: Final = b"/"  # the byte after it
_LITERALS: Final = {LITERAL + ONE: ONE, LITERAL + REST: REST}
_EFFORT_OF_A_PATTERN: Final = 2


class _Pattern:
    def __init__(self, pattern: bytes) -> None:
        steps = steps_of(pattern)
        fixed = steps.index(REST) if REST in steps else len(steps)
        # The words before the first `#`, with None for any word.
        self._head = [None if step == ONE else _LITERALS.get(step, step) for step in steps[:fixed]]
        self._is_open = fixed < len(steps)
        self._whole: TopicTrie[bool] | None = None  # for one that goes on after a `#`
        self.steps_after_rest = max(len(steps) - fixed - 1, 0)
        if self.steps_after_rest:
            self._whole = TopicTrie()
            self._whole.add(pattern, True)
        # If the pattern is words and then `#`, what every longer key that it matches begins with.
        self.prefix: bytes | None = None
        if self._is_open and self._whole is None and None not in self._head:
            self.prefix = b"".join(word + _DOT for word in self._head if word is not None)
        self.lowest = _DOT.join(word or b"" for word in self._head[: [*self._head, None].index(None)])

    def seek(self, key: bytes) -> bytes | None:
        words, head = words_of(key), self._head
        for depth, (word, wanted) in enumerate(zip(words, head, strict=False)):
            if wanted is not None and word != wanted:
                target = _DOT.join([*words[:depth], wanted])
                # Between a word and the keys below it lie longer words that go on with a byte lower than the dot.
                for candidate in (target, target + _DOT):
                    if key < candidate:
                        return candidate
                return _past(words[:depth])
        if len(words) > len(head) and not self._is_open:
            return _past(words[: len(head)])
        is_match = len(words) >= len(head) and (self._whole is None or self._whole.match(key))
        return key if is_match else key + b"\0"


def _past(words: list[bytes]) -> bytes | None:
    """Past all keys that have these words and more."""
    return _DOT.join(words) + _PAST_DOT if words else None


class TopicSeeker:
    """For `Index.walk`. After `rewind`, it must be asked about keys in rising order."""

    def __init__(self, patterns: Sequence[bytes]) -> None:
        self.effort = 0
        self._patterns = [_Pattern(pattern) for pattern in patterns]
        self._start = sorted((pattern.lowest, number) for number, pattern in enumerate(self._patterns))
        self._next: list[tuple[bytes, int]] = []  # a heap of the lowest key that each pattern may yet match
        self._prefix: bytes | None = None  # of the pattern that matched last

    def rewind(self, start: bytes) -> bytes:
        """Returns the key to begin at."""
        self._next = self._start.copy()
        return max(start, self._start[0][0]) if self._start else start

    def seek(self, key: bytes) -> bytes | None:
        if self._prefix is not None and key.startswith(self._prefix):
            return key
        waiting = self._next
        while waiting and waiting[0][0] <= key:
            number = waiting[0][1]
            pattern = self._patterns[number]
            self.effort += _EFFORT_OF_A_PATTERN + pattern.steps_after_rest * (key.count(_DOT) + 1)
            target = pattern.seek(key)
            if target == key:
                self._prefix = pattern.prefix
                return key
            if target is None:
                heappop(waiting)
            else:
                heapreplace(waiting, (target, number))
        return waiting[0][0] if waiting else None
