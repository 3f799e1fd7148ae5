"""What a link does with the outcomes of its steps, shown with steps that are made up here. No sockets."""

import asyncio

import pytest
from msgspec.structs import replace

from adapters.link.contract import Delivery, LinkError, Nack, NackReason
from adapters.link.steps import Stop, StopAction, run_steps
from broker.api import ConsumeOptions
from broker.model.message import Message
from tests.broker.rig import Collector
from tests.gateway.links.bench import Bench

FILTERED = Stop(StopAction.DROP, "filtered", is_routine=True)


class Each:
    """A step that gives each message's body to a function, which returns a new body or a `Stop`."""

    def __init__(self, function):
        self._function, self.seen = function, []

    def apply(self, batch):
        self.seen += [delivery.message.body for delivery in batch]
        results = [self._function(delivery.message.body) for delivery in batch]
        return [
            result if isinstance(result, Stop) else replace(delivery, message=replace(delivery.message, body=result))
            for delivery, result in zip(batch, results, strict=True)
        ]


async def parked(link):
    collector = Collector()
    link.session.subscribe("move.parked", collector, ConsumeOptions(prefetch=100))
    await link.broker.stored()
    while len(collector.entries) < link.link_state.in_parking():
        await asyncio.sleep(0)
    return [(entry.message.body, entry.message.added["x-parked-reason"]) for entry in collector.entries]


async def test_a_step_can_pass_change_filter_out_or_park_and_the_next_sees_only_what_passed(tmp_path):
    outcomes = {b"1": b"one", b"2": FILTERED, b"3": Stop(StopAction.PARK, "not a reading")}
    first, second = Each(lambda body: outcomes.get(body, body)), Each(bytes.upper)
    async with Bench(tmp_path, [first, second]) as link:
        link.connect()
        link.arrive(range(5))
        assert second.seen == [b"0", b"one", b"4"]
        assert [message.body for message in link.messages] == [b"0", b"ONE", b"4"]
        assert link.settled == []  # not before the commit that counts and parks them
        assert await parked(link) == [(b"3", "not a reading")]
        assert link.settled == [2, 3]
        link.take()
        await link.broker.stored()
        counters = link.link_state.counters
        assert (sorted(link.settled), counters.moved, counters.dropped, counters.parked) == ([0, 1, 2, 3, 4], 3, 1, 1)


async def test_a_long_run_that_is_filtered_out_holds_up_nothing(tmp_path):
    async with Bench(tmp_path, [Each(lambda body: body if body == b"999" else FILTERED)]) as link:
        link.connect(at_once=1)
        link.arrive(range(1000))
        await link.broker.stored()
        assert (link.in_flight, link.settled) == ([999], list(range(999)))


async def test_what_is_sent_again_does_not_pass_the_steps_again(tmp_path):
    step = Each(lambda body: body + b"!")
    async with Bench(tmp_path, [step]) as link:
        link.connect()
        link.arrive([1, 2])
        link.fail(LinkError("cut"))
        link.connect()
        assert ([message.body for message in link.messages], step.seen) == ([b"1!", b"2!"] * 2, [b"1", b"2"])


async def test_what_the_destination_refuses_is_parked_as_it_came(tmp_path):
    async with Bench(tmp_path, [Each(lambda body: b"changed")]) as link:
        link.connect()
        link.arrive([1])
        link.transfer.answered([], [Nack(1, NackReason.REFUSED, "no")])
        assert await parked(link) == [(b"1", "no")]


async def test_the_destinations_limit_holds_for_what_the_steps_have_made(tmp_path):
    async with Bench(tmp_path, [Each(lambda body: b"short" if body == b"1000000" else b"far too long")]) as link:
        link.connect(max_body=5)
        link.arrive([1_000_000, 2])
        assert (link.in_flight, await parked(link)) == (
            [1_000_000],
            [(b"2", "too large: 12 bytes, where 5 are allowed")],
        )


def test_a_step_cannot_lose_a_message_by_leaving_it_out():
    class Careless:
        def apply(self, batch):
            return batch[1:]

    with pytest.raises(ValueError, match="shorter"):
        run_steps([Careless()], [Delivery(serial, Message("", b"key", b"")) for serial in (1, 2)])
