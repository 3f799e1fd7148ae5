"""Those who follow a stream, indexed so that a commit costs something only for the ones that it concerns."""

from collections.abc import Sequence
from typing import Protocol

from broker.model.topics import TopicTrie, steps_of
from broker.runtime.agenda import Agenda
from broker.streams.log import Log


class Follower(Protocol):
    """None of these calls may add to the stream or remove from it."""

    def arrived(self, sequences: list[int]) -> None:
        """These match its patterns, and have just been committed. They are in order."""

    def removed(self, has_holes: bool) -> None:
        """The stream now begins past what it `needs`, which it must say anew, or has lost messages from its midst."""


class Followers:
    """One stream's followers, by their patterns and by the oldest message that each needs."""

    def __init__(self, log: Log) -> None:
        self.keys: list[bytes] = []  # of the messages that wait for their commit
        self._log = log
        self._patterns: dict[Follower, set[bytes]] = {}
        self._by_pattern: TopicTrie[Follower] = TopicTrie()
        self._by_need: Agenda[Follower] = Agenda()

    def add(self, follower: Follower, patterns: Sequence[bytes]) -> None:
        """Or change its patterns. Without any it is told of no arrival."""
        self.discard(follower)
        self._patterns[follower] = {b".".join(steps_of(pattern)) for pattern in patterns}
        for pattern in self._patterns[follower]:
            self._by_pattern.add(pattern, follower)

    def discard(self, follower: Follower) -> None:
        self._by_need.discard(follower)
        for pattern in self._patterns.pop(follower, ()):
            self._by_pattern.remove(pattern, follower)

    def needs(self, follower: Follower, sequence: int) -> None:
        self._by_need.add(follower, sequence)

    def committed(self) -> None:
        log = self._log
        count = len(self.keys) - (log.last - log.committed)
        keys, self.keys = self.keys[:count], self.keys[count:]
        has_holes, log.has_new_holes = log.has_new_holes, False
        if not self._patterns:
            return
        if not self._by_pattern.is_empty():
            for follower, sequences in self._sorted_out(keys, log.committed + 1 - count).items():
                follower.arrived(sequences)
        overtaken = self._by_need.take_before(log.first)
        for follower in list(self._patterns) if has_holes else overtaken:
            follower.removed(has_holes)

    def _sorted_out(self, keys: list[bytes], first: int) -> dict[Follower, list[int]]:
        by_key: dict[bytes, list[int]] = {}
        for at, key in enumerate(keys):
            if key in by_key:
                by_key[key].append(first + at)
            else:
                by_key[key] = [first + at]
        found: dict[Follower, list[int]] = {}
        for key, sequences in by_key.items():
            for follower in dict.fromkeys(self._by_pattern.match(key)):
                found.setdefault(follower, []).extend(sequences)
        for sequences in found.values():
            sequences.sort()
        return found
