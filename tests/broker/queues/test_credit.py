"""Credit, which a subscription to a queue and one to a stream spend in the same way."""

import pytest

from broker.model.identity import Grants, Identity
from broker.model.settings import TOPIC_EXCHANGE, Binding
from broker.model.stream_settings import Start, StartAt, StreamSettings
from broker.queues.subscription import UNLIMITED, ConsumeOptions, Outcome
from broker.session.streams import StreamSubscription
from tests.broker.rig import Collector


class Receiver(Collector):
    deliver_from_stream = Collector.deliver


@pytest.fixture(params=["queue", "stream"])
def subscribe(request, rig):
    """Fills `q` with the numbers below 20, and subscribes to it."""

    async def make(receiver, **options):
        streams, options = rig.session.streams, ConsumeOptions(**options)
        rig.declare() if request.param == "queue" else streams.declare("q", StreamSettings())
        await rig.publish(range(20))
        if request.param == "queue":
            return rig.session.subscribe("q", receiver, options)
        return StreamSubscription(streams, "q", receiver, options, Start(StartAt.FIRST), "test")

    return make


async def test_deliveries_spend_credit_and_settling_earns_none(rig, subscribe):
    async with rig:
        subscription = await subscribe(receiver := Receiver())
        subscription.set_credit(3)
        await rig.until(lambda: receiver.entries)
        assert (receiver.numbers, subscription.credit) == ([0, 1, 2], 0)
        subscription.settle(list(subscription.held))
        await rig.publish([20])  # its commit takes many turns of the loop
        assert (receiver.numbers, subscription.credit) == ([0, 1, 2], 0)
        subscription.set_credit(UNLIMITED)
        await rig.until(lambda: receiver.numbers == list(range(21)))
        assert subscription.credit == UNLIMITED


async def test_credit_can_be_taken_back_and_a_prefetch_holds_beside_it(rig, subscribe):
    async with rig:
        subscription = await subscribe(receiver := Receiver(), prefetch=4)
        subscription.set_credit(15)
        subscription.set_credit(6)
        await rig.until(lambda: receiver.entries)
        assert (receiver.numbers, subscription.credit) == ([0, 1, 2, 3], 2)
        subscription.settle(list(subscription.held))
        await rig.until(lambda: not subscription.credit)
        assert receiver.numbers == list(range(6))


@pytest.mark.parametrize("auto_ack", [False, True])
async def test_what_one_consumer_has_no_credit_for_goes_to_another(rig, auto_ack):
    async with rig:
        rig.declare()
        limited, other = Collector(), Collector()
        rig.session.subscribe("q", limited, ConsumeOptions(auto_ack=auto_ack)).set_credit(2)
        rig.session.subscribe("q", other, ConsumeOptions())
        await rig.publish(range(10))
        await rig.until(lambda: not rig.depth())
        assert (limited.numbers, other.numbers) == ([0, 2], [1, 3, 4, 5, 6, 7, 8, 9])


async def test_a_message_that_is_given_back_costs_credit_again(rig):
    async with rig:
        rig.declare()
        await rig.publish(range(3))
        subscription = rig.session.subscribe("q", receiver := Collector(), ConsumeOptions())
        subscription.set_credit(1)
        await rig.until(lambda: receiver.entries)
        subscription.settle(list(subscription.held), Outcome.RELEASED)
        subscription.set_credit(2)
        await rig.until(lambda: not subscription.credit)
        assert (receiver.numbers, rig.depth()) == ([0, 0, 1], 1)


async def test_what_a_user_may_not_see_costs_no_credit(rig):
    async with rig:
        rig.declare()
        rig.session.bind(Binding(TOPIC_EXCHANGE, "q", b"#"))
        await rig.publish(range(5), "hidden", exchange=TOPIC_EXCHANGE)
        await rig.publish(range(5, 10), "shown", exchange=TOPIC_EXCHANGE)
        session = rig.broker.connect(Identity("u", may_monitor=False, grants=(Grants(subscribe=(b"shown",)),)), "/")
        session.adopt("q", TOPIC_EXCHANGE)
        session.subscribe("q", receiver := Collector(), ConsumeOptions()).set_credit(2)
        await rig.until(lambda: len(receiver.entries) >= 2)
        assert (receiver.numbers, rig.depth()) == ([5, 6], 3)
