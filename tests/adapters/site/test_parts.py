"""Large bodies: where one goes on, how many may be under way, and what is kept of them."""

import pytest

from adapters.site.codec import FrameError
from adapters.site.frames import Part
from adapters.site.parts import BodiesUnderWay, KeptParts, PartialBody, resume_at

MIB = 1 << 20


def begun(data, size=100):
    body = PartialBody()
    body.add(Part(size, 0, data))
    return body


def test_a_body_goes_on_only_if_its_beginning_and_its_size_are_the_same():
    partial = begun(b"abc", 6).describe()
    assert [resume_at(body, partial) for body in (b"abcdef", b"abXdef", b"abcdefg", b"ab")] == [3, 0, 0, 0]
    assert resume_at(b"abcdef", PartialBody().describe()) == 0


def test_a_first_part_begins_anew():
    body = begun(b"old")
    for part in (Part(4, 0, b"ab"), Part(4, 2, b"cd")):
        body.add(part)
    assert body.whole() == b"abcd"


@pytest.mark.parametrize("part", [Part(4, 1, b"b"), Part(4, 3, b"d"), Part(5, 2, b"c"), Part(4, 2, b"cde")])
def test_a_part_out_of_place_changes_nothing(part):
    body = begun(b"ab", 4)
    with pytest.raises(FrameError, match="out of place"):
        body.add(part)
    with pytest.raises(FrameError, match="lacks some of its parts"):
        body.whole()
    assert body.describe() == begun(b"ab", 4).describe()


def test_a_body_waits_for_room_and_is_woken_once():
    bodies, woken = BodiesUnderWay(), []
    assert bodies.begin("a", 20 * MIB) and bodies.begin("b", 12 * MIB)
    assert not bodies.begin("c", MIB, lambda: woken.append("c"))
    assert bodies.begin("small", 64 << 10)
    bodies.end("small")
    assert woken == []
    bodies.end("a")
    bodies.end("b")
    assert woken == ["c"] and bodies.begin("c", MIB)


def test_a_body_of_any_size_may_cross_alone():
    bodies = BodiesUnderWay()
    assert bodies.begin("a", 1000 * MIB) and bodies.begin("a", 900 * MIB)
    assert not bodies.begin("b", MIB)


def test_a_receiver_has_room_for_bodies_that_the_sender_has_given_up():
    bodies = BodiesUnderWay(slack=4)
    assert [bodies.begin(link, 1000 * MIB) for link in range(5)] == [True] * 4 + [False]


def test_the_oldest_kept_body_goes_when_the_budget_is_spent():
    kept = KeptParts(lambda: 5)
    for link in (b"a", b"b", b"c"):
        kept.keep(link, begun(link * 2))
    assert [kept.take(link).data for link in (b"a", b"b", b"c", b"c")] == [b"", b"bb", b"cc", b""]


def test_one_body_is_kept_however_large_and_however_often():
    kept, body = KeptParts(lambda: 5), begun(bytes(50))
    for _ in range(2):
        kept.keep(b"a", body)
        assert kept.take(b"a") is body


def test_bodies_that_links_take_back_and_leave_unfinished_stay_within_the_budget():
    kept, held = KeptParts(lambda: 5), []
    for link in (b"a", b"b", b"c", b"d"):
        kept.keep(link, begun(link * 2))
        held.append(kept.take(link))
    assert [body.data for body in held] == [b"aa", b"bb", b"", b""]
    del held[0]
    kept.keep(b"e", begun(b"ee"))
    assert kept.take(b"e").data == b"ee"
