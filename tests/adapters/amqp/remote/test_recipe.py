"""The recipe for moving off RabbitMQ, with the route files and the shovel that its page gives."""

import json
import re

import pytest

from tests.adapters.amqp.remote.rig import running
from tests.adapters.link.rig import new_name
from tests.gateway.links.pairs import link_of
from tests.support import amqp
from tests.support.amqp import bodies_of, numbered
from tests.support.build import PROJECT
from tests.support.wait import wait_until

PAGE = (PROJECT / "docs/recipes/rabbitmq.md").read_text()


@pytest.fixture
def add_shovel(rabbitmq):
    names = []

    def add(settings):
        names.append(name := new_name())
        assert rabbitmq.api("PUT", f"/api/parameters/shovel/%2F/{name}", {"value": settings}).status < 300

        def is_running():
            return any(
                s["name"] == name and s["state"] == "running" for s in rabbitmq.api("GET", "/api/shovels").json()
            )

        wait_until(is_running, 60, show=lambda: rabbitmq.log()[-3000:])

    yield add
    for name in names:
        rabbitmq.api("DELETE", f"/api/parameters/shovel/%2F/{name}")


def test_moving_off_rabbitmq(rabbitmq, make_site):
    first, second, third = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
    rabbitmq.api("PUT", "/api/users/crossdock", {"password": "secret", "tags": ""})
    rabbitmq.api("PUT", "/api/permissions/%2F/crossdock", {"configure": "^$", "write": ".*", "read": ".*"})
    with amqp.channel(rabbitmq) as channel:
        channel.exchange_declare("shop", "topic", durable=True)
        for queue, key in (("billing", "order.*"), ("audit", "#")):
            channel.queue_declare(queue, durable=True)
            channel.queue_bind(queue, "shop", key)
    sent, got = [], {"billing": [], "audit": []}

    def publish(*brokers):
        for broker in brokers:
            bodies = numbered(20, len(sent))
            amqp.publish(broker, "order.paid", bodies, "shop", [body.decode() for body in bodies])
            sent.extend(bodies)

    def consume(broker, queue):
        messages = amqp.take(broker, queue, len(sent) - len(got[queue]))
        got[queue] += bodies_of(messages)
        assert sorted(got[queue], key=int) == sent
        return messages

    publish(rabbitmq)
    env = {"RABBITMQ_PASSWORD": "secret", "RABBITMQ_ADDRESS": f"127.0.0.1:{rabbitmq.port()}"}
    site = running(make_site(first, env=env))
    publish(rabbitmq, site)
    assert {message.key for message in consume(site, "billing")} == {"order.paid"}
    assert consume(rabbitmq, "audit")[-1].headers["x-routing-key"] == "order.paid"

    publish(site, rabbitmq)
    link_of(site, "audit", backlog=0)
    site.stop()
    publish(rabbitmq)
    site.rewrite(second)
    running(site.start())
    publish(site, rabbitmq)
    for queue in got:
        consume(site, queue)
    for name in site.links():
        link_of(site, name, backlog=0, parked=0)

    site.rewrite(third)
    site.restart()
    publish(site)
    for queue in got:
        consume(site, queue)
        assert (amqp.depth(site, queue), amqp.depth(rabbitmq, queue)) == (0, 0)


def test_rabbitmqs_shovel_moves_queues_both_ways(rabbitmq, site, add_shovel):
    start, middle, end = new_name(), new_name(), new_name()
    written = json.loads(re.search(r"'(\{.*\})'", PAGE)[1])
    uri = written["dest-uri"].replace("USER:PASSWORD@HOST:5672", f"guest:guest@127.0.0.1:{site.port('amqp')}")
    add_shovel(written | {"src-queue": start, "dest-uri": uri, "dest-queue": middle})
    add_shovel({"src-uri": uri, "src-queue": middle, "dest-uri": "amqp://", "dest-queue": end})
    amqp.publish(rabbitmq, start, numbered(500), headers={"n": 1})
    got = amqp.take(rabbitmq, end, 500)
    assert bodies_of(got) == numbered(500) and got[0].headers["n"] == 1


@pytest.mark.parametrize("same_keys", [False, True])
def test_rabbitmqs_shovels_between_two_exchanges_go_quiet(rabbitmq, make_site, add_shovel, same_keys):
    name = new_name()
    dedup = ", dedup: 1h" if same_keys else ""
    site = make_site(f"exchanges: {{{name}: {{type: topic{dedup}}}}}")
    for broker in (rabbitmq, site):
        with amqp.channel(broker) as channel:
            channel.exchange_declare(name, "topic", durable=True)
            channel.queue_declare(name, durable=True)
            channel.queue_bind(name, name, "#")
    uris = {"rabbit": "amqp://", "site": f"amqp://127.0.0.1:{site.port('amqp')}"}
    for source, target in (("rabbit", "site"), ("site", "rabbit")):
        key = "#" if same_keys else f"{source}.#"
        ends = {"src-uri": uris[source], "dest-uri": uris[target], "src-exchange": name, "dest-exchange": name}
        add_shovel(ends | {"src-exchange-key": key})
    # A later round would meet any copy that was still circling.
    for number in range(3):
        for broker, word in ((rabbitmq, "rabbit"), (site, "site")):
            amqp.publish(broker, f"{word}.x", [f"{word} {number}".encode()], name, [f"{word} {number}"])
        once = [b"rabbit %d" % number, b"site %d" % number]
        assert sorted(bodies_of(amqp.take(site, name, 2))) == once
        at_rabbit = once[:1] * same_keys + once
        assert sorted(bodies_of(amqp.take(rabbitmq, name, len(at_rabbit)))) == at_rabbit
