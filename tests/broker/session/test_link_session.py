"""What a linked site may claim of the messages that it brings, and what is kept for it."""

import pytest

from broker.api import ConsumeOptions
from broker.model.identity import Identity
from broker.model.message import Hop, Message
from broker.model.settings import Binding, Overflow, QueueSettings, Rate
from broker.routing.publish import PublishResult
from tests.broker.access.users import TOPICS, refusal, site
from tests.broker.rig import Collector, Rig, message


@pytest.mark.parametrize(("user", "origin"), [("writer", "writer"), ("free", "device")])
async def test_a_site_with_grants_cannot_pass_for_another(user, origin):
    async with site() as rig:
        rig.session.bind(Binding("events", "jobs", b"#"))
        claim = Message("events", b"a", b"", origin="device", path=(Hop("device", "/", "", "device/x"),))
        rig.link(user).publish_inbound(claim, None)
        _, [entry], _ = await rig.session.get("jobs", ConsumeOptions())
        assert (entry.message.origin, entry.message.path[-1].site) == (origin, origin)


@pytest.mark.parametrize(
    ("key", "more_keys", "expected"),
    [(b"down.a", (), b"mortal"), (b"up.a", (b"down.a",), b"mortal"), (b"up.a", (), b"up.a")],
)
async def test_a_link_chooses_only_a_dead_letter_key_that_it_may_publish(key, more_keys, expected):
    async with site() as rig:
        rig.session.bind(Binding(TOPICS, "jobs", b"#"))
        rig.link("worker").publish_inbound(Message("", key, b"", ttl_ms=0, more_keys=more_keys), "mortal")
        await rig.until(lambda: rig.depth("jobs"), 0.1)
        _, [entry], _ = await rig.session.get("jobs", ConsumeOptions())
        assert (entry.message.key, entry.message.more_keys) == (expected, ())


async def test_a_buffer_delivers_nothing_that_it_collected_under_a_right_that_is_gone():
    async with site() as rig:
        buffer, heard = "crossdock.device.link", Collector()
        rig.session.set_buffer(buffer, QueueSettings(), [Binding(TOPICS, buffer, b"own.#")])
        for owner in (b"another", b"device"):
            rig.session.publish(Message(TOPICS, b"own.%b.a" % owner, owner))
        link = rig.link("device")
        assert "link's buffer" in refusal(link.ensure_queue, buffer)
        link.set_buffer(buffer, QueueSettings(), [Binding(TOPICS, buffer, b"own.device.#")])
        link.subscribe(buffer, heard, ConsumeOptions())
        await rig.until(lambda: heard.entries)
        assert [entry.message.body for entry in heard.entries] == [b"device"]
        assert rig.broker.drops.by_cause["not authorized"] == 1


async def test_a_batch_that_ends_early_counts_toward_the_rate_only_as_far_as_it_went():
    async with Rig(None) as rig:
        rig.declare(max_length=3, overflow=Overflow.REJECT)
        session = rig.broker.connect_link(Identity("edge", publish_rate=Rate(20)), "/", "edge")
        outcomes = session.publish_batch([message(number) for number in range(200)], range(200), "q", False)
        assert outcomes == [PublishResult.ROUTED] * 3 + [PublishResult.REFUSED]
        assert not session.login.publishing.wait()
