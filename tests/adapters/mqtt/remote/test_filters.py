"""Joining topic filters, so that no topic matches two."""

import itertools

from paho.mqtt.client import topic_matches_sub

from adapters.mqtt.remote.subscriptions import disjoint, matches

PLAIN = ["/".join(levels) for n in (1, 2) for levels in itertools.product("ab+", repeat=n)]
FILTERS = [*PLAIN, "#", "a/#", "+/#", "a/b/#", "$s/#", "$s/a"]
TOPICS = ["/".join(levels) for n in (1, 2, 3) for levels in itertools.product(["a", "b", "c", "$s"], repeat=n)]
MATCHED = {text: {topic for topic in TOPICS if topic_matches_sub(text, topic)} for text in FILTERS}


def matched(text):
    text = text.decode()
    if text not in MATCHED:
        MATCHED[text] = {topic for topic in TOPICS if topic_matches_sub(text, topic)}
    return MATCHED[text]


def test_joined_filters_cover_their_parts_and_share_no_topic():
    for filters in itertools.permutations([text.encode() for text in FILTERS], 3):
        joined = disjoint(filters)
        assert sorted(part for parts in joined.values() for part in parts) == sorted(filters)
        assert all(matched(part) <= matched(cover) for cover, parts in joined.items() for part in parts), filters
        assert not any(matched(a) & matched(b) for a, b in itertools.combinations(joined, 2)), filters
        if not any(matched(a) & matched(b) for a, b in itertools.combinations(filters, 2)):
            assert list(joined) == list(filters)


def test_a_filter_matches_what_paho_says_it_does():
    for text in FILTERS:
        assert {topic for topic in TOPICS if matches(text.encode(), topic.encode())} == MATCHED[text], text


def test_shared_filters_and_those_whose_cover_is_refused_stay_apart():
    assert list(disjoint([b"a/+", b"+/b"])) == [b"+/+"]
    assert list(disjoint([b"a/+", b"+/b"], {b"+/+"})) == [b"a/+", b"+/b"]
    assert len(disjoint([b"$share/g/a/#", b"$share/g/a/b", b"a/b"])) == 3
