"""The last value of each key on amq.topic."""

from broker.model.message import Message
from broker.model.settings import TOPIC_EXCHANGE, Limits
from broker.routing.publish import PublishResult
from tests.broker.rig import MIB, Rig


def retain(rig, key, body, **fields):
    return rig.session.publish(Message(TOPIC_EXCHANGE, key, body, retain=True, **fields))


def values(rig, pattern=b"#"):
    return {each.key: each.body for each in rig.session.retained(pattern)}


async def test_the_last_value_outlasts_a_crash_and_an_empty_body_clears_it():
    async with Rig(None) as rig:
        for key, body in ((b"a", b"1"), (b"a.b", b"2"), (b"a.b", b"3"), (b"a.c", b"4"), (b"a.c", b""), (b"d.b", b"5")):
            retain(rig, key, body)
        await rig.stored()
        await rig.restart(hard=True)
        assert values(rig, b"a.#") == {b"a": b"1", b"a.b": b"3"}
        assert values(rig, b"*.b") == {b"a.b": b"3", b"d.b": b"5"}


async def test_a_value_is_given_with_what_is_left_of_its_time():
    async with Rig(None) as rig:
        retain(rig, b"a", b"1", ttl_ms=100_000)
        await rig.skip(60)
        assert 0 < rig.session.retained(b"a")[0].ttl_ms <= 40_000
        await rig.skip(60)
        assert (values(rig), rig.broker.backpressure.retained) == ({}, 0)


async def test_a_lower_version_does_not_replace_a_higher():
    async with Rig(None) as rig:
        for body, version in ((b"first", (5, "b")), (b"older", (4, "z")), (b"loses the tie", (5, "a"))):
            retain(rig, b"k", body, version=version)
        assert values(rig) == {b"k": b"first"}
        retain(rig, b"k", b"published here")
        assert values(rig) == {b"k": b"published here"}


async def test_when_their_room_is_full_a_new_key_is_refused_and_the_old_ones_can_change():
    rig = Rig(None)
    rig.limits = Limits(memory=64 * MIB, disk_free=0)  # 4 MiB of it are for retained messages
    async with rig:
        results = [retain(rig, b"%d" % number, bytes(MIB)) for number in range(4)]
        assert results == [PublishResult.ROUTED] * 3 + [PublishResult.REFUSED]
        for key, body in ((b"0", b"x" * MIB), (b"1", b""), (b"3", bytes(MIB))):
            assert retain(rig, key, body) is PublishResult.ROUTED
        assert sorted(values(rig)) == [b"0", b"2", b"3"]
