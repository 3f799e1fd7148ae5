"""What to ask a NATS server for, given a link's binding keys."""

from collections.abc import Iterable
from itertools import zip_longest
from typing import Final

from adapters.nats.subjects import to_pattern, to_subject
from broker.model.topic_syntax import LITERAL, ONE, REST
from broker.model.topics import TopicTrie, steps_of

EVERYTHING: Final = b">"


class Matcher:
    def __init__(self, keys: Iterable[bytes]) -> None:
        self._trie: TopicTrie[int] = TopicTrie()
        for position, key in enumerate(keys):
            self._trie.add(key, position)

    @classmethod
    def of_subjects(cls, subjects: Iterable[bytes]) -> "Matcher":
        return cls([to_pattern(subject) or b"" for subject in subjects])

    def matches(self, key: bytes) -> bool:
        return bool(self._trie.match(key))

    def first(self, key: bytes) -> int:
        """The position of the first pattern that matches, or -1."""
        return min(self._trie.match(key), default=-1)


def subjects_for(keys: Iterable[bytes]) -> tuple[list[bytes], bool]:
    """Subjects that cover the keys, and whether they match nothing else. NATS has no `#` but at the end."""
    subjects: dict[bytes, None] = {}
    is_exact = True
    for key in keys:
        steps = steps_of(key)
        end = steps.index(REST) if REST in steps else len(steps)
        head = [b"*" if step == ONE else to_subject(step.removeprefix(LITERAL)) for step in steps[:end]]
        is_exact = is_exact and end >= len(steps) - 1
        if end == len(steps):
            found = [head or [to_subject(b"")]]
        elif head[-1:] == [b"*"]:
            found = [[*head[:-1], b">"]]
        else:
            found = [[*head, b">"], head]
        subjects.update({b".".join(tokens): None for tokens in found if tokens})
    return list(subjects) or [EVERYTHING], is_exact


def covers(filter: bytes, subject: bytes) -> bool:
    """Whether the filter matches all that `subject` does. Both may hold wildcards."""
    for ours, theirs in zip_longest(filter.split(b"."), subject.split(b".")):
        if ours == b">" and theirs is not None:
            return True
        if theirs in (None, b">") or ours not in (b"*", theirs):
            return False
    return True


def common_filter(subjects: list[bytes]) -> bytes:
    """The narrowest subject that covers them all: before version 2.10 a consumer has only one."""
    split = [subject.split(b".") for subject in subjects]
    tokens: list[bytes] = []
    for column in zip(*split, strict=False):
        if b">" in column:
            return b".".join([*tokens, b">"])
        tokens.append(column[0] if len(set(column)) == 1 else b"*")
    if any(len(other) > len(tokens) for other in split):
        tokens[-1] = b">"
    return b".".join(tokens)
