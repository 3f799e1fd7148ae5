"""A set of keys in which those that match a topic pattern are found without looking at the others."""

from collections.abc import Iterable
from typing import Final

from broker.model.topic_syntax import LITERAL, ONE, REST
from broker.model.topics import TopicTrie, steps_of, words_of

_INDEXED_WORDS: Final = 16
_WORD_BYTES: Final = 80


def index_cost(key: bytes) -> int:
    """Roughly the bytes that this key may take in an index."""
    return len(key) + _WORD_BYTES * min(key.count(b".") + 2, _INDEXED_WORDS)


def is_plain(pattern: bytes) -> bool:
    """True only if it matches no key but the one that is spelt the same."""
    return ONE not in pattern and REST not in pattern


class KeyIndex:
    """Keys by each word and its position, and by their number of words.

    A key is indexed at the next search, so that adding costs little where nobody searches.
    """

    def __init__(self, keys: Iterable[bytes] = ()) -> None:
        self._new: set[bytes] = set(keys)
        # For each position. Most words there are one key's alone, and a set would take three times the room.
        self._by_word: list[dict[bytes, bytes | set[bytes]]] = []
        self._by_length: dict[int, set[bytes]] = {}

    def add(self, key: bytes) -> None:
        self._new.add(key)

    def discard(self, key: bytes) -> None:
        self._new.discard(key)
        words = words_of(key)
        keys = self._by_length.get(len(words))
        if keys is None or key not in keys:
            return
        keys.remove(key)
        if not keys:
            del self._by_length[len(words)]
        for position, word in enumerate(words[:_INDEXED_WORDS]):
            found = self._by_word[position][word]
            if isinstance(found, set) and len(found) > 1:
                found.remove(key)
            else:
                del self._by_word[position][word]

    def matching(self, pattern: bytes) -> list[bytes]:
        while self._new:
            self._index(self._new.pop())
        conditions = sorted(self._conditions(steps_of(pattern)), key=_size)
        candidates = conditions[0]
        for condition in conditions[1:]:
            candidates = [keys & others for keys in candidates if keys for others in condition]
        if not any(candidates):
            return []
        trie: TopicTrie[bool] = TopicTrie()
        trie.add(pattern, True)
        return [key for key in set().union(*candidates) if trie.match(key)]

    def _index(self, key: bytes) -> None:
        words = words_of(key)
        self._by_length.setdefault(len(words), set()).add(key)
        for position, word in enumerate(words[:_INDEXED_WORDS]):
            if position == len(self._by_word):
                self._by_word.append({})
            found = self._by_word[position].setdefault(word, key)
            if isinstance(found, set):
                found.add(key)
            elif found != key:
                self._by_word[position][word] = {found, key}

    def _conditions(self, steps: list[bytes]) -> list[list[set[bytes]]]:
        """A key that matches is in one of the sets of each."""
        fixed = steps.index(REST) if REST in steps else len(steps)
        fewest = len(steps) - steps.count(REST)
        lengths = [length for length in self._by_length if length == fewest or (length > fewest and fixed < len(steps))]
        conditions = [[self._by_length[length] for length in lengths]]
        for position, step in enumerate(steps[: min(fixed, _INDEXED_WORDS)]):
            if step != ONE:
                conditions.append(self._with_word(step, [position]))
        # A word after a `#` may stand anywhere, also past those that are indexed. The rarest of them will do.
        long = [self._by_length[length] for length in lengths if length > _INDEXED_WORDS]
        anywhere = list(range(fixed, len(self._by_word)))
        if floating := [self._with_word(step, anywhere) for step in steps[fixed:] if step not in (ONE, REST)]:
            conditions.append(min(floating, key=_size) + long)
        return conditions

    def _with_word(self, step: bytes, positions: list[int]) -> list[set[bytes]]:
        words = [step, step[1:]] if step in (LITERAL + ONE, LITERAL + REST) else [step]
        found = [self._by_word[at].get(word) for at in positions if at < len(self._by_word) for word in words]
        return [keys if isinstance(keys, set) else {keys} for keys in found if keys is not None]


def _size(condition: list[set[bytes]]) -> int:
    return sum([len(keys) for keys in condition])
