"""Slow disks, crashes, and clients that say nothing or read nothing."""

import select

import psutil
import pytest

from tests.adapters.stomp.server.clients import Client, Raw, Tab, unique
from tests.support import faults
from tests.support.wait import wait_until

BIG = b"x" * (256 << 10)


@pytest.fixture(scope="module")
def faulty(make_module_site):
    return make_module_site("", ("stomp", "http"), launcher=faults.LAUNCHER)


def has_input(site, client):
    """After a round trip by another connection, which the site serves no sooner than what this one has sent."""
    assert site.http("GET", "/healthz").status == 200
    return bool(select.select([client.socket], [], [], 0)[0])


@pytest.mark.parametrize("in_transaction", [False, True])
def test_a_receipt_waits_for_the_commit(faulty, opened, in_transaction):
    client, body = opened(Raw(faulty.port("stomp"))), unique()
    send = f"SEND\ndestination:/queue/{unique()}\npersistent:true\n"
    frames = f"{send}receipt:r\n\n{body}\0"
    if in_transaction:
        frames = f"BEGIN\ntransaction:t\n\n\0{send}transaction:t\n\n{body}\0COMMIT\ntransaction:t\nreceipt:r\n\n\0"
    with faults.Faults(faulty).commits_held(body.encode()) as fault:
        client.write(frames)
        fault.wait_for_held_commit()
        assert not has_input(faulty, client)
    assert client.expect("RECEIPT").headers["receipt-id"] == "r"


def test_what_has_a_receipt_survives_a_kill(faulty, opened):
    queue, topic, durable = f"/queue/{unique()}", f"/topic/{unique()}", {"durable": "true"}
    client = opened(Client(faulty.port("stomp")))
    client.subscribe(topic, headers=durable, id="d")
    client.call("unsubscribe", "d")
    for destination, body in ((queue, b"acknowledged"), (queue, b"queued"), (topic, b"collected")):
        client.send(destination, body, {"persistent": "true", "note": "a:b"})
    client.subscribe(queue, "client-individual")
    client.ack(client.take())
    faulty.restart(hard=True)

    client = opened(Client(faulty.port("stomp")))
    client.subscribe(queue)
    assert client.drain(queue) == [b"queued"]
    client.subscribe(topic, headers=durable, id="d")
    frame = client.take()
    assert (frame.body, frame.headers["note"]) == (b"collected", "a:b")


@pytest.mark.parametrize(("last", "answer"), [("DISCONNECT", "RECEIPT"), ("ABORT", "ERROR")])
def test_a_blocked_site_takes_acknowledgements_and_keeps_the_order(faulty, opened, last, answer):
    source, target, fault = f"/queue/{unique()}", f"/queue/{unique()}", faults.Faults(faulty)
    reader, client = opened(Client(faulty.port("stomp"))), opened(Raw(faulty.port("stomp")))
    reader.subscribe(target)
    reader.send(source, b"first")
    reader.send(source, b"second")
    client.write(f"SUBSCRIBE\nid:1\ndestination:{source}\nack:client\nprefetch-count:1\n\n\0")
    first, logged = client.expect("MESSAGE"), faulty.log_size()
    fault.set_free_space(1 << 20)
    try:
        wait_until(lambda: "publishers are blocked" in faulty.log(logged))
        client.write(
            f"SEND\ndestination:{target}\nreceipt:1\n\nalone\0"
            f"BEGIN\ntransaction:t\n\n\0SEND\ndestination:{target}\ntransaction:t\n\ninside\0"
            f"COMMIT\ntransaction:t\nreceipt:2\n\n\0ACK\nid:{first.headers['ack']}\nreceipt:3\n\n\0"
            f"{last}\nreceipt:4\n\n\0"
        )
        assert client.expect("MESSAGE").body == b"second"
        assert not has_input(faulty, client)
        assert reader.messages.empty()
    finally:
        fault.set_free_space(None)
    answers = [(frame.command, frame.headers["receipt-id"]) for frame in iter(client.read, None)]
    assert answers == [("RECEIPT", "1"), ("RECEIPT", "2"), ("RECEIPT", "3"), (answer, "4")]
    assert reader.bodies(2) == [b"alone", b"inside"]


@pytest.mark.slow
def test_clients_that_never_log_in_are_dropped(crossdock, raw, opened):
    silent, unfinished = raw(None), raw(None)
    unfinished.write("CONNECT\nlogin:")
    for client in (opened(Tab(crossdock.port("http"), None)), silent, unfinished):
        client.expect_error("no CONNECT arrived")


@pytest.mark.parametrize(("kind", "protocol"), [(Raw, "stomp"), (Tab, "http")])
def test_a_subscriber_that_never_reads_costs_bounded_memory_and_holds_up_nobody(make_site, opened, kind, protocol):
    site, count = make_site("", ("stomp", "http")), 600  # 150 MiB
    subscribe = "SUBSCRIBE\nid:1\ndestination:/topic/flood\nreceipt:r\n\n\0"
    stuck, healthy = opened(kind(site.port(protocol), receive_buffer=4096)), opened(Raw(site.port("stomp")))
    for client in (stuck, healthy):
        client.write(subscribe)
        client.expect("RECEIPT")
    process = psutil.Process(site.pid)
    before = process.memory_info().rss
    for _ in range(count):
        healthy.write(b"SEND\ndestination:/topic/flood\n\n%b\0" % BIG)
        assert healthy.expect("MESSAGE").body == BIG
        healthy.received.clear()
    assert process.memory_info().rss - before < 80 << 20
    site.stop()
    assert "dropped" in site.log()
    assert "slow subscriber" in site.log()


def test_many_subscriptions_do_not_multiply_what_is_unsent(faulty, opened):
    topic, stuck = f"/topic/{unique()}", opened(Raw(faulty.port("stomp"), receive_buffer=4096))
    for number in range(300):
        stuck.write(f"SUBSCRIBE\nid:{number}\ndestination:{topic}\n\n\0")
    stuck.write("BEGIN\ntransaction:t\nreceipt:subscribed\n\n\0")
    stuck.expect("RECEIPT")
    process = psutil.Process(faulty.pid)
    before = process.memory_info().rss
    opened(Client(faulty.port("stomp"))).send(topic, BIG * 2)
    assert stuck.expect("MESSAGE").body == BIG * 2
    assert process.memory_info().rss - before < 50 << 20


def test_one_backlog_does_not_starve_a_slow_clients_other_subscriptions(raw):
    bulk, urgent, count = f"/queue/{unique()}", f"/queue/{unique()}", 120
    slow, sender = raw(receive_buffer=1 << 16), raw()
    slow.write(
        f"SUBSCRIBE\nid:bulk\ndestination:{bulk}\n\n\0SUBSCRIBE\nid:urgent\ndestination:{urgent}\nreceipt:r\n\n\0"
    )
    slow.expect("RECEIPT")
    sender.write(b"SEND\ndestination:%b\n\n%b\0" % (bulk.encode(), BIG) * count)
    sender.write(f"SEND\ndestination:{urgent}\nreceipt:r\n\n\0")
    sender.expect("RECEIPT")
    assert "urgent" in [slow.expect("MESSAGE").headers["subscription"] for _ in range(count // 2)]


@pytest.mark.parametrize(("kind", "protocol"), [(Raw, "stomp"), (Tab, "http")])
def test_a_queue_waits_for_a_consumer_that_pauses(crossdock, opened, raw, kind, protocol):
    queue, count = f"/queue/{unique()}", 80
    slow, sender = opened(kind(crossdock.port(protocol), receive_buffer=1 << 16)), raw()
    slow.write(f"SUBSCRIBE\nid:1\ndestination:{queue}\nreceipt:r\n\n\0")
    slow.expect("RECEIPT")
    for number in range(count):
        sender.write(b"SEND\ndestination:%b\nn:%d\n\n%b\0" % (queue.encode(), number, BIG))
    sender.write("DISCONNECT\nreceipt:bye\n\n\0")
    sender.expect("RECEIPT")
    assert [int(slow.expect("MESSAGE").headers["n"]) for _ in range(count)] == list(range(count))


def test_shutdown_tells_the_clients(faulty, opened):
    plain, tab = opened(Raw(faulty.port("stomp"))), opened(Tab(faulty.port("http")))
    faulty.restart()
    for client in (plain, tab):
        client.expect_error("shutting down")
    assert tab.protocol.close_rcvd.code == 1001
