"""The seen-set and the algebra of patterns, against models too plain to be wrong."""

import random
from functools import cache
from itertools import product

import pytest
from msgspec import msgpack

from broker.federation import seen
from broker.federation.seen import FORGOTTEN, UNSEEN, SeenSet
from broker.model.federation import TOPIC, narrowed
from broker.model.topics import covers, overlap, steps_of
from tests.simulation.topologies import matches

PATTERNS = [".".join(words).encode() for length in range(4) for words in product("ab*#", repeat=length)]
# Two patterns of three words that share any key share one of these.
KEYS = [list(words) for length in range(6) for words in product("abc", repeat=length)]
SERIALS = range(120)


@cache
def keys_of(pattern):
    words = pattern.decode().split(".") if pattern else []
    return frozenset(number for number, key in enumerate(KEYS) if matches(words, key))


def test_patterns_overlap_exactly_if_a_key_matches_both():
    for left, right in product(PATTERNS, repeat=2):
        assert overlap(steps_of(left), steps_of(right)) == bool(keys_of(left) & keys_of(right)), (left, right)


def test_a_pattern_covers_only_those_whose_keys_it_all_matches():
    for wide, narrow in product(PATTERNS, repeat=2):
        is_superset = keys_of(narrow) <= keys_of(wide)
        if covers(steps_of(wide), steps_of(narrow)):
            assert is_superset, (wide, narrow)
        elif b"#" not in narrow or wide in (narrow, b"#"):  # otherwise it may err on the safe side
            assert not is_superset, (wide, narrow)


def test_narrowing_keeps_all_that_is_wanted_within_the_patterns_and_adds_nothing():
    chance, narrower = random.Random(0), 0
    for wanted in PATTERNS * 30:
        patterns = chance.sample(PATTERNS, chance.randint(1, 3))
        within = keys_of(wanted) & frozenset().union(*map(keys_of, patterns))
        selected = frozenset().union(*(keys_of(part[1:]) for part in narrowed(TOPIC + wanted, patterns)))
        assert within <= selected <= keys_of(wanted), (wanted, patterns)
        assert bool(selected) == bool(within), (wanted, patterns)
        narrower += bool(selected) and selected < keys_of(wanted)
    assert narrower > 100


class Records:
    def __init__(self):
        self.stored, self._changed = {}, {}

    def put(self, kind, key, value):
        self.put_later(kind, key, lambda: value)

    def put_later(self, kind, key, encode):
        self._changed[key] = encode

    def commit(self):
        values = self.stored | {key: encode() for key, encode in self._changed.items()}
        self.stored, self._changed = {key: value for key, value in values.items() if value is not None}, {}

    def restored(self, chance):
        restored = SeenSet(self, "/", "x")
        for key in chance.sample(list(self.stored), len(self.stored)):
            restored.restore(*msgpack.decode(key)[2:], self.stored[key])
        return restored


@pytest.mark.parametrize("capacity", [12, 1000])
@pytest.mark.parametrize("seed", range(4))
def test_the_seen_set_agrees_with_a_dictionary(seed, capacity, monkeypatch):
    monkeypatch.setattr(seen, "MAX_RUNS", capacity)
    monkeypatch.setattr(seen, "_RUNS_PER_CHUNK", 4)
    chance, records, model = random.Random(seed), Records(), {}
    seen_set, floors = SeenSet(records, "/", "x"), {"a": 0, "b": 0}
    for step in range(300):
        store, hops = chance.choice("ab"), chance.choice([1, 2, 2, 2, 3])
        serial = min(max(step // 3 + chance.randint(-12, 12), 0), SERIALS[-1])
        seen_set.add(store, serial, hops)
        model[store, serial] = min(hops, model.get((store, serial), hops))
        if chance.random() < 0.3:
            records.commit()
            if chance.random() < 0.3:
                runs, seen_set = seen_set.runs, records.restored(chance)
                assert seen_set.runs == runs
        answers = [seen_set.hops_of(store, serial) for serial in SERIALS]
        floor = answers.count(FORGOTTEN)
        assert answers[floor:] == [model.get((store, serial), UNSEEN) for serial in SERIALS[floor:]]
        assert floor >= floors[store]
        assert seen_set.runs <= capacity + 2 * 4
        floors[store] = floor
    assert all(floors.values()) if capacity == 12 else not any(floors.values())


def test_serials_in_order_take_one_run():
    seen_set = SeenSet(Records(), "/", "x")
    for serial in range(1000):
        seen_set.add("a", serial, 1)
    assert seen_set.runs == 1


def test_past_its_limit_of_origins_the_seen_set_forgets_the_first(monkeypatch):
    monkeypatch.setattr(seen, "MAX_ORIGINS", 2)
    records = Records()
    seen_set = SeenSet(records, "/", "x")
    for store in "abc":
        seen_set.add(store, 7, 1)
    records.commit()
    assert [seen_set.hops_of(store, 7) for store in "abc"] == [UNSEEN, 1, 1]
    assert len(records.stored) == seen_set.runs == 2
