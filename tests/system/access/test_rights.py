"""Every protocol and the site link ask for each right, and refuse in their own way. The rules are in tests/broker."""

from contextlib import closing

import pytest

from tests.adapters.nats.server.raw import Raw
from tests.system.access.actors import EVERY, PASSWORD, TOPICS, WITH_QUEUES, Denied, unique

# User, exchange, key, and whether it is granted.
WRITES = [
    ("narrow", TOPICS, "up.a", True),
    ("narrow", TOPICS, "down.a", False),
    ("device", TOPICS, "own.device.a", True),
    ("narrow", "events", "up.a", True),
    ("writer", "closed", "any.thing", False),
    ("writer", "", "jobs", True),
    ("writer", "", "payroll", False),
]
# User, exchange, pattern, and a key within it if it is granted.
READS = [
    ("narrow", TOPICS, "down.*.b", "down.a.b"),
    ("device", TOPICS, "own.another.#", None),
    ("narrow", "events", "down.#", "down.a"),
    ("reader", "closed", "#", None),
]


def on_every_protocol(table):
    return [(protocol, *row) for row in table for protocol in (EVERY if row[1] == TOPICS else WITH_QUEUES)]


def watching(act, exchange, key):
    admin = act("amqp", "admin")
    if exchange:
        admin.listen(exchange, key)
    else:
        admin.call("queue_purge", key)
        admin.consume(key)
    return admin


def assert_nothing_came(admin, exchange, key):
    admin.publish(exchange, key, b"marker")
    assert admin.hear().body == b"marker"


@pytest.mark.parametrize(("protocol", "user", "exchange", "key", "is_granted"), on_every_protocol(WRITES))
def test_writing(act, protocol, user, exchange, key, is_granted):
    admin, actor = watching(act, exchange, key), act(protocol, user)
    if is_granted:
        actor.publish(exchange, key, b"sent")
        assert admin.hear().body == b"sent"
    else:
        with pytest.raises(Denied, match=f"write access .* refused for user '{user}'|Permissions Violation|0x87"):
            actor.publish(exchange, key, b"sent")
        assert_nothing_came(admin, exchange, key)


@pytest.mark.parametrize(("protocol", "user", "exchange", "pattern", "key"), on_every_protocol(READS))
def test_subscribing(act, protocol, user, exchange, pattern, key):
    actor = act(protocol, user)
    if key:
        actor.listen(exchange, pattern)
        act("http", "admin").publish(exchange, key, b"sent")
        assert actor.hear().body == b"sent"
    else:
        with pytest.raises(Denied, match=f"read access .* refused for user '{user}'|Permissions Violation|0x87"):
            actor.listen(exchange, pattern)


@pytest.mark.parametrize("protocol", WITH_QUEUES)
@pytest.mark.parametrize(("user", "queue", "is_granted"), [("reader", "jobs", True), ("reader", "payroll", False)])
def test_consuming(act, protocol, user, queue, is_granted):
    admin, actor = act("amqp", "admin"), act(protocol, user)
    admin.call("queue_purge", "jobs")
    if is_granted:
        admin.publish("", queue, b"sent")
        actor.consume(queue)
        assert actor.hear().body == b"sent"
    else:
        with pytest.raises(Denied, match=f"access to queue '{queue}'"):
            actor.consume(queue)


@pytest.mark.parametrize("protocol", ["amqp", "stomp", "link"])
def test_making_a_queue(act, protocol):
    def make(name):
        actor = act(protocol, "maker")
        if protocol == "amqp":
            actor.call("queue_declare", name)
        elif protocol == "stomp":
            actor.call("SEND", {"destination": f"/queue/{name}"})
        else:
            actor.publish("", name)

    make(name := f"maker.{unique()}")
    act("amqp", "admin").call("queue_declare", name, passive=True)
    with pytest.raises(Denied, match="access to queue"):
        make(unique())


def dead_letters(exchange, key=None):
    arguments = {"x-dead-letter-exchange": exchange} | ({"x-dead-letter-routing-key": key} if key else {})
    return "queue_declare", ("maker.NEW",), {"arguments": arguments}


def alternate(exchange):
    return "exchange_declare", ("maker.NEW",), {"arguments": {"alternate-exchange": exchange}}


@pytest.mark.parametrize(
    ("user", "call", "is_granted"),
    [
        ("maker", ("exchange_declare", ("maker.NEW",), {}), True),
        ("maker", ("exchange_declare", ("NEW",), {}), False),
        ("writer", ("exchange_delete", ("events",), {}), False),
        ("reader", ("queue_delete", ("NEW",), {}), False),
        ("reader", ("queue_declare", ("jobs",), {"durable": True}), False),
        ("reader", ("queue_declare", ("jobs",), {"passive": True}), True),
        ("reader", ("queue_declare", ("payroll",), {"passive": True}), False),
        ("writer", ("exchange_declare", ("events",), {"passive": True}), True),
        ("writer", ("exchange_declare", ("closed",), {"passive": True}), False),
        ("writer", ("queue_purge", ("jobs",), {}), False),
        ("writer", ("basic_get", ("jobs",), {}), False),
        ("maker", ("queue_bind", ("maker.q", "events", "k"), {}), False),
        ("maker", ("queue_unbind", ("payroll", "maker.x", "k"), {}), False),
        ("maker", ("exchange_bind", ("maker.y", "maker.x", "k"), {}), True),
        ("maker", ("exchange_bind", ("maker.x", "events", "k"), {}), False),
        ("maker", dead_letters("events", "up.dead"), True),
        ("maker", dead_letters("events", "down.dead"), False),
        ("maker", alternate("events"), False),
    ],
)
def test_amqp_methods(act, user, call, is_granted):
    admin, (method, arguments, options) = act("amqp", "admin"), call
    admin.call("queue_declare", "maker.q")
    for name in ("maker.x", "maker.y"):
        admin.call("exchange_declare", name)
    arguments = [argument.replace("NEW", unique()) for argument in arguments]
    if is_granted:
        assert act("amqp", user).call(method, *arguments, **options).method.NAME.endswith("Ok")
    else:
        with pytest.raises(Denied, match=f"refused for user '{user}'"):
            act("amqp", user).call(method, *arguments, **options)


@pytest.mark.parametrize("header", ["CC", "BCC"])
def test_further_keys_are_judged_too(act, header):
    act("amqp", "narrow").publish("events", "up.a", headers={header: ["up.b"]})
    for user, exchange, key, further in (("narrow", "events", "up.a", "down.a"), ("writer", "", "jobs", "payroll")):
        with pytest.raises(Denied, match=further):
            act("amqp", user).publish(exchange, key, headers={header: [further]})


def test_a_refused_message_leaves_a_stomp_transaction_unpublished(act):
    admin, actor = watching(act, TOPICS, "up.a"), act("stomp", "narrow")
    actor.call("BEGIN", {"transaction": "t"})
    actor.raw.write("SEND\ndestination:/topic/up.a\ntransaction:t\n\n\0SEND\ndestination:/topic/x\ntransaction:t\n\n\0")
    with pytest.raises(Denied):
        actor.call("COMMIT", {"transaction": "t"})
    assert_nothing_came(admin, TOPICS, "up.a")


@pytest.mark.parametrize("protocol", EVERY)
def test_a_topic_that_stands_for_a_queue_is_judged_as_that_queue(act, protocol):
    admin = watching(act, "", "payroll")
    with pytest.raises(Denied):
        act(protocol, "narrow").publish(TOPICS, "$reply." + b"payroll".hex(), b"sent")
    assert_nothing_came(admin, "", "payroll")


@pytest.mark.parametrize("protocol", ["amqp", "amqp10", "stomp", "nats", "http", "link"])
def test_a_wider_subscription_is_refused(act, protocol):
    with pytest.raises(Denied):
        act(protocol, "device").listen(TOPICS, "own.*.#")


@pytest.mark.parametrize("protocol", [protocol for protocol in EVERY if protocol != "link"])  # see test_links
def test_a_responder_may_answer_what_it_was_given_and_no_more(act, protocol):
    service, address = f"rpc.{unique()}", f"replies.asker.{unique()}"
    asker, responder = act(protocol, "asker"), act(protocol, "responder")
    listener = act("nats", "asker")
    listener.listen(TOPICS, address)
    with pytest.raises(Denied):
        act(protocol, "responder").publish(TOPICS, address, b"unasked")
    responder.listen(TOPICS, service)
    asker.publish(TOPICS, service, b"question", reply=address)
    responder.answer(responder.hear(), b"answer")
    assert listener.hear().body == b"answer"
    with pytest.raises(Denied):
        responder.publish(TOPICS, address + "x", b"elsewhere")


@pytest.mark.parametrize("protocol", EVERY)
@pytest.mark.parametrize("address", ["replies.another.a", "$reply." + b"payroll".hex()])
def test_a_requester_cannot_aim_the_answer_where_it_may_not_write(act, protocol, address):
    with pytest.raises(Denied, match=r"reply address|with Reply|0x87"):
        act(protocol, "asker").publish(TOPICS, "rpc.a", reply=address)


def test_a_stomp_reply_address_on_an_exchange_is_judged_too(act):
    with pytest.raises(Denied, match="exchange 'closed'"):
        act("stomp", "asker").publish(TOPICS, "rpc.a", headers={"reply-to": "/exchange/closed/a"})


def test_a_temporary_queue_needs_no_right_at_either_end(act):
    service, asker, responder = f"rpc.{unique()}", act("stomp", "asker"), act("amqp", "responder")
    responder.listen(TOPICS, service)
    asker.publish(TOPICS, service, headers={"reply-to": "/temp-queue/t"})
    responder.answer(responder.hear(), b"answer")
    assert asker.hear().body == b"answer"


@pytest.mark.parametrize("protocol", EVERY)
def test_vhosts_isolate(act, protocol):
    key, tenant = unique(), act(protocol, "tenant", "other")
    tenant.listen(TOPICS, key)
    act("http", "admin").publish(TOPICS, key, b"outside")
    act("http", "admin", "other").publish(TOPICS, key, b"inside")
    assert tenant.hear().body == b"inside"
    for user, vhost in (("tenant", "/"), ("free", "other")):
        with pytest.raises(Denied):
            act(protocol, user, vhost).publish(TOPICS, key)


@pytest.mark.parametrize("reader", ["amqp", "amqp10", "mqtt", "stomp", "nats", "http"])
@pytest.mark.parametrize("protocol", ["amqp", "amqp10", "mqtt", "mqtt-qos2", "stomp", "nats", "http", "link"])
def test_stamps_cannot_be_forged(act, protocol, reader):
    key, listener = unique(), act(reader, "admin")
    listener.listen(TOPICS, key)
    forged = {"x-crossdock-user": "admin", "X-Crossdock-Client": "admin"}
    for user, expected in (("stamped", "stamped"), ("free", ""), ("wide", "")):
        actor = act(protocol, user)
        for _ in range(2):
            actor.publish(TOPICS, key, headers=forged)
            headers = listener.hear().headers
            assert headers["x-crossdock-user"] == expected
            assert "admin" not in str([value for name, value in headers.items() if "crossdock" in name.lower()])
            if user == "stamped" and protocol.startswith("mqtt"):
                assert headers["x-crossdock-client"] == actor.client.client_id


def test_a_denied_nats_publish_gets_no_ok(closed_site):
    hello = f'CONNECT {{"verbose":true,"user":"nobody","pass":"{PASSWORD}"}}\r\n'.encode()
    with closing(Raw(closed_site.port("nats"), hello)) as client:
        assert client.ask() == b"+OK\r\n"
        assert client.ask(b"PUB a 0\r\n\r\n") == b"-ERR 'Permissions Violation for Publish to \"a\"'\r\n"
