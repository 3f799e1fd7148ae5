"""Where RabbitMQ 3.13 and 4 differ."""

from datetime import UTC, datetime

import pytest

from tests.adapters.amqp.remote.rig import control, new_vhost, routes, running, there
from tests.adapters.link.rig import new_name
from tests.gateway.links.pairs import link_of
from tests.support import amqp
from tests.support.amqp import bodies_of, numbered
from tests.support.wait import wait_until

IN, OUT = {"queue": "in"}, {"queue": "out"}
on_both = pytest.mark.parametrize("version", ["rabbitmq", "oldest_rabbitmq"])


@pytest.fixture
def rabbit(request, version):
    return request.getfixturevalue(version)


@pytest.mark.parametrize("source", ["exchange", "queue"])
def test_a_backlog_drains_from_a_queue_with_a_single_active_consumer(oldest_rabbitmq, make_site, source):
    name = new_name()
    with amqp.channel(oldest_rabbitmq) as channel:
        channel.exchange_declare(name, "fanout", durable=True)
        channel.queue_declare(name, durable=True, arguments={"x-single-active-consumer": True})
        channel.queue_bind(name, name)
    site = running(make_site(routes(oldest_rabbitmq.url, {name: (there(**{source: name}), IN)})))
    site.stop()
    amqp.publish(oldest_rabbitmq, "", numbered(100), name)
    site.start()
    assert bodies_of(amqp.take(site, "in", 100, timeout=20)) == numbered(100)


def test_what_is_published_while_a_link_changes_its_consumer_does_not_overtake(oldest_rabbitmq, make_line, make_site):
    name, line = new_name(), make_line(oldest_rabbitmq.port(), delay=0.01)
    with amqp.channel(oldest_rabbitmq) as channel:
        channel.exchange_declare(name, "fanout", durable=True)
        url = f"amqp://admin:admin@127.0.0.1:{line.port}"
        site = running(make_site(routes(url, {name: (there(exchange=name), IN)})))
        channel.confirm_delivery()
        for body in numbered(300):
            channel.basic_publish(name, "", body)
    assert bodies_of(amqp.take(site, "in", 300, timeout=20)) == numbered(300)


def test_a_missing_queue_is_made_whatever_its_name(oldest_rabbitmq, make_site):
    shovels = {}
    for number, word in enumerate(("größe", "大きさ", "ü" * 120)):
        name = word + new_name()
        shovels[f"to{number}"] = ({"queue": f"out{number}"}, there(queue=name))
        shovels[f"from{number}"] = (there(queue=name), IN)
    exchange = f"大きさ{new_name()}"
    with amqp.channel(oldest_rabbitmq) as channel:
        channel.exchange_declare(exchange, "topic", durable=True)
    shovels[new_name()] = (there(exchange=exchange), IN)
    site = running(make_site(routes(oldest_rabbitmq.url, shovels)))
    for number in range(3):
        amqp.publish(site, f"out{number}", [b"one"])
    amqp.publish(oldest_rabbitmq, "key", [b"one"], exchange)
    assert bodies_of(amqp.take(site, "in", 4)) == [b"one"] * 4


def test_a_death_elsewhere_does_not_make_the_broker_discard_a_dead_letter(oldest_rabbitmq, make_site):
    work, delay = new_name(), new_name()
    with amqp.channel(oldest_rabbitmq) as channel:
        channel.queue_declare(work, durable=True)
        onward = {"x-message-ttl": 0, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": work}
        channel.queue_declare(delay, durable=True, arguments=onward)
    site = running(make_site(routes(oldest_rabbitmq.url, {"move": (OUT, there(queue=delay))})))
    death = {"queue": work, "count": 1, "exchange": "", "routing-keys": [work], "time": datetime.now(UTC)}
    for reason in ("expired", "rejected"):
        amqp.publish(site, "out", [reason.encode()], headers={"x-death": [{**death, "reason": reason}]})
    expired, rejected = amqp.take(oldest_rabbitmq, work, 2, timeout=20)
    assert expired.headers["x-original-x-death"][0]["reason"] == "expired"
    assert [death["reason"] for death in rejected.headers["x-death"]] == ["expired", "rejected"]


def test_a_message_over_the_brokers_limit_is_parked_at_once(oldest_rabbitmq, make_site):
    name = new_name()
    control(oldest_rabbitmq, "eval", "application:set_env(rabbit, max_message_size, 100000).")
    try:
        site = running(make_site(routes(oldest_rabbitmq.url, {"move": (OUT, there(queue=name))})))
        amqp.publish(site, "out", [bytes(100_001)])
        [parked] = amqp.take(site, "move.parked", 1)
    finally:
        control(oldest_rabbitmq, "eval", f"application:set_env(rabbit, max_message_size, {128 << 20}).")
    assert parked.headers["x-parked-reason"] == "too large: 100001 bytes, where 100000 are allowed"


@on_both
@pytest.mark.parametrize("to", ["queue", "exchange"])
def test_each_retry_of_a_rejected_job_arrives(rabbit, make_site, to):
    work, dead = new_name(), new_name()
    with amqp.channel(rabbit) as channel:
        channel.exchange_declare(work, "fanout", durable=True)
        channel.queue_declare(dead, durable=True)
        onward = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": dead}
        channel.queue_declare(work, durable=True, arguments=onward)
        channel.queue_bind(work, work)
        site = running(make_site(routes(rabbit.url, {"move": (there(queue=dead), there(**{to: work}))})))
        amqp.publish(rabbit, work, [b"job"], ids=["same"])
        for _ in range(8):
            method = wait_until(lambda: channel.basic_get(work)[0], show=site.links)
            channel.basic_reject(method.delivery_tag, requeue=False)
    link_of(site, moved=8, duplicates=0, parked=0)


@on_both
def test_a_dead_letter_does_not_echo_between_two_exchanges(rabbit, make_site):
    name, here, off = new_name(), {"key": "t.#"}, {"dedup": "off"}
    with amqp.channel(rabbit) as channel:
        channel.exchange_declare(name, "topic", durable=True)
    shovels = {"up": (here, there(exchange=name), off), name: (there(exchange=name, **here), {"key": "{key}"}, off)}
    site = running(make_site(routes(rabbit.url, shovels)))
    death = {"queue": "q", "reason": "rejected", "count": 1, "exchange": name, "routing-keys": ["t.1"]}
    headers = {"x-death": [{**death, "time": datetime.now(UTC)}]}
    amqp.publish(site, "t.1", [b"dead"], "amq.topic", headers=headers)
    link_of(site, name, moved=0, dropped=1, backlog=0)


@on_both
def test_a_links_own_quorum_queue_discards_nothing_that_comes_back(rabbit, make_site):
    name = new_name()
    url = new_vhost(rabbit, name, default_queue_type="quorum")
    site = running(make_site(routes(url, {"move": (there(exchange="amq.fanout"), IN)})))
    site.stop()
    amqp.publish(rabbit, "", [b"kept"], "amq.fanout", vhost=name)
    with amqp.channel(rabbit, name) as channel:
        deliveries = channel.consume("crossdock.here.move", inactivity_timeout=20)
        for returns, (method, properties, _) in zip(range(25), deliveries, strict=False):
            assert method, f"discarded after {returns} returns"
            assert (properties.headers or {}).get("x-delivery-count", 0) == returns
            channel.basic_reject(method.delivery_tag)
    site.start()
    assert bodies_of(amqp.take(site, "in", 1)) == [b"kept"]
    link_of(site, state="running", error=None)
