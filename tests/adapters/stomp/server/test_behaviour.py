"""What crossdock and RabbitMQ must both do."""

import time

import pytest

from tests.adapters.stomp.server.clients import Raw, StompRefusal, unique
from tests.support.wait import wait_until

VERSIONS = ["1.0", "1.1", "1.2"]
DURABLE = {"durable": "true", "auto-delete": "false"}


@pytest.fixture
def queue():
    return f"/queue/{unique()}"


@pytest.fixture
def topic():
    return f"/topic/{unique()}"


def filled(client, destination, count, headers=None):
    for number in range(count):
        client.send(destination, b"%d" % number, headers)
    return client


@pytest.mark.parametrize("version", VERSIONS)
def test_a_queue_keeps_messages_until_they_are_acknowledged(connect, queue, version):
    client = filled(connect(version), queue, 2)
    assert client.connected["version"] == version
    subscription = client.subscribe(queue, "client")
    first, second = client.take(), client.take()
    assert (first.body, second.body) == (b"0", b"1")
    assert first.headers.items() >= {"destination": queue, "subscription": subscription, "redelivered": "false"}.items()
    assert ("ack" in first.headers) == (version == "1.2")
    assert first.headers["message-id"] != second.headers["message-id"]
    client.ack(first)
    client.cut()

    other = connect(version)
    other.subscribe(queue)
    again = other.take()
    assert (again.body, again.headers["redelivered"]) == (b"1", "true")
    assert other.drain(queue) == []


def test_the_highest_common_version_is_chosen(broker, opened):
    client = opened(Raw(broker.port("stomp"), None))
    client.write("STOMP\naccept-version:1.0,1.1,9.9\nlogin:guest\npasscode:guest\n\n\0")
    assert client.expect("CONNECTED").headers["version"] == "1.1"


def test_an_unknown_version_is_refused_with_the_known_ones(broker, opened):
    client = opened(Raw(broker.port("stomp"), None))
    client.write("CONNECT\naccept-version:2.0\n\n\0")
    assert client.expect("ERROR").headers["version"] == "1.0,1.1,1.2"


@pytest.mark.parametrize("body", [b"", b"\xff\0\xfe\n\n\0", bytes(range(256)) * 4096], ids=["empty", "binary", "1MiB"])
def test_bodies_are_unchanged(connect, queue, body):
    client = connect()
    client.subscribe(queue)
    client.send(queue, body)
    assert client.take().body == body


@pytest.mark.parametrize("version", ["1.1", "1.2"])
def test_headers_are_unchanged(connect, queue, version):
    headers = {
        "content-type": "text/plain;charset=utf-8",
        "content-encoding": "identity",
        "correlation-id": "c:1",
        "amqp-message-id": "m1",
        "reply-to": "/queue/answers",
        "persistent": "true",
        "priority": "4",
        "expiration": "600000",
        "timestamp": "1700000000",
        "type": "reading",
        "app-id": "meter",
        "user-id": "guest",
        "größe": " 二 a:b\nc\\n ",
    }
    client = connect(version)
    client.subscribe(queue)
    client.send(queue, b"x", headers)
    assert client.take().headers.items() >= headers.items()


def test_framing_variants(broker, opened, queue):
    """Heartbeats between frames, CRLF, a repeated header, an escaped name, and a body without a length."""
    client = opened(Raw(broker.port("stomp")))
    client.write(f"\n\r\nSUBSCRIBE\r\nid:1\r\ndestination:{queue}\r\n\r\n\0\n\n")
    client.write(f"SEND\r\ndestination:{queue}\r\nk:first\r\nk:second\r\na\\cb:x\\ry\r\n\r\nline\r\n\r\nmore\0")
    frame = client.expect("MESSAGE")
    assert (frame.headers["k"], frame.headers["a:b"], frame.body) == ("first", "x\ry", b"line\r\n\r\nmore")


def test_version_1_0_needs_no_subscription_id(broker, opened, queue):
    client = opened(Raw(broker.port("stomp"), "1.0"))
    client.write(f"SUBSCRIBE\ndestination: {queue}\n\n\0SEND\ndestination: {queue}\n\nhello\0")
    frame = client.expect("MESSAGE")
    assert frame.body == b"hello"
    assert "subscription" not in frame.headers
    client.write(f"UNSUBSCRIBE\ndestination:{queue}\nreceipt:gone\n\n\0")
    assert client.expect("RECEIPT").headers["receipt-id"] == "gone"


def test_topics_match_wildcards_and_reach_every_subscriber(connect, topic):
    one, rest, sender = connect(), connect(), connect()
    one.subscribe(f"{topic}.*.temp")
    rest.subscribe(f"{topic}.#")
    sender.send(f"{topic}.a.b.temp", b"deep")
    sender.send(f"{topic}.a%2Fb.temp", b"near")
    frame = one.take()
    assert (frame.body, frame.headers["destination"]) == (b"near", f"{topic}.a%2Fb.temp")
    assert rest.bodies(2) == [b"deep", b"near"]


def test_a_topic_keeps_nothing_for_later_subscribers(connect, topic):
    client = filled(connect(), topic, 1)
    client.subscribe(topic)
    assert client.drain(topic) == []


def test_exchange_destinations(connect):
    key, client = unique(), connect()
    client.subscribe(f"/exchange/amq.direct/{key}")
    client.send("/exchange/amq.direct/other", b"no")
    client.send(f"/exchange/amq.direct/{key}", b"yes")
    frame = client.take()
    assert (frame.body, frame.headers["destination"]) == (b"yes", f"/exchange/amq.direct/{key}")
    client.subscribe("/exchange/amq.fanout")
    client.send("/exchange/amq.fanout", b"all")
    assert client.take().headers["destination"] == "/exchange/amq.fanout"


def test_a_queue_has_three_names(connect):
    name, client = unique(), connect()
    client.send(name, b"bare")
    client.send(f"/amq/queue/{name}", b"existing")
    client.send(f"/queue/{name}", b"created")
    client.subscribe(f"/amq/queue/{name}")
    assert client.bodies(3) == [b"bare", b"existing", b"created"]


def test_sending_to_a_missing_queue_does_not_create_it(connect):
    name, client = unique(), connect()
    client.send(f"/amq/queue/{name}", b"lost")
    with pytest.raises(StompRefusal, match=f"no queue '{name}'"):
        client.subscribe(f"/amq/queue/{name}")


@pytest.mark.parametrize("destination", ["/elsewhere/a", "/topic/a/b", "/exchange/missing/a", "/temp-queue/a"])
@pytest.mark.parametrize("verb", ["send", "subscribe"])
def test_bad_destinations_are_refused(connect, destination, verb):
    with pytest.raises(StompRefusal, match=r"destination|no exchange 'missing'|temp-queue"):
        getattr(connect(), verb)(destination)


def test_consumers_share_a_queue(connect, queue):
    first, second = connect(), connect()
    for client in (first, second):
        client.subscribe(queue, "client", {"prefetch-count": "2"})
    filled(first, queue, 4)
    assert sorted(first.bodies(2) + second.bodies(2)) == [b"0", b"1", b"2", b"3"]


def test_a_consumer_of_higher_priority_is_served_first(connect, queue):
    low, high = connect(), connect()
    low.subscribe(queue, headers={"x-priority": "-1"})
    high.subscribe(queue, headers={"x-priority": "5"})
    filled(low, queue, 4)
    assert high.bodies(4) == [b"0", b"1", b"2", b"3"]


@pytest.mark.parametrize(("mode", "left"), [("client", [b"2"]), ("client-individual", [b"0", b"2"])])
def test_acknowledgement_modes(connect, queue, mode, left):
    client = filled(connect(), queue, 3)
    client.subscribe(queue, mode)
    client.ack([client.take() for _ in range(3)][1])
    client.disconnect()
    other = connect()
    other.subscribe(queue)
    assert other.bodies(len(left)) == left
    assert other.drain(queue) == []


def test_auto_mode_needs_no_acknowledgement(connect, queue):
    client = filled(connect(), queue, 1)
    client.subscribe(queue)
    assert client.take().body == b"0"
    client.disconnect()
    other = connect()
    other.subscribe(queue)
    assert other.drain(queue) == []


def test_prefetch_limits_what_is_unacknowledged(connect, queue):
    client = filled(connect(), queue, 4)
    client.subscribe(queue, "client-individual", {"prefetch-count": "2"})
    first, _ = client.take(), client.take()
    client.ack(first)
    assert client.take().body == b"2"
    other = connect()
    other.subscribe(queue)
    assert other.drain(queue) == [b"3"]


@pytest.mark.parametrize("version", ["1.1", "1.2"])
def test_nack_requeues_or_dead_letters(connect, queue, version):
    graves, client = unique(), connect(version)
    client.subscribe(f"/topic/{graves}")
    settings = {"x-dead-letter-exchange": "amq.topic", "x-dead-letter-routing-key": graves}
    client.subscribe(queue, "client-individual", settings)
    client.send(queue, b"bad", {"mine": "kept", "expiration": "600000"})
    client.nack(client.take())
    again = client.take()
    assert (again.headers["destination"], again.headers["redelivered"]) == (queue, "true")
    client.nack(again, requeue="false")
    dead = client.take()
    assert dead.body == b"bad"
    expected = {"destination": f"/topic/{graves}", "mine": "kept", "x-first-death-reason": "rejected"}
    assert dead.headers.items() >= expected.items()
    assert "expiration" not in dead.headers


def test_unsubscribing_stops_deliveries(connect, queue):
    client = connect()
    client.call("unsubscribe", client.subscribe(queue))
    client.send(queue, b"later")
    other = connect()
    other.subscribe(queue)
    assert other.drain(queue) == [b"later"]


def test_a_subscription_id_is_used_once(connect, queue):
    client = connect()
    client.subscribe(queue, id="same")
    with pytest.raises(StompRefusal, match="already exists"):
        client.subscribe(queue, id="same")


def test_a_durable_subscription_collects_until_it_is_deleted(connect, topic):
    sender, client = connect(), connect()
    client.subscribe(topic, headers=DURABLE, id="mine")
    client.disconnect()
    sender.send(topic, b"while away")
    client = connect()
    client.subscribe(topic, headers=DURABLE, id="mine")
    assert client.take().body == b"while away"
    client.call("unsubscribe", "mine", headers=DURABLE)
    sender.send(topic, b"after deletion")
    client.subscribe(topic, headers=DURABLE, id="mine")
    assert client.drain(topic) == []


def test_a_named_subscription_queue_is_shared(connect, topic):
    name, first, second = unique(), connect(), connect()
    for client in (first, second):
        client.subscribe(topic, "client", {"x-queue-name": name, "prefetch-count": "1", **DURABLE})
    filled(first, topic, 3)
    assert sorted(first.bodies(1) + second.bodies(1)) == [b"0", b"1"]
    third = connect()
    third.subscribe(f"/amq/queue/{name}")
    assert third.take().body == b"2"


def test_max_length_drops_the_oldest(connect, queue):
    client = filled(connect(), queue, 4, {"x-max-length": "2"})
    client.subscribe(queue)
    assert client.bodies(2) == [b"2", b"3"]


def test_priorities_order_a_queue(connect, queue):
    client = connect()
    for priority in "132":
        client.send(queue, priority, {"x-max-priority": "5", "priority": priority})
    client.subscribe(queue)
    assert client.bodies(3) == [b"3", b"2", b"1"]


@pytest.mark.parametrize("header", ["x-message-ttl", "expiration"])
def test_messages_expire(connect, queue, header):
    graves, client = unique(), connect()
    client.subscribe(f"/topic/{graves}")
    settings = {"x-dead-letter-exchange": "amq.topic", "x-dead-letter-routing-key": graves}
    client.send(queue, b"old", {header: "20", **settings})
    assert client.take().headers["x-first-death-reason"] == "expired"


def test_a_queue_cannot_be_described_in_two_ways(connect, queue):
    connect().send(queue, headers={"x-max-length": "5"})
    with pytest.raises(StompRefusal, match=r"max.length"):
        connect().subscribe(queue, headers={"x-max-length": "6"})


def test_an_exclusive_queue_belongs_to_one_connection(connect, queue):
    settings = {"exclusive": "true", "durable": "false", "auto-delete": "true"}
    connect().subscribe(queue, headers=settings)
    with pytest.raises(StompRefusal, match="exclusive"):
        connect().subscribe(queue, headers=settings)


def test_nobody_sends_under_another_name(connect, queue):
    with pytest.raises(StompRefusal, match=r"user.id"):
        connect().send(queue, headers={"user-id": "admin"})


def test_a_reply_comes_back_through_a_temporary_queue(connect, queue):
    worker, caller = connect(), connect()
    worker.subscribe(queue)
    for number in "12":
        caller.send(queue, b"question", {"reply-to": "/temp-queue/answers", "correlation-id": number})
    requests = [worker.take().headers for _ in range(2)]
    assert requests[0]["reply-to"] == requests[1]["reply-to"]
    assert requests[0]["reply-to"].startswith("/reply-queue/")
    worker.send(requests[1]["reply-to"], b"answer", {"correlation-id": requests[1]["correlation-id"]})
    reply = caller.take()
    assert reply.body == b"answer"
    assert reply.headers.items() >= {"subscription": "/temp-queue/answers", "correlation-id": "2"}.items()


def test_a_transaction_publishes_at_its_commit_or_never(connect, queue):
    client = connect()
    client.subscribe(queue)
    for name in ("kept", "dropped"):
        client.call("begin", name)
        client.connection.send(queue, f"{name} 1", transaction=name)
        client.connection.send(queue, f"{name} 2", transaction=name)
    assert client.drain(queue) == []
    client.call("abort", "dropped")
    client.call("commit", "kept")
    assert client.drain(queue) == [b"kept 1", b"kept 2"]
    with pytest.raises(StompRefusal, match="transaction"):
        client.call("commit", "kept")


def test_a_receipt_within_a_transaction_waits_for_the_commit(connect, queue):
    client = connect()
    client.call("begin", "t")
    client.connection.send(queue, b"x", transaction="t", receipt="inside")
    client.send(queue, b"its receipt comes first")
    client.connection.commit("t")
    assert client.answer().headers["receipt-id"] == "inside"


def test_acknowledgements_in_a_transaction(connect, queue):
    client = filled(connect(), queue, 3)
    client.subscribe(queue, "client-individual")
    for name in ("committed", "aborted", "left open"):
        client.call("begin", name)
        client.connection.ack(client.take().headers["ack"], transaction=name)
    client.call("commit", "committed")
    client.call("abort", "aborted")
    client.disconnect()
    other = connect()
    other.subscribe(queue)
    assert other.bodies(2) == [b"1", b"2"]


def test_heartbeats_flow_and_a_silent_client_is_dropped(broker, opened, connect, queue):
    live = connect(heartbeats=(1000, 0))
    live.subscribe(queue)
    silent = opened(Raw(broker.port("stomp"), headers="heart-beat:100,100\n"))
    began = time.monotonic()
    assert silent.connected["heart-beat"] == "1000,1000"
    wait_until(lambda: silent.read() is None)
    assert time.monotonic() - began > 1
    assert b"\0\n" in silent.received
    assert live.drain(queue) == []
