"""Readers of a stream, and the rights that they need."""

import pytest

from broker.model.errors import Reason, Refused
from broker.model.identity import Grants, Identity
from broker.model.settings import Rate
from broker.model.stream_settings import MISSED, ReaderInfo, Start, StartAt, StreamSettings
from broker.queues.subscription import CancelReason
from tests.broker.rig import Collector, message
from tests.broker.streams.rig import span

FIRST = Start(StartAt.FIRST)


async def test_a_reader_goes_as_far_as_its_credit_and_its_lag_shows(rig):
    async with rig:
        rig.make(max_length=50)
        await rig.fill(1, 20)
        slow, live = Collector(), Collector()
        reader = rig.session.streams.read("s", FIRST, slow, "test", "slow", credit=5)
        rig.session.streams.read("s", Start(), live, "test", "tail")
        await rig.until(lambda: slow.entries)
        await rig.fill(21, 60)
        await rig.until(lambda: live.numbers == span(21, 60))
        assert slow.numbers == span(1, 5)
        assert rig.stream.info().readers == [ReaderInfo("slow", "test", 6, 50), ReaderInfo("tail", "test", 61, 0)]
        reader.pause()
        reader.grant(3)
        await rig.stored()
        assert slow.numbers == span(1, 5)
        reader.resume()
        await rig.until(lambda: slow.numbers == [*span(1, 5), 11, 12, 13])
        assert reader.missed == rig.broker.drops.by_cause[MISSED] == 5


async def test_a_reader_ends_with_its_session_or_its_stream(rig):
    async with rig:
        rig.make()
        other, staying = rig.broker.connect_site("/"), Collector()
        other.streams.read("s", FIRST, Collector(), "test")
        rig.session.streams.read("s", FIRST, staying, "test")
        other.close()
        assert len(rig.stream.info().readers) == 1
        rig.session.streams.delete("s")
        await rig.until(lambda: getattr(staying, "why", None) is CancelReason.QUEUE_DELETED)


async def test_each_call_needs_its_right_and_a_reader_keeps_to_its_users_rate(rig):
    def user(rate=None, **grants):
        return Identity("u", may_monitor=False, grants=(Grants(**grants),), delivery_rate=rate)

    async with rig:
        rig.make()
        rig.session.streams.declare("hidden", StreamSettings())
        await rig.fill(1, 30)
        reading = rig.broker.connect(user(Rate(10), read=("s",)), "/")
        writing = rig.broker.connect(user(write=("s",)), "/").streams
        assert [stream.name for stream in writing.all()] == ["s"]
        assert writing.append("s", message(31, "s")).sequence == 31

        async def is_denied(call, *arguments):
            with pytest.raises(Refused) as refusal:
                await call(*arguments)
            return refusal.value.reason is Reason.DENIED

        streams = reading.streams
        assert await is_denied(writing.open, "s")
        assert await is_denied(streams.find, "hidden")
        assert await is_denied(streams.append, "s", message(0))
        assert await is_denied(streams.remove, "s", 1)
        assert await is_denied(streams.update, "s", StreamSettings(max_length=1))
        assert await is_denied(streams.declare, "new", StreamSettings())
        assert await is_denied(streams.purge, "s")
        assert await is_denied(streams.delete, "s")
        seen = Collector()
        streams.read("s", FIRST, seen, "test")
        began = rig.broker.clock.now()
        await rig.until(lambda: seen.numbers == span(1, 31), step=0.2)
        assert rig.broker.clock.now() - began >= 2000
        with pytest.raises(Refused, match="read access"):
            reading.renew(user(write=("s",)))
