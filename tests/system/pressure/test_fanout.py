"""A burst to very many queues is taken a part at a time, whoever brings it, and all of it arrives in order."""

import asyncio

import pytest

from broker.model.message import Message
from broker.queues.fan_out import WIDE
from tests.adapters.mqtt.server import raw
from tests.fuzz import rig
from tests.support import amqp

# With fewer than WIDE queues, each copy is made at once.
FEW, QUEUES, COUNT = WIDE - 1, 200, 400


def routes(queues):
    spread = "site: hub\nshovels: {spread: {from: {queue: out}, to: {exchange: amq.topic}}}\nqueues:\n"
    return spread + "".join(f"  q{number}: {{bind: {{topic: '#'}}}}\n" for number in range(queues))


def by_a_client(site):
    packets = [raw.publish("t", b"%d" % number, 1, number + 1) for number in range(COUNT)]
    rig.connect(site, "mqtt").feed(raw.connect("burst") + b"".join(packets))


def by_a_link(site):
    session = site.broker.connect_site("/")
    for number in range(COUNT):
        session.publish(Message("", b"out", b"%d" % number, persistent=True))


@pytest.mark.parametrize("send", [by_a_client, by_a_link])
def test_no_turn_of_the_loop_makes_all_the_copies(send):
    async def run():
        site = await rig.start(routes(FEW) + "store: memory\n")
        session, steps = site.broker.connect_site("/"), []
        await asyncio.sleep(1)
        send(site)
        while not steps or steps[-1] < COUNT:
            steps.append(session.depth("q0").waiting)
            await asyncio.sleep(0 if len(steps) % 50 else 0.001)
        await rig.stop(site)
        return max(after - before for before, after in zip([0, *steps], steps, strict=False))

    with rig.fresh_loop() as loop:
        assert 1 < loop.run_until_complete(run()) * FEW < 9000


def test_a_pushed_burst_reaches_every_queue_in_order(make_site):
    hub = make_site(routes(QUEUES))
    edge = make_site(
        f"site: edge\nremotes: {{hub: 'crossdock://127.0.0.1:{hub.port('http')}'}}\n"
        "shovels: {up: {from: {queue: out}, to: {remote: hub, exchange: amq.topic}}}\nqueues: {out: {}}"
    )
    amqp.publish(edge, "out", amqp.numbered(COUNT))
    for queue in ("q0", f"q{QUEUES - 1}"):
        assert amqp.bodies_of(amqp.take(hub, queue, COUNT)) == amqp.numbered(COUNT)
        assert amqp.depth(hub, queue) == 0
