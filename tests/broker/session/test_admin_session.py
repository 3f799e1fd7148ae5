"""What the route file declares, and what becomes of it when the file changes."""

from broker.model.settings import Binding, ExchangeSettings, ExchangeType, QueueSettings
from broker.model.stream_settings import StreamSettings
from tests.broker.access.users import refusal
from tests.broker.rig import Rig, message

BINDING = Binding("x", "q")


def apply_file(admin):
    admin.declare_exchange_from_file("x", ExchangeSettings(ExchangeType.FANOUT))
    admin.declare_queue_from_file("q", QueueSettings())
    admin.declare_stream_from_file("s", StreamSettings())
    admin.bind_from_file(BINDING)


def removals(session):
    calls = (session.unbind, BINDING), (session.delete_queue, "q"), (session.delete_queue, "s")
    return [refusal(*call) for call in (*calls, (session.delete_exchange, "x"))]


async def test_clients_cannot_remove_what_the_file_declares_until_it_leaves_the_file():
    async with Rig(None) as rig:
        admin = rig.broker.admin("/")
        apply_file(admin)
        with admin.replacing_file():
            apply_file(admin)
        assert all("declared in the route file" in why for why in removals(rig.session))
        rig.session.publish(message(1, exchange="x"))
        with admin.replacing_file():
            pass
        rig.session.publish(message(2, exchange="x"))
        assert await rig.drain() == [1]
        assert not any(removals(rig.session))


async def test_a_binding_that_a_client_made_too_outlasts_the_file():
    async with Rig(None) as rig:
        admin = rig.broker.admin("/")
        apply_file(admin)
        rig.session.bind(BINDING)
        with admin.replacing_file():
            pass
        assert rig.session.bindings_to("q") == [BINDING]


async def test_a_renamed_queue_keeps_its_messages_and_bindings_and_gains_those_merged_into_it():
    async with Rig(None) as rig:
        rig.declare("old", fanout=True)
        rig.declare("new")
        await rig.publish([1, 2], "old")
        await rig.publish([3], "new")
        await rig.broker.merge_queues([("new", "old")])
        rig.broker.admin("/").rename_queue("old", "new")
        await rig.stored()
        await rig.restart(hard=True)
        await rig.publish([4], exchange="amq.fanout")
        assert (await rig.drain("new"), rig.session.has_queue("old")) == ([1, 2, 3, 4], False)
