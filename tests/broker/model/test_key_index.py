import random

import pytest

from broker.model.key_index import KeyIndex
from broker.model.topics import TopicTrie


@pytest.mark.parametrize("seed", range(3))
def test_the_index_finds_the_keys_that_a_pattern_matches(seed):
    chance, index, keys, found = random.Random(seed), KeyIndex(), set(), 0

    def name(words):
        start = [b"a"] * chance.choice([0, 0, 0, 15])  # past the words that are indexed
        return b".".join(start + chance.choices(words, k=chance.randrange(5)))

    for _ in range(700):
        key = name([b"a", b"b", b"c", b"", b"*", b"#", b"\0*"])
        if keys and chance.random() < 0.4:
            key = chance.choice([key, *sorted(keys)])
            keys.discard(key)
            index.discard(key)
        else:
            keys.add(key)
            index.add(key)
        if chance.random() < 0.5:
            pattern, trie = chance.choice([b"", b"#."]) + name([b"a", b"b", b"", b"*", b"#", b"\0*"]), TopicTrie()
            trie.add(pattern, True)
            expected = sorted(key for key in keys if trie.match(key))
            assert sorted(index.matching(pattern)) == expected, pattern
            found += len(expected)
    assert found > 500
