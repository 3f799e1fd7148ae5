"""The same tests, with Qpid Proton, against crossdock and RabbitMQ."""

import contextlib
import random
import secrets
import uuid

import pika
import pytest
from proton import (
    UNDESCRIBED,
    Array,
    ConnectionException,
    Data,
    Delivery,
    Described,
    Message,
    int32,
    symbol,
    timestamp,
    ubyte,
    ulong,
)
from proton.reactor import AtMostOnce, Filter
from proton.utils import LinkDetached

from tests.adapters.amqp10.clients import Setting, connected, data, send, take

OFFSET = symbol("rabbitmq:stream-offset-spec")


@pytest.fixture(scope="module")
def crossdock(make_module_site):
    return make_module_site("users: {admin: {password: admin}}", ("amqp",))


@pytest.fixture(params=["crossdock", "rabbitmq"])
def port(request):
    return request.getfixturevalue(request.param).port("amqp")


@pytest.fixture
def client(port):
    with connected(port, "admin", "admin", max_frame_size=4096) as connection:
        yield connection


@pytest.fixture
def older(port):
    """A channel of AMQP 0-9-1."""
    login = pika.PlainCredentials("admin", "admin")
    with pika.BlockingConnection(pika.ConnectionParameters("127.0.0.1", port, "/", login)) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        yield channel


def declare(older, **arguments):
    name = "t" + secrets.token_hex(6)
    older.queue_declare(name, durable=True, arguments={f"x-{k.replace('_', '-')}": v for k, v in arguments.items()})
    return name, f"/queues/{name}"


def test_sections_and_types_survive(client, older):
    _, address = declare(older)
    sender, receiver = client.create_sender(address), client.create_receiver(address)
    typed = {"i": int32(-5), "u": ubyte(7), "s": symbol("a"), "t": timestamp(1234), "id": uuid.uuid4(), "n": None}
    for body in ("grüß", {"a": [ulong(1), 2.5]}, random.Random(0).randbytes(400_000)):
        sent = Message(body, id=ulong(9), subject="s", group_id="g", durable=True, priority=7, properties=typed)
        sent.annotations = {symbol("x-note"): int32(3)}
        assert send(sender, sent) == Delivery.ACCEPTED
        got = take(receiver)
        assert (got.body, got.id, got.subject, got.group_id) == (body, 9, "s", "g")
        assert (got.durable, got.priority, got.annotations["x-note"]) == (True, 7, 3)
        assert repr(got.properties) == repr(typed)


def test_addresses_and_what_a_publisher_is_told(client, older):
    name, address = declare(older, max_length=2, overflow="reject-publish")
    older.queue_bind(name, "amq.direct", f"{name}/é")
    keyed, anonymous = client.create_sender(f"/exchanges/amq.direct/{name}%2F%C3%A9"), client.create_sender(None)
    assert send(keyed, data(b"1")) == Delivery.ACCEPTED
    assert send(anonymous, data(b"2", address=address)) == Delivery.ACCEPTED
    assert send(anonymous, data(b"3", address=address)) == Delivery.REJECTED
    assert send(anonymous, data(b"4", address="/exchanges/amq.direct/nobody")) == Delivery.RELEASED
    receiver = client.create_receiver(address)
    first, second = take(receiver), take(receiver)
    assert (first.body, second.body) == (b"1", b"2")
    assert (first.annotations["x-exchange"], first.annotations["x-routing-key"]) == ("amq.direct", f"{name}/é")
    for missing in ("/queues/missing", "/exchanges/missing/a"):
        with pytest.raises(LinkDetached, match="amqp:not-found"):
            client.create_sender(missing)


def test_the_four_outcomes(client, older):
    dead, dead_address = declare(older)
    _, address = declare(older, queue_type="quorum", dead_letter_exchange="", dead_letter_routing_key=dead)
    sender, receiver = client.create_sender(address), client.create_receiver(address, credit=0)
    send(sender, data(b"a"))
    assert receiver.receive().first_acquirer
    receiver.release(delivered=False)
    released = receiver.receive()
    assert released.body == b"a"
    receiver.fetcher.unsettled[0].local.failed = True
    receiver.settle(Delivery.MODIFIED)
    again = receiver.receive()
    assert (again.delivery_count, again.first_acquirer) == (1, False)
    receiver.reject()
    send(sender, data(b"b"))
    receiver.receive()
    receiver.fetcher.unsettled[0].local.undeliverable = True
    receiver.settle(Delivery.MODIFIED)
    for body in (b"c", b"d"):
        send(sender, data(body))
        assert take(receiver).body == body
    letters = client.create_receiver(dead_address)
    for body in (b"a", b"b"):
        letter = take(letters)
        assert (letter.body, letter.annotations["x-first-death-reason"]) == (body, "rejected")


def test_credit_and_drain(client, older):
    name, address = declare(older)
    for number in range(5):
        older.basic_publish("", name, b"%d" % number)
    receiver = client.create_receiver(address, credit=0)
    for credit, total in ((2, 2), (10, 5), (3, 5)):
        receiver.link.drain(credit)
        client.wait(lambda total=total: not receiver.link.draining() and receiver.fetcher.has_message >= total)
        assert (receiver.fetcher.has_message, receiver.link.credit) == (total, 0)
        assert older.queue_declare(name, passive=True).method.message_count == 5 - total
    receiver.close()
    assert take(client.create_receiver(address, name="again")).body == b"0"


def test_settled_delivery_past_the_first_credit(client, older):
    _, address = declare(older)
    sender = client.create_sender(address, options=AtMostOnce())
    for number in range(1100):
        sender.link.send(data(b"%d" % number))
    receiver = client.create_receiver(address, credit=200, options=AtMostOnce())
    for number in range(1100):
        message = receiver.receive()  # its body is a view, valid only while the message lives
        assert message.body == b"%d" % number
    assert not receiver.fetcher.unsettled
    receiver.close()
    sender.send(data(b"last"))
    assert take(client.create_receiver(address, name="again")).body == b"last"


def test_a_dynamic_node_takes_replies_and_ends_with_its_link(client):
    temporary = Array(UNDESCRIBED, Data.SYMBOL, symbol("temporary-queue"))  # RabbitMQ insists on it
    options = Setting(lambda link: link.source.capabilities.put_object(temporary))
    replies = client.create_receiver(None, dynamic=True, options=options)
    address = replies.link.remote_source.address
    anonymous = client.create_sender(None)
    assert send(anonymous, data(b"answer", address=address)) == Delivery.ACCEPTED
    assert take(replies).body == b"answer"
    replies.close()
    assert send(anonymous, data(b"late", address=address)) == Delivery.RELEASED


def test_stream_offsets(client, older):
    _, address = declare(older, queue_type="stream")
    sender = client.create_sender(address)
    for number in range(3):
        send(sender, data(b"%d" % number))

    def reader(spec):
        options = Filter({OFFSET: Described(OFFSET, spec)})
        return client.create_receiver(address, credit=10, name=repr(spec), options=options)

    for spec, offset in (("first", 0), (ulong(1), 1), ("last", 2), (timestamp(1000), 0)):
        got = take(reader(spec))
        assert (got.body, got.annotations["x-stream-offset"]) == (b"%d" % offset, offset)
    following = reader("next")
    send(sender, data(b"3"))
    assert take(following).annotations["x-stream-offset"] == 3


def test_to_and_from_amqp_0_9_1(client, older):
    name, address = declare(older)
    sent = data(b"a", id="1", correlation_id="c", durable=True, priority=3, ttl=600, properties={"n": ulong(5)})
    send(client.create_sender(address), sent)
    _, got, body = older.basic_get(name, auto_ack=True)
    assert (body, got.message_id, got.correlation_id, got.headers["n"]) == (b"a", "1", "c", 5)
    assert (got.delivery_mode, got.priority, got.expiration) == (2, 3, "600000")
    got.headers, got.timestamp = {"n": 5, "x-a": "b"}, 1000
    older.basic_publish("", name, b"b", got)
    back = take(client.create_receiver(address))
    assert (back.body, back.id, back.correlation_id, back.properties) == (b"b", "1", "c", {"n": 5})
    assert (back.durable, back.priority, back.ttl, back.creation_time) == (True, 3, 600, 1000)
    assert back.annotations["x-a"] == "b"


def test_logins_and_vhosts(port):
    for password, vhost in (("wrong", "/"), ("admin", "missing")):
        with pytest.raises(ConnectionException), connected(port, "admin", password, virtual_host=f"vhost:{vhost}") as c:
            c.create_sender(None)
    with connected(port, "admin", "admin", virtual_host="vhost:/") as connection:
        assert "ANONYMOUS-RELAY" in str(connection.conn.remote_offered_capabilities)


def test_a_quiet_connection_is_kept_alive(port):
    with connected(port, "admin", "admin", heartbeat=2) as connection:
        frames_before = connection.conn.transport.frames_input
        connection.wait(lambda: connection.conn.transport.frames_input > frames_before)
        connection.create_sender(None)


# The differences that the manual names.


@pytest.fixture
def is_rabbitmq(port, crossdock):
    return port != crossdock.port("amqp")


def test_how_returned_and_dead_messages_differ(is_rabbitmq, client, older):
    dead, dead_address = declare(older)
    _, address = declare(older, queue_type="quorum", dead_letter_exchange="", dead_letter_routing_key=dead)
    send(client.create_sender(address), data(b"a"))
    receiver = client.create_receiver(address, credit=0)
    receiver.receive()
    receiver.fetcher.unsettled[0].local.annotations = {symbol("x-opt-why"): "busy"}
    receiver.settle(Delivery.MODIFIED)
    again = receiver.receive()
    assert ("x-opt-why" in again.annotations, again.first_acquirer) == (is_rabbitmq, not is_rabbitmq)
    receiver.reject()
    assert ("x-opt-deaths" if is_rabbitmq else "x-death") in take(client.create_receiver(dead_address)).annotations


def test_how_publishing_differs(is_rabbitmq, client, older):
    (name, address), (copy, _) = declare(older), declare(older)
    sender = client.create_sender(address)
    send(sender, Message("text", annotations={symbol("x-cc"): [copy]}))
    assert older.basic_get(name, auto_ack=True)[2] == (b"\0Sw\xa1\4text" if is_rabbitmq else b"text")
    assert (older.basic_get(copy, auto_ack=True)[0] is not None) == is_rabbitmq
    older.queue_delete(name)
    if is_rabbitmq:
        with pytest.raises(LinkDetached, match="resource-deleted"):
            client.wait(lambda: False)
    else:
        assert send(sender, data(b"")) == Delivery.RELEASED


def test_how_another_user_id_is_refused(is_rabbitmq, client):
    sender = client.create_sender("/exchanges/amq.topic/a")
    with pytest.raises(LinkDetached, match="unauthorized-access") if is_rabbitmq else contextlib.nullcontext():
        assert send(sender, data(b"", user_id=b"another")) == Delivery.REJECTED


def test_how_addresses_differ(is_rabbitmq, client):
    def attaches(create, address, **options):
        try:
            create(address, **options)
        except LinkDetached:
            return False
        return True

    assert attaches(client.create_sender, "/topic/a") == is_rabbitmq
    assert attaches(client.create_sender, "t" + secrets.token_hex(6)) == is_rabbitmq
    assert attaches(client.create_receiver, "/exchanges/amq.topic/a") != is_rabbitmq
    assert attaches(client.create_receiver, None, dynamic=True) != is_rabbitmq
