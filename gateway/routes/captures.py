"""What the wildcards of a pattern matched in a key."""

from broker.model.topic_syntax import LITERAL, ONE, REST, TopicSyntax, respell, wildcards
from gateway.routes.model import Pattern


def count_wildcards(pattern: Pattern) -> int:
    marks = wildcards(pattern.syntax)
    return sum(word in marks for word in respell(pattern.text.encode(), pattern.syntax).split(b"."))


class Matcher:
    """Finds what each wildcard of one pattern matched. An earlier `#` takes as few words as it can."""

    __slots__ = ("_ends_in_more", "_runs")

    def __init__(self, pattern: Pattern) -> None:
        # The stretches between `#`s, with None for `*`. Each has a fixed length, so taking its first fit is never
        # wrong and nothing is tried twice.
        self._runs: list[list[bytes | None]] = [[]]
        for word in pattern.binding_key.split(b"."):
            if word == REST:
                self._runs.append([])
            else:
                self._runs[-1].append(None if word == ONE else word.removeprefix(LITERAL))
        # `>` is bound as `*.#` but is one wildcard.
        self._ends_in_more = pattern.syntax is TopicSyntax.SUBJECT and len(self._runs) > 1

    def captures(self, words: list[bytes]) -> list[bytes | None] | None:
        """One item per wildcard, None for a `#` that matched no word. None if the key does not match."""
        runs = self._runs
        if not _fits(runs[0], words, 0):
            return None
        found: list[bytes | None] = [word for word, wanted in zip(words, runs[0], strict=False) if wanted is None]
        position = len(runs[0])
        last = len(runs) - 1
        for index in range(1, last + 1):
            run = runs[index]
            latest = len(words) - len(run)
            start = max(position, latest) if index == last else position
            while start <= latest and not _fits(run, words, start):
                start += 1
            if start > latest:
                return None
            found.append(b".".join(words[position:start]) if start > position else None)
            for offset, wanted in enumerate(run):
                if wanted is None:
                    found.append(words[start + offset])
            position = start + len(run)
        if position != len(words):
            return None
        if self._ends_in_more:
            found[-2:] = [b".".join(words[len(runs[0]) - 1 :])]
        return found


def _fits(run: list[bytes | None], words: list[bytes], start: int) -> bool:
    if start + len(run) > len(words):
        return False
    for wanted in run:
        if wanted is not None and wanted != words[start]:
            return False
        start += 1
    return True
