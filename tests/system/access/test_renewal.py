"""A newer login for a live session. Only a token can name another user or other rights, so these use the core."""

import contextlib

import pytest

from broker.broker import Broker
from broker.model.errors import Refused
from broker.model.identity import Grants, Identity
from broker.model.message import Message
from broker.model.settings import Binding, Limits, QueueSettings
from broker.queues.subscription import ConsumeOptions
from broker.store.memory import MemoryStore

ENOUGH = Grants(read=("jobs",), subscribe=(b"a.#",))


@contextlib.asynccontextmanager
async def consuming():
    broker = await Broker.open(MemoryStore(), "local", Limits(), ["/"], None)
    session = broker.connect(Identity("ann"), "/")
    session.declare_queue("jobs", QueueSettings())
    session.subscribe("jobs", object(), ConsumeOptions())
    session.bind(Binding("amq.topic", session.declare_queue("", QueueSettings(exclusive=True)).name, b"a.b"))
    try:
        yield session
    finally:
        await broker.close()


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
