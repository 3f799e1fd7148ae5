"""Bad input, logins, and where crossdock chooses otherwise than RabbitMQ."""

import pytest

from tests.adapters.stomp.server.clients import Client, Raw, StompRefusal, unique

SEND = "SEND\ndestination:/topic/t\n"
SUBSCRIBE = "SUBSCRIBE\nid:1\ndestination:/topic/t\n"
BAD_FRAMES = [
    ("HELLO\n\n\0", "'HELLO' is not a STOMP command"),
    ("MESSAGE\n\n\0", "only a server"),
    ("CONNECT\n\n\0", "already logged in"),
    ("DISCONNECT\n\0", "before the empty line"),
    ("SEND\n\n\0", "needs the header 'destination'"),
    ("SEND\ndestination:/queue/\n\n\0", "lacks a name"),
    (f"SEND\ndestination:/queue/{'q' * 256}\n\n\0", "longer than 255"),
    ("SEND\ndestination:/queue/amq.mine\n\n\0", "reserved prefix"),
    ("SEND\ndestination:/queue/%FF\n\n\0", "not UTF-8"),
    (b"SEND\nk:\xff\n\n\0", "must be UTF-8"),
    (SEND + "no colon\n\n\0", "a colon"),
    (SEND + "k:\\t\n\n\0", "undefined escape"),
    (SEND + "content-length:-1\n\n\0", "'content-length' must be"),
    (SEND + "content-length:1\n\né\0", "count bytes"),
    (SEND + "content-length:2097153\n\n", "limit of 2097152"),
    (SEND + "\n" + "x" * (3 << 20), "limit of 2097152"),
    (SEND + "k:" + "v" * 70_000, "limit of 65536"),
    (SEND + "priority:256\n\n\0", "'priority' must be"),
    (SEND + "expiration:soon\n\n\0", "'expiration' must be"),
    (SEND + "transaction:t\n\n\0", "no transaction 't'"),
    (SUBSCRIBE + "ack:never\n\n\0", "'ack' must be"),
    (SUBSCRIBE + "prefetch-count:-1\n\n\0", "'prefetch-count' must be"),
    (SUBSCRIBE + "x-priority:high\n\n\0", "'x-priority' must be"),
    (SUBSCRIBE + "durable:yes\n\n\0", "true or false"),
    (SUBSCRIBE + "x-message-ttl:1h\n\n\0", "'x-message-ttl' must be"),
    (SUBSCRIBE + "x-overflow:spill\n\n\0", "x-overflow"),
    ("SUBSCRIBE\ndestination:/topic/t\ndurable:true\n\n\0", "needs the header 'id'"),
    (f"SUBSCRIBE\nid:1\ndestination:/topic/a{'.a' * 201}\n\n\0", "more than 201 levels"),
    ("".join(f"SUBSCRIBE\nid:{n}\ndestination:/topic/{'a' * 60_000}\n\n\0" for n in range(18)), "bytes of patterns"),
    ("UNSUBSCRIBE\nid:a\\nb\n\n\0", "no subscription 'a\\nb'"),
    ("ACK\n\n\0", "needs the header 'id'"),
    ("NACK\nid:someone.1.2\n\n\0", "not delivered on this connection"),
    ("BEGIN\ntransaction:t\n\n\0" * 2, "already begun"),
    ("ABORT\n\n\0", "needs the header 'transaction'"),
]


@pytest.mark.parametrize(("data", "cause"), BAD_FRAMES, ids=[cause for _, cause in BAD_FRAMES])
def test_a_bad_frame_gets_its_cause_and_ends_only_that_connection(raw, data, cause):
    bystander, client = raw(), raw()
    client.write(data)
    client.expect_error(cause)
    bystander.write(SEND + "receipt:alive\n\n\0")
    bystander.expect("RECEIPT")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (SEND + "\n\0", "before CONNECT"),
        ("CONNECT\nheart-beat:often\n\n\0", "two numbers"),
        ("CONNECT\ncontent-length:2000\n\n", "limit of 1024"),
        ("CONNECT\nhost:plnt\n\n\0", "vhost 'plnt' not found"),
        ("GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", "not a STOMP command"),
    ],
)
def test_a_bad_start(raw, data, cause):
    client = raw(None)
    client.write(data)
    client.expect_error(cause)


def test_an_error_follows_the_earlier_receipts_and_nothing_after_it_counts(raw, connect_here):
    queue, client = f"/queue/{unique()}", raw(None)
    client.write(
        "CONNECT\naccept-version:1.2\n\n\0"
        f"SEND\ndestination:{queue}\npersistent:true\nreceipt:1\n\nbefore\0"
        "SEND\ndestination:/exchange/missing\nreceipt:2\n\n\0"
        f"SEND\ndestination:{queue}\nreceipt:3\n\nafter\0"
    )
    client.expect("CONNECTED")
    assert client.expect("RECEIPT").headers == {"receipt-id": "1"}
    assert client.expect_error("no exchange 'missing'").headers["receipt-id"] == "2"
    reader = connect_here()
    reader.subscribe(queue)
    assert reader.drain(queue) == [b"before"]


def test_a_client_may_send_and_leave_without_waiting(raw, connect_here):
    queue, client = f"/queue/{unique()}", raw(None)
    client.write(f"CONNECT\n\n\0SEND\ndestination:{queue}\n\nhasty\0")
    client.cut()
    reader = connect_here()
    reader.subscribe(queue)
    assert reader.take().body == b"hasty"


def test_the_host_header_or_the_login_chooses_the_vhost(connect_here):
    queue = f"/queue/{unique()}"
    connect_here(vhost="plant").send(queue, b"by host")
    connect_here("1.0", ("plant:guest", "guest")).send(queue, b"by login")
    connect_here(vhost="broker.example.org").send(queue, b"default")
    for vhost, bodies in (("plant", [b"by host", b"by login"]), ("/", [b"default"])):
        reader = connect_here(vhost=vhost)
        reader.subscribe(queue)
        assert reader.drain(queue) == bodies


def test_logins(make_site, opened):
    site = make_site("users:\n  ann: {password: 'p:\\n w'}\nvhosts:\n  plant: {}", ("stomp",))
    port, login = site.port("stomp"), ("ann", "p:\\n w")
    for version in ("1.0", "1.2"):  # stomp.py sends CONNECT for one and STOMP for the other
        opened(Client(port, version, login)).send("/topic/t")
    with pytest.raises(StompRefusal, match="access to vhost 'plant' refused"):
        Client(port, login=login, vhost="plant")
    for headers, cause in (("login:ann\npasscode:secret-guess\n", "wrong user name"), ("", "needs a user name")):
        client = opened(Raw(port, None))
        client.write(f"CONNECT\n{headers}\n\0{SEND}receipt:1\n\n\0")
        client.expect_error(cause)
    assert "secret-guess" not in site.log()


def test_message_id_on_send_is_the_id_and_delivery_headers_cannot_be_forged(connect_here):
    queue, client = f"/queue/{unique()}", connect_here()
    subscription = client.subscribe(queue)
    client.send(queue, b"", {"message-id": "m1", "subscription": "other", "ack": "7", "timestamp": "noon"})
    headers = client.take().headers
    expected = {"amqp-message-id": "m1", "subscription": subscription, "x-original-ack": "7", "timestamp": "noon"}
    assert headers.items() >= expected.items()
    assert not {"ack", "receipt"} & set(headers)


def test_a_1_0_subscriber_gets_no_escapes_but_those_for_line_breaks(raw):
    queue, old, new = f"/queue/{unique()}", raw("1.0"), raw()
    new.write(f"SEND\ndestination:{queue}\nurl:http\\c//a\\\\b\nlines:a\\nforged\\c1\n\n\0")
    old.write(f"SUBSCRIBE\ndestination:{queue}\n\n\0")
    assert old.expect("MESSAGE").headers.items() >= {"url": "http://a\\b", "lines": "a\\nforged:1"}.items()


def test_a_queue_from_the_route_file_is_used_as_it_is(connect_here):
    client = connect_here()
    client.subscribe("/queue/declared", id="s")
    assert client.drain("/queue/declared") == []


def test_only_a_subscriptions_own_queue_is_deleted_with_it(connect_here):
    name, topic, client = unique(), f"/topic/{unique()}", connect_here()
    client.subscribe(f"/queue/{name}", id="s")
    client.call("unsubscribe", "s", durable="true")
    client.subscribe(f"/amq/queue/{name}")

    client.subscribe(topic, headers={"durable": "true"}, id="d")
    client.call("unsubscribe", "d")
    client.send(topic, b"kept without auto-delete:false")
    client.subscribe(topic, headers={"durable": "true"}, id="d")
    assert client.drain(topic) == [b"kept without auto-delete:false"]
    client.call("unsubscribe", "d")
    client.send(topic, b"deleted without subscribing again")
    client.call("unsubscribe", "d", destination=topic, durable="true")
    client.subscribe(topic, headers={"durable": "true"}, id="d")
    assert client.drain(topic) == []


def test_a_consumer_hears_that_its_queue_was_deleted(connect_here):
    topic, owner, other = f"/topic/{unique()}", connect_here(), connect_here()
    for client in (owner, other):
        client.subscribe(topic, headers={"durable": "true"}, id="d")
    owner.call("unsubscribe", "d", durable="true")
    with pytest.raises(StompRefusal, match="queue was deleted") as refusal:
        other.answer()
    assert refusal.value.headers["subscription"] == "d"


def test_a_delivery_can_be_answered_after_unsubscribing(connect_here):
    queue, client = f"/queue/{unique()}", connect_here()
    subscription = client.subscribe(queue, "client-individual")
    client.send(queue, b"done")
    client.send(queue, b"given back")
    done, given_back = client.take(), client.take()
    client.call("unsubscribe", subscription)
    client.ack(done)
    client.nack(given_back)
    client.subscribe(queue, id=subscription)
    assert client.drain(queue) == [b"given back"]


def test_a_temporary_queue_ends_with_its_connection_and_a_late_reply_is_harmless(connect_here):
    queue, worker, caller = f"/queue/{unique()}", connect_here(), connect_here()
    worker.subscribe(queue)
    caller.send(queue, headers={"reply-to": "/temp-queue/t"})
    address = worker.take().headers["reply-to"]
    caller.disconnect()
    worker.send(address)
    with pytest.raises(StompRefusal, match="no queue"):
        worker.subscribe(address)


def test_a_cumulative_ack_covers_one_subscription_and_may_be_repeated(connect_here):
    first, second, client = f"/queue/{unique()}", f"/queue/{unique()}", connect_here()
    for queue in (first, second):
        client.subscribe(queue, "client")
        client.send(queue, queue)
        last = client.take()
    client.ack(last)
    client.ack(last)
    client.disconnect()
    reader = connect_here()
    reader.subscribe(first)
    assert reader.drain(first) == [first.encode()]


@pytest.mark.parametrize("asks", ["SEND\ndestination:/topic/t\n", "DISCONNECT\n"])
def test_no_receipt_follows_a_refused_message(raw, asks):
    client = raw()
    send = f"SEND\ndestination:/queue/{unique()}\nx-max-length:1\nx-overflow:reject-publish\n\n\0"
    client.write(f"{send * 3}{asks}receipt:all\n\n\0")
    assert client.expect_error("a full queue refused 2").headers["receipt-id"] == "all"


@pytest.mark.parametrize(
    ("destination", "cause", "published"),
    [("/exchange/missing", "no exchange", []), ("/queue/never-room", "refused 1 of the transaction's 2", [b"made"])],
)
def test_a_failed_commit_acknowledges_nothing(connect_here, destination, cause, published):
    source, target, client = f"/queue/{unique()}", f"/queue/{unique()}", connect_here()
    client.send(source, b"work")
    client.subscribe(source, "client")
    client.call("begin", "t")
    client.ack(client.take(), transaction="t")
    client.connection.send(target, b"made", transaction="t")
    client.connection.send(
        destination, b"", transaction="t", headers={"x-max-length": 0, "x-overflow": "reject-publish"}
    )
    with pytest.raises(StompRefusal, match=cause):
        client.call("commit", "t")
    reader = connect_here()
    reader.subscribe(source)
    assert reader.take().body == b"work"
    reader.subscribe(target)
    assert reader.drain(target) == published


def test_subscriptions_are_bounded(raw):
    queue, client = unique(), raw()
    client.write("".join(f"SUBSCRIBE\nid:{number}\ndestination:{queue}\n\n\0" for number in range(10_000)))
    client.write(f"{SEND}receipt:room so far\n\n\0{SEND}reply-to:/temp-queue/one-more\n\n\0")
    client.expect("RECEIPT")
    client.expect_error("at most 10000")


def test_open_transactions_are_bounded_and_give_their_room_back(raw):
    def holding(mebibytes):
        client = raw()
        client.write("BEGIN\ntransaction:t\n\n\0" + f"{SEND}transaction:t\n\n{'x' * (1 << 20)}\0" * mebibytes)
        client.write(SEND + "receipt:held\n\n\0")
        return client

    holding(33).expect_error("larger than the limit of 33554432")
    holders = [holding(30), holding(30)]
    for holder in holders:
        holder.expect("RECEIPT")
    holding(5).expect_error("no room for more open transactions")
    for holder in holders:
        holder.write("DISCONNECT\nreceipt:bye\n\n\0")
        holder.expect("RECEIPT")
    holding(5).expect("RECEIPT")
