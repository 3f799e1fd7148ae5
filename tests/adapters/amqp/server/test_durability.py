"""What is promised only after the commit, what outlives a crash, dedup, and back-pressure."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from pika.exceptions import ConnectionClosedByBroker, NackError

from adapters.amqp import content
from adapters.amqp.content import join_properties
from adapters.amqp.methods import Method, encode_method
from tests.adapters.amqp.server.support import Bare, publish_frames, unique, x_arguments
from tests.support import faults
from tests.support.faults import Faults
from tests.support.wait import wait_until

PERSISTENT = join_properties({content.DELIVERY_MODE: content.PERSISTENT})
ROUTES = """
    exchanges:
      once: {type: topic, dedup: 1h}
      graveyard: fanout
    queues:
      behind: {bind: {exchange: once, key: "a.#"}}
      tight: {bind: {exchange: once, key: tight}, max_length: 1, overflow: reject}
      unique: {dedup: 1h}
      unique-tight: {dedup: 1h, max_length: 1, overflow: reject}
      dead: {bind: {exchange: graveyard}}
      tuned:
        max_priority: 3
        max_length: 2
        max_deliveries: 2
        single_consumer: true
        ttl: 1h
        dead_letter: {exchange: graveyard, key: why}
"""
# The exchange, the key and the queue for dedup on an exchange and for dedup on a queue.
PLACES = [("once", "a.b", "behind"), ("", "unique", "unique")]


@pytest.fixture(scope="module")
def site(make_module_site):
    return make_module_site(ROUTES, ["amqp"], launcher=faults.LAUNCHER)


@pytest.fixture
def low_disk(site, own):
    """`low_disk(True)` returns once publishers are blocked."""

    def switch(on):
        offset = site.log_size()
        Faults(site).set_free_space(1 << 20 if on else None)
        wait_until(lambda: ("are blocked" if on else "no longer blocked") in site.log(offset))

    yield switch
    Faults(site).set_free_space(None)


@pytest.mark.slow
def test_a_crash_keeps_what_is_durable_and_nothing_else(site, open_channel):
    channel = open_channel(site)
    outer, inner = channel.exchange("topic", durable=True), channel.exchange("headers", durable=True)
    passing, unbound, deleted, purged = channel.exchange("fanout"), channel.queue(), channel.queue(), channel.queue()
    dead, quorum = channel.queue(), channel.queue(queue_type="quorum")
    arguments = x_arguments(max_priority=2, dead_letter_exchange="", dead_letter_routing_key=dead)
    ranked = channel.queue_declare(unique(), durable=True, arguments=arguments).method.queue
    brief = channel.queue_declare(unique()).method.queue
    channel.exchange_bind(inner, outer, "#")
    channel.queue_bind(ranked, inner, arguments={"n": 1})
    channel.queue_bind(unbound, inner, "")
    channel.queue_unbind(unbound, inner, "")
    channel.queue_delete(deleted)
    channel.publish(purged, delivery_mode=2)
    channel.queue_purge(purged)
    channel.publish(ranked, b"acked", b"rejected", b"held", b"waiting", delivery_mode=2)
    channel.publish(quorum, b"transient")
    acked, rejected, _ = (channel.take(ranked, auto_ack=False) for _ in range(3))
    channel.basic_ack(acked.tag)
    channel.basic_reject(rejected.tag, requeue=False)
    channel.basic_nack(channel.take(quorum, auto_ack=False).tag)
    channel.publish(ranked, b"transient")
    channel.publish(ranked, b"urgent", delivery_mode=2, priority=2)
    for exchange, key, queue in PLACES:
        channel.publish(key, b"once", exchange=exchange, message_id="before the crash")
        channel.basic_ack(channel.take(queue, auto_ack=False).tag)
    channel.publish(purged, b"last", delivery_mode=2)

    site.restart(hard=True)
    channel = open_channel(site)
    channel.queue_declare(ranked, durable=True, arguments=arguments)
    channel.publish("k", b"routed", exchange=outer, headers={"n": 1})
    assert channel.take(ranked).body == b"urgent"
    assert channel.take(ranked).method.redelivered
    assert channel.drain(ranked) == [b"waiting", b"routed"]
    assert channel.take(dead).headers["x-death"][0]["reason"] == "rejected"
    assert channel.take(quorum).headers == {"x-delivery-count": 1}
    assert (channel.drain(unbound), channel.drain(purged)) == ([], [b"last"])
    for ask in (lambda c: c.count(brief), lambda c: c.count(deleted), lambda c: c.publish("", exchange=passing)):
        with channel.refused(404) as other:
            ask(other)
    for exchange, key, queue in PLACES:
        channel.publish(key, b"once", exchange=exchange, message_id="before the crash", mandatory=True)
        assert channel.drain(queue) == []


@pytest.mark.slow
def test_a_stop_tells_clients_and_keeps_what_they_held(site, open_channel):
    channel = open_channel(site)
    queue = channel.queue()
    channel.publish(queue, b"1", b"2", delivery_mode=2)
    channel.take(queue, auto_ack=False)
    site.restart()
    with pytest.raises(ConnectionClosedByBroker, match=r"320.*CONNECTION_FORCED"):
        channel.wait(lambda: False)
    channel = open_channel(site)
    assert [channel.take(queue).method.redelivered for _ in range(2)] == [True, False]


@pytest.mark.parametrize("what", ["confirm", "commit", "queue", "exchange", "binding", "delete"])
def test_the_answer_follows_the_commit(site, own, what):
    queue, name = own.queue(), unique()
    prepare, request, answer = {
        "confirm": ((Method.CONFIRM_SELECT, False), publish_frames(queue, b"x", PERSISTENT), Method.BASIC_ACK),
        "commit": (
            (Method.TX_SELECT,),
            publish_frames(queue, b"x", PERSISTENT) + encode_method(1, Method.TX_COMMIT),
            Method.TX_COMMIT_OK,
        ),
        "queue": ((), (Method.QUEUE_DECLARE, name, False, True, False, False, False, {}), Method.QUEUE_DECLARE_OK),
        "exchange": (
            (),
            (Method.EXCHANGE_DECLARE, name, "topic", False, True, False, False, False, {}),
            Method.EXCHANGE_DECLARE_OK,
        ),
        "binding": ((), (Method.QUEUE_BIND, queue, "amq.direct", b"k", False, {}), Method.QUEUE_BIND_OK),
        "delete": ((), (Method.QUEUE_DELETE, queue, False, False, False), Method.QUEUE_DELETE_OK),
    }[what]
    with Bare(site) as bare:
        bare.open()
        if prepare:
            bare.send(1, *prepare)
            bare.method()
        with Faults(site).commits_held() as held:
            bare.write(request if isinstance(request, bytes) else encode_method(1, *request))
            held.wait_for_held_commit()
            own.sync()
            assert bare.is_silent()
        bare.expect(answer)


@pytest.mark.parametrize(("exchange", "key", "queue"), PLACES)
def test_repeats_are_confirmed_and_dropped(own, exchange, key, queue):
    first, second = unique(), unique()
    for message_id in (first, first, first, second, first, None, None):
        own.publish(key, message_id or "no id", exchange=exchange, message_id=message_id, mandatory=True)
    assert own.drain(queue) == [first.encode(), second.encode(), b"no id", b"no id"]


def test_a_reused_id_with_another_body_is_parked(own):
    message_id = unique()
    own.publish("unique", b"first", b"second", message_id=message_id)
    assert own.drain("unique") == [b"first"]
    parked = own.take("unique.parked")
    assert (parked.body, parked.headers["x-parked-reason"][:8]) == (b"second", "conflict")


@pytest.mark.parametrize(("exchange", "queue"), [("once", "tight"), ("", "unique-tight")])
def test_a_refused_message_is_no_repeat(own, exchange, queue):
    own.publish(queue, b"filler", exchange=exchange)
    with pytest.raises(NackError):
        own.publish(queue, b"m1", exchange=exchange, message_id="m1")
    assert own.drain(queue) == [b"filler"]
    own.publish(queue, b"m1", b"m1", exchange=exchange, message_id="m1")
    assert own.drain(queue) == [b"m1"]


@pytest.mark.parametrize(("exchange", "key", "queue"), PLACES)
def test_two_connections_that_send_the_same_ids_deliver_each_once(site, own, exchange, key, queue):
    ids = [f"{unique()}.{number}".encode() for number in range(1000)]

    def send():
        with Bare(site) as bare:
            bare.open().send(1, Method.CONFIRM_SELECT, True)
            for each in ids:
                bare.write(publish_frames(key, each, join_properties({content.MESSAGE_ID: each}), exchange=exchange))
            while bare.expect(Method.BASIC_ACK)[0] < len(ids):
                pass

    with ThreadPoolExecutor() as pool:
        for sending in [pool.submit(send), pool.submit(send)]:
            sending.result()
    assert own.drain(queue) == ids


def test_the_route_file_sets_what_arguments_do(own):
    for body, priority in ((b"low", 0), (b"middle", 1), (b"high", 3)):
        own.publish("tuned", body, priority=priority)
    for _ in range(2):
        delivery = own.take("tuned", auto_ack=False)
        assert delivery.body == b"high"
        own.basic_nack(delivery.tag)
    letters = [own.take("dead") for _ in range(2)]
    assert [(each.body, each.method.routing_key, each.headers["x-last-death-reason"]) for each in letters] == [
        (b"low", "why", "maxlen"),
        (b"high", "why", "delivery_limit"),
    ]
    assert own.drain("tuned") == [b"middle"]


def test_what_the_route_file_declares_may_be_declared_again_but_not_changed(own):
    own.queue_declare("tuned")
    own.queue_declare("tuned", durable=True, arguments=x_arguments(queue_type="quorum", delivery_limit=1))
    own.queue_declare("tuned", durable=True, arguments=x_arguments(message_ttl=3_600_000, max_priority=3))
    own.exchange_declare("once", "topic")
    with own.refused(406, "inequivalent arg 'x-max-length'") as other:
        other.queue_declare("tuned", durable=True, arguments=x_arguments(max_length=3))
    for change in (lambda c: c.queue_delete("tuned"), lambda c: c.queue_unbind("dead", "graveyard", "")):
        with own.refused(403, "route file") as other:
            change(other)


def test_a_blocked_publisher_is_told_and_may_still_acknowledge(site, own, low_disk):
    source, target = own.queue(), own.queue()
    own.publish(source, b"1", b"2")
    with Bare(site) as bare:
        bare.open().send(1, Method.CONFIRM_SELECT, True)
        bare.send(1, Method.BASIC_QOS, 0, 1, False)
        bare.expect(Method.BASIC_QOS_OK)
        bare.send(1, Method.BASIC_CONSUME, source, b"c", False, False, False, True, {})
        bare.expect(Method.BASIC_DELIVER)
        low_disk(True)
        bare.write(publish_frames(target, b"a", PERSISTENT) + publish_frames(target, b"b", PERSISTENT))
        assert bare.expect(Method.CONNECTION_BLOCKED) == [b"low on disk"]
        bare.send(1, Method.BASIC_ACK, 1, False)
        assert bare.expect(Method.BASIC_DELIVER)[1] == 2
        bare.send(1, Method.QUEUE_DECLARE, target, True, False, False, False, False, {})
        assert own.count(target) == 0
        low_disk(False)
        bare.expect(Method.CONNECTION_UNBLOCKED)
        answers = dict(bare.method() for _ in range(2))
    assert answers == {Method.BASIC_ACK: [2, True], Method.QUEUE_DECLARE_OK: [target, 2, 0]}
    assert own.drain(target) == [b"a", b"b"]


def test_a_blocked_transaction_waits_whole(site, own, low_disk):
    queue = own.queue()
    low_disk(True)
    with Bare(site) as bare:
        bare.open().send(1, Method.TX_SELECT)
        bare.expect(Method.TX_SELECT_OK)
        bare.write(publish_frames(queue, b"in") + encode_method(1, Method.TX_COMMIT) + publish_frames(queue, b"out"))
        bare.expect(Method.CONNECTION_BLOCKED)
        assert own.count(queue) == 0
        low_disk(False)
        bare.expect(Method.CONNECTION_UNBLOCKED)
        bare.expect(Method.TX_COMMIT_OK)
    assert own.drain(queue) == [b"in"]


def test_a_flood_waits_in_the_socket_and_arrives_in_order(site, own, open_channel, low_disk):
    queue, events = own.queue(), []
    sent = [b"%d" % number * 20_000 for number in range(200)]
    publisher = open_channel(site, confirms=False)
    publisher.connection.add_on_connection_blocked_callback(lambda *_: events.append("blocked"))
    publisher.connection.add_on_connection_unblocked_callback(lambda *_: events.append("unblocked"))
    low_disk(True)
    publisher.publish(queue, sent[0])
    publisher.wait(lambda: events)
    with ThreadPoolExecutor() as pool:
        flood = pool.submit(publisher.publish, queue, *sent[1:])
        assert own.count(queue) == 0
        low_disk(False)
        flood.result()
    publisher.sync()
    assert events == ["blocked", "unblocked"]
    assert own.drain(queue) == sent
