"""A session's login: renewing it, its end, its rates, and how many there may be."""

import contextlib

import pytest
from msgspec.structs import replace

from broker.model.errors import Refused
from broker.model.identity import Grants, Identity
from broker.model.message import Message
from broker.model.settings import Binding, QueueSettings, Rate
from broker.queues.subscription import ConsumeOptions
from tests.broker.access.users import TOPICS, listen, refusal, site
from tests.broker.rig import MIB, Collector, Rig

ENOUGH = Grants(read=("jobs",), subscribe=(b"a.#",))


@contextlib.asynccontextmanager
async def consuming():
    async with Rig(None) as rig:
        session = rig.broker.connect(Identity("ann"), "/")
        session.declare_queue("jobs", QueueSettings())
        session.subscribe("jobs", Collector(), ConsumeOptions())
        session.bind(Binding("amq.topic", session.declare_queue("", QueueSettings(exclusive=True)).name, b"a.b"))
        yield session


async def test_the_new_rights_hold_from_then_on():
    async with consuming() as session:
        session.publish(Message("amq.fanout", b"", b""))
        session.renew(Identity("ann", grants=(ENOUGH,)))
        with pytest.raises(Refused, match="write access"):
            session.publish(Message("amq.fanout", b"", b""))


@pytest.mark.parametrize(
    ("who", "cause"),
    [
        (Identity("bob"), "is for user 'bob'"),
        (Identity("ann", vhosts=("other",)), "access to vhost"),
        (Identity("ann", expires_ms=1), "expired"),
        (Identity("ann", grants=(Grants(subscribe=(b"a.#",)),)), "queue 'jobs'"),
        (Identity("ann", grants=(Grants(read=("jobs",), subscribe=(b"b.#",)),)), "`subscribe` patterns"),
    ],
)
async def test_a_login_that_does_not_cover_the_session_is_refused(who, cause):
    async with consuming() as session:
        with pytest.raises(Refused, match=cause):
            session.renew(who)


@pytest.mark.parametrize("is_clock_set", [False, True])
async def test_a_login_ends_when_it_expires_unless_it_was_renewed(is_clock_set):
    async with site() as rig:
        in_an_hour, told = rig.broker.clock.wall() + 3_600_000, []
        brief, renewed, absent = (rig.client("free", expires_ms=in_an_hour) for _ in range(3))
        brief.login.on_expiry = lambda: told.append(brief.is_closed)
        renewed.renew(replace(renewed.identity, expires_ms=in_an_hour + 3_600_000))
        absent.login.detach()
        await rig.publish([1], "jobs")
        await brief.get("jobs", ConsumeOptions())
        await rig.skip(3000)
        assert not told
        if is_clock_set:
            rig.wall_offset = 700
        await rig.skip(1 if is_clock_set else 700)
        await rig.until(lambda: told)
        assert (told, brief.is_closed, renewed.is_closed, absent.is_closed) == ([False], True, False, False)
        assert "expired" in refusal(brief.publish, Message(TOPICS, b"a", b""))
        assert rig.depth("jobs") == 1


async def test_the_publishers_of_one_user_share_its_rate_and_lose_nothing():
    async with site() as rig:
        sessions, pauses = [rig.client("free", publish_rate=Rate(10)) for _ in range(2)], []
        for session in sessions:
            session.login.on_excess = pauses.append
        for number in range(16):
            sessions[number % 2].publish(Message("", b"jobs", b""))
        assert pauses and 0 < pauses[-1] <= 0.7
        assert rig.depth("jobs") == 16


async def test_what_waits_for_a_slow_at_most_once_subscriber_is_bounded_and_keeps_its_order():
    async with site() as rig:
        heard = listen(rig.client("free", delivery_rate=Rate(1)), b"#")
        for number in range(20):
            rig.session.publish(Message(TOPICS, b"%d" % number, bytes(MIB)))
        dropped = rig.broker.drops.by_cause["slow subscriber"]
        assert dropped >= 20 - 16 - len(heard) > 0
        await rig.until(lambda: len(heard) == 20 - dropped, 1)
        assert [int(message.key) for message in heard] == list(range(20 - dropped))


async def test_only_clients_that_are_connected_count_toward_the_limit():
    async with site() as rig:
        rig.broker.set_limits(replace(rig.limits, connections=2))
        first, second = rig.client("free"), rig.link("wide")
        assert "limit of 2 connections" in refusal(rig.client, "free")
        first.login.detach()
        second.close()
        assert [bool(refusal(rig.client, "free")) for _ in range(3)] == [False, False, True]
