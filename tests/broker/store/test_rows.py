from broker.store.rows import RowCache


def test_the_cache_keeps_to_its_room_and_lets_go_of_what_was_used_longest_ago():
    cache = RowCache(10)
    for number, value in ((1, "a"), (2, "b"), (2, "c")):
        cache.put(number, value, 5)
    assert (cache.get(2), cache.get(1)) == ("c", "a")
    cache.put(3, "d", 5)
    assert [cache.get(number) for number in (1, 2, 3)] == ["a", None, "d"]
    cache.put(4, "too large", 11)
    assert [cache.get(number) for number in (1, 3, 4)] == [None] * 3
