import random

import pytest

from broker.model.topics import TopicTrie


def matches(pattern, key):
    if not pattern:
        return not key
    if pattern[0] == b"#":
        return any(matches(pattern[1:], key[start:]) for start in range(len(key) + 1))
    return bool(key) and pattern[0] in (b"*", key[0]) and matches(pattern[1:], key[1:])


def words(name):
    return name.split(b".") if name else []


@pytest.mark.parametrize("seed", range(5))
def test_the_trie_agrees_with_a_naive_matcher(seed):
    chance, trie, patterns, found = random.Random(seed), TopicTrie(), {}, 0

    def name():
        return b".".join(chance.choices([b"a", b"a", b"b", b"", b"*", b"#", b"a#"], k=chance.randrange(6)))

    for item in range(600):
        if patterns and chance.random() < 0.45:
            gone = chance.choice(list(patterns))
            trie.remove(patterns.pop(gone), gone)
        else:
            patterns[item] = name()
            trie.add(patterns[item], item)
        key = name()
        expected = [item for item, pattern in patterns.items() if matches(words(pattern), words(key))]
        assert sorted(trie.match(key)) == expected, key
        found += len(expected)
    assert found > 600


def test_a_pattern_full_of_wildcards_does_not_backtrack():
    trie = TopicTrie()
    trie.add(b"#.a." * 60 + b"b", 1)
    assert trie.match(b"a." * 120 + b"c") == []
    assert trie.match(b"a." * 120 + b"b") == [1]


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [([b"a.*", b"b.c", b"#"], True), ([b"a.#"], True), ([b"a.*", b"a.c"], False), ([b"#.c"], False), ([b"*.c"], False)],
)
def test_the_last_word_counts_only_where_a_pattern_names_one(patterns, expected):
    trie = TopicTrie()
    for pattern in patterns:
        trie.add(pattern, pattern)
    assert trie.ignores_last_word(b"a.b") is expected
