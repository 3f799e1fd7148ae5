"""Of the bindings that do not match a message, the one that comes nearest, and what is wrong."""

from collections.abc import Iterable, Mapping, Sequence
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from broker.model.header_match import headers_match
from broker.model.message import Message
from broker.model.properties import properties_of
from broker.model.topic_syntax import ONE, REST, swap_separators
from broker.model.topics import TopicTrie, steps_of, words_of
from gateway.cli.explain.steps import text_of


class MissedBinding(NamedTuple):
    """A binding, or a link's pattern, that did not match."""

    owner: str
    key: bytes = b""
    is_pattern: bool = True
    headers: Mapping[str, Any] | None = None


def matches(pattern: bytes, key: bytes) -> bool:
    trie: TopicTrie[bytes] = TopicTrie()
    trie.add(pattern, pattern)
    return bool(trie.match(key))


def show_headers(wanted: Mapping[str, Any]) -> str:
    pairs = ", ".join(f"{name}={value}" for name, value in wanted.items() if name != "x-match")
    return f"{wanted.get('x-match', 'all')} of {pairs}" if pairs else "any headers"


def nearest(candidates: Iterable[MissedBinding], message: Message) -> str | None:
    headers = properties_of(message).headers
    judged = [
        _by_key(each, message.key) if each.headers is None else _by_headers(each.owner, each.headers, headers)
        for each in candidates
    ]
    return max(judged, key=lambda pair: pair[0])[1] if judged else None


def _by_headers(owner: str, wanted: Mapping[str, Any], headers: dict[str, Any]) -> tuple[float, str]:
    names = [name for name in wanted if name != "x-match"]
    wrong = [name for name in names if not headers_match({name: wanted[name]}, headers)]
    faults = " and ".join(f"{name} is {headers.get(name, 'missing')}" for name in wrong)
    return len(names) - len(wrong) - len(wrong) / 100, f"{owner} wants {show_headers(wanted)}, but {faults}"


def _by_key(candidate: MissedBinding, key: bytes) -> tuple[float, str]:
    wanted = candidate.key
    said = f"{candidate.owner} wants {text_of(wanted) or 'the empty key'}, but"
    fits = matches if candidate.is_pattern else bytes.__eq__
    if fits(wanted.lower(), key.lower()):
        return 1003, f"{said} the letter case differs"
    if fits(wanted, swap_separators(key)) or fits(wanted.replace(b"/", b"."), key.replace(b"/", b".")):
        return 1002, f"{said} the separators differ: a topic has / between its levels, and a key or subject has ."
    if not candidate.is_pattern and matches(wanted, key):
        return 1001, f"{said} a direct exchange has no wildcards"
    steps, words = steps_of(wanted) if candidate.is_pattern else words_of(wanted), words_of(key)
    likeness = SequenceMatcher(None, wanted, key[:255]).ratio()
    agreed = sum(step == word for step, word in zip(steps, words, strict=False))
    return agreed + 2 * likeness, f"{said} {_difference(steps, words, candidate.is_pattern)}"


def _difference(steps: Sequence[bytes], words: Sequence[bytes], is_pattern: bool) -> str:
    for level, (step, word) in enumerate(zip(steps, words, strict=False), start=1):
        if is_pattern and step == REST:
            return f"the key has nothing that fits {text_of(b'.'.join(steps[level:]))} after the #"
        if step != word and not (is_pattern and step == ONE):
            return f"level {level} is {text_of(word) or 'empty'}, not {text_of(step) or 'empty'}"
    return f"the key has too {'many' if len(words) > len(steps) else 'few'} levels"
