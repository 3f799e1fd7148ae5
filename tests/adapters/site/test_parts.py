"""Large bodies: where one goes on, how many may be under way, and what is kept of them."""

import random

import pytest

from adapters.site.codec import FrameError
from adapters.site.frames import Part
from adapters.site.parts import BodiesUnderWay, KeptParts, NoRoom, PartialBody, resume_at
from broker.store import rows
from tests.broker.rig import ENCRYPTED, Rig

MIB = 1 << 20


def in_memory(budget=1000):
    return KeptParts(lambda: budget, lambda: None)


def begun(data, size=100, room=None):
    body = PartialBody(room or in_memory())
    body.add(Part(size, 0, data))
    return body


def test_a_body_goes_on_only_if_its_beginning_and_its_size_are_the_same():
    partial = begun(b"abc", 6).describe()
    assert [resume_at(body, partial) for body in (b"abcdef", b"abXdef", b"abcdefg", b"ab")] == [3, 0, 0, 0]
    assert resume_at(b"abcdef", PartialBody(in_memory()).describe()) == 0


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


def test_without_a_disk_the_oldest_kept_body_makes_way():
    kept = in_memory(200)
    for link in (b"a", b"b", b"c"):
        kept.keep(link, begun(link * 2, 100, kept))
    assert [kept.take(link).length for link in (b"a", b"b", b"c", b"c")] == [0, 2, 2, 0]


def test_one_body_is_kept_however_large_and_however_often():
    kept = in_memory(5)
    body = begun(bytes(500), 1000, kept)
    for _ in range(2):
        kept.keep(b"a", body)
        assert kept.take(b"a") is body


def test_without_a_disk_a_body_that_finds_no_room_is_refused_at_its_first_part_and_a_small_one_is_not():
    kept = in_memory(4 * MIB)
    first = begun(b"a", 3 * MIB, kept)
    with pytest.raises(NoRoom, match="other large messages take all the memory"):
        begun(b"b", MIB, kept)
    small = begun(b"c", 64 << 10, kept)
    first.clear()
    assert kept.used == small.size
    assert begun(b"b", MIB, kept).length == 1


async def test_bodies_that_find_no_room_wait_in_the_store_and_a_start_deletes_what_is_left(tmp_path):
    async with Rig(tmp_path, ENCRYPTED) as rig:
        kept = KeptParts(lambda: MIB, rig.broker.new_scratch)
        data = [random.Random(number).randbytes(700_000) for number in range(3)]
        kept.keep(b"cut", begun(data[0][:300_000], 700_000, kept))
        second, third = [begun(each[:300_000], 700_000, kept) for each in data[1:]]
        bodies = [kept.take(b"cut"), second, third]
        assert ([body.scratch is None for body in bodies], kept.used) == ([False, True, False], 700_000)
        for body, whole in zip(bodies, data, strict=True):
            assert resume_at(whole, body.describe()) == 300_000
            for at in range(300_000, 700_000, 3000):
                body.add(Part(700_000, at, whole[at : at + 3000]))
            await rig.stored()
            await body.load()
            assert body.whole() == whole
        before = len(await rig.rows(rows.SCRATCH))
        third.clear()
        await rig.stored()
        assert 0 < len(await rig.rows(rows.SCRATCH)) < before
        await rig.restart(hard=True)
        await rig.stored()
        assert await rig.rows(rows.SCRATCH) == {}


async def test_a_body_whose_parts_the_store_has_damaged_must_cross_anew(tmp_path):
    async with Rig(tmp_path) as rig:
        body = begun(bytes(100_000), 100_000, KeptParts(lambda: 0, rig.broker.new_scratch))
        await rig.stored()
        damage = dict.fromkeys(await rig.rows(rows.SCRATCH), b"damaged")
        await rig.broker._context.journal.on_store_thread(lambda: rig.store.commit(damage))
        await body.load()
        with pytest.raises(NoRoom, match="must cross anew"):
            body.whole()
        assert body.describe() is None
