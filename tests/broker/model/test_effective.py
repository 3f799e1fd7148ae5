"""A queue keeps what it was given, and what it does is derived from that, its use and the site's limits."""

import pytest
from msgspec.structs import replace

from broker.model.effective import effective, is_lasting
from broker.model.errors import Inequivalent
from broker.model.settings import NO_DELIVERY_LIMIT, QUORUM, Limits, QueueSettings, Use
from broker.model.x_arguments import declaration_of, queue_settings
from tests.adapters.amqp.server.support import x_arguments
from tests.broker.rig import Rig, message

LOSSY = {"x-message-ttl": 60_000, "x-expires": 600_000, "x-max-length": 1, "x-unknown": [1]}


def declared(arguments, durable=True, auto_delete=False):
    return queue_settings("the queue", durable, False, auto_delete, arguments)


def queue_of(rig, name="q"):
    return rig.broker._vhosts["/"].queues[name]


def test_a_clients_queue_does_what_it_was_given():
    given = declared(LOSSY)
    assert effective(given, limits=Limits(buffer=1)) is given


def test_a_queue_in_the_route_file_loses_only_what_the_file_says():
    settings = effective(QueueSettings(kind=QUORUM, dead_letter_exchange="dead", max_length=3), Use.ROUTE_FILE)
    assert (settings.keep_all, settings.at_least_once) == (True, True)
    assert (settings.max_deliveries, settings.max_length) == (NO_DELIVERY_LIMIT, 3)
    assert effective(QueueSettings(kind=QUORUM, max_deliveries=2), Use.ROUTE_FILE).max_deliveries == 2


@pytest.mark.parametrize(("use", "limits"), [(Use.DESTINATION, (60_000, 1)), (Use.PARKING, (None, None))])
def test_the_sites_use_makes_a_queue_safer_and_leaves_its_declaration(use, limits):
    given = declared(LOSSY, durable=False, auto_delete=True)
    settings = effective(given, use)
    assert is_lasting(settings)
    assert (settings.ttl_ms, settings.max_length) == limits
    assert declaration_of(settings) == given.declared


@pytest.mark.parametrize(
    ("asked", "limit", "bound"), [(None, None, None), (None, 5, 5), (3, 5, 3), (7, 5, 5), (0, 5, 0)]
)
def test_a_buffer_has_the_lower_of_its_own_bound_and_the_sites(asked, limit, bound):
    assert effective(QueueSettings(max_bytes=asked), Use.BUFFER, Limits(buffer=limit)).max_bytes == bound


async def test_a_site_wide_input_reaches_live_queues_and_is_not_stored_with_them():
    async with Rig(None) as rig:
        rig.session.set_buffer("q", QueueSettings(max_bytes=160), [])
        rig.declare("clients")
        for name in ("q", "clients"):
            await rig.publish(range(10), name)
        rig.broker.set_limits(replace(rig.limits, buffer=32))
        await rig.until(lambda: queue_of(rig).backlog.count == 2)
        assert rig.depth("clients") == 10
        await rig.restart()  # without that limit
        await rig.publish(range(10, 19))
        assert await rig.drain() == list(range(9, 19))


async def test_a_queue_that_the_site_took_over_may_be_declared_as_before_but_not_otherwise():
    async with Rig(None) as rig:
        given = declared(LOSSY, durable=False)
        rig.session.declare_queue("up.parked", given)
        for number in range(3):
            rig.session.park("up", message(number), "unroutable")
        await rig.restart()
        assert queue_of(rig, "up.parked").given == given
        assert rig.session.declare_queue("up.parked", given).messages == 3
        with pytest.raises(Inequivalent, match="has max_length 1, not 2"):
            rig.session.declare_queue("up.parked", declared(LOSSY | {"x-max-length": 2}, durable=False))


async def test_a_client_that_asked_for_a_quorum_queue_keeps_transient_messages_through_a_changed_file():
    async with Rig(None) as rig:
        rig.broker.admin("/").declare_queue_from_file("q", QueueSettings())
        rig.session.declare_queue("q", declared({"x-queue-type": QUORUM}))
        await rig.restart()
        rig.broker.admin("/").declare_queue_from_file("q", QueueSettings(max_length=9))
        await rig.publish([1], persistent=False)
        await rig.restart(hard=True)
        assert await rig.drain() == [1]


async def test_the_route_file_takes_back_what_parking_had_lifted():
    async with Rig(None) as rig:
        rig.session.park("up", message(0), "unroutable")
        rig.broker.admin("/").declare_queue_from_file("up.parked", QueueSettings(max_length=1))
        rig.session.park("up", message(1), "unroutable")
        await rig.until(lambda: rig.depth("up.parked") == 1)
        assert await rig.drain("up.parked") == [1]


async def test_a_queue_with_none_recorded_is_declared_again_as_before_and_gains_what_is_asked():
    given = x_arguments(queue_type="quorum", dead_letter_exchange="dead")
    async with Rig(None) as rig:

        def declare(**more):
            return rig.session.declare_queue("q", queue_settings("q", True, False, False, given | x_arguments(**more)))

        rig.declare("q", kind="quorum", keep_all=True, dead_letter_exchange="dead")
        await rig.restart()
        assert declaration_of(declare(quorum_initial_group_size=3).settings).arguments == given
        assert declare(dead_letter_strategy="at-least-once").settings.at_least_once
        await rig.restart()
        assert declare().settings.at_least_once
        with pytest.raises(Inequivalent):
            declare(max_length=1)
