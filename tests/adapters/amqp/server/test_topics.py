"""The topic index against a plain reading of the rules."""

import random
from functools import cache

import pytest

from broker.model.message import Message
from broker.model.settings import Binding, ExchangeSettings, ExchangeType
from broker.model.topics import TopicTrie
from broker.routing.exchange import Edge, Exchange


@cache
def matches(pattern, key):
    if not pattern:
        return not key
    if pattern[0] == "#":
        return matches(pattern[1:], key) or (bool(key) and matches(pattern, key[1:]))
    return bool(key) and pattern[0] in ("*", key[0]) and matches(pattern[1:], key[1:])


def check(trie, patterns, key):
    expected = [number for number, pattern in patterns.items() if matches(pattern, key)]
    assert sorted(trie.match(".".join(key).encode())) == expected, key
    matches.cache_clear()
    return len(expected)


def index(patterns):
    trie = TopicTrie()
    for number, pattern in patterns.items():
        trie.add(".".join(pattern).encode(), number)
    return trie


def test_patterns_full_of_wildcards_as_they_come_and_go():
    rng = random.Random(1)
    patterns = {number: tuple(rng.choices("ab*##", k=rng.randrange(9))) for number in range(400)}
    trie = index(patterns)
    while patterns:
        for _ in range(15):
            check(trie, patterns, tuple(rng.choices("abc*#", k=rng.randrange(8))))
        for number in rng.sample(sorted(patterns), 100):
            trie.remove(".".join(patterns.pop(number)).encode(), number)
    assert trie.match(b"a") == []


def test_a_hundred_thousand_bindings():
    rng = random.Random(2)
    words = [f"w{number}" for number in range(20)]
    patterns = {n: tuple(rng.choices([*words, "*", "#", "#"], k=rng.randint(2, 6))) for n in range(100_000)}
    trie = index(patterns)
    assert all(check(trie, patterns, tuple(rng.choices(words, k=length))) for length in (2, 5))


def test_a_pattern_that_would_take_backtracking_for_ever(own):
    exchange = own.exchange("topic")
    queue = own.bound_queue(exchange, "#.a." * 60 + "#.b")
    own.publish("a." * 126 + "c", b"no", exchange=exchange)
    own.publish("a." * 126 + "b", b"yes", exchange=exchange)
    assert own.drain(queue) == [b"yes"]


@pytest.mark.parametrize("kind", ExchangeType)
def test_a_links_binding_matches_everything_or_by_topic_on_any_exchange(kind):
    exchange = Exchange("x", ExchangeSettings(kind))
    every = Edge(Binding("x", "q", b"other", every=True), exchange)
    by_topic = Edge(Binding("x", "q", b"a.*", by_topic=True), exchange)
    exchange.add(every)
    exchange.add(by_topic)
    assert [exchange.match(Message("x", key, b"")) for key in (b"a.b", b"b")] == [[every, by_topic], [every]]
    exchange.remove(every)
    exchange.remove(by_topic)
    assert exchange.match(Message("x", b"a.b", b"")) == []
