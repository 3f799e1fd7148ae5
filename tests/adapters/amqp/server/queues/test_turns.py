"""Queues that share a window take turns, whichever window it is."""

import contextlib
import sys
from collections import Counter

import kombu
import pytest

from adapters.amqp import frames as amqp_frames
from adapters.amqp.methods import Method
from adapters.amqp10 import frames
from adapters.amqp10_format.encode import NULL, TRUE, composite, encode, string, uint
from adapters.amqp10_format.values import Described, Symbol
from tests.adapters.amqp.server import celery_app
from tests.adapters.amqp.server.support import Bare, unique, url
from tests.adapters.amqp10.clients import Raw as Amqp10
from tests.adapters.mqtt.server import raw as mqtt
from tests.adapters.stomp.server.clients import Raw as Stomp
from tests.support import amqp
from tests.support.process import Process
from tests.support.wait import wait_until

MARKS = "ABC"
OFFSET = "rabbitmq:stream-offset-spec"


def full_queues(channel, count, size=1, kind="classic"):
    """Three, whose bodies are made of A, B and C."""
    queues = [channel.queue(queue_type=kind) for _ in MARKS]
    publisher = channel.another(confirms=False)
    for queue, mark in zip(queues, MARKS, strict=True):
        publisher.publish(queue, *[mark * size] * count)
    for queue in queues:
        channel.wait_for_count(queue, count)
    return queues


def assert_shared(marks, least=0.25):
    counts = Counter(marks)
    assert all(counts[mark] >= least * len(marks) for mark in MARKS), counts


@pytest.mark.parametrize("prefetch", [1, 10])
def test_a_kombu_consumer_gets_a_third_from_each_queue(broker, channel, prefetch):
    queues, marks = [kombu.Queue(name, no_declare=True) for name in full_queues(channel, 300)], []

    def work(message):
        marks.append(message.body if isinstance(message.body, str) else message.body.decode())
        message.ack()

    with kombu.Connection(url(broker)) as connection:
        consumer = connection.Consumer(queues, on_message=work, prefetch_count=prefetch)
        with consumer:
            while len(marks) < 300:
                connection.drain_events(timeout=30)
    assert_shared(marks[:300])


@pytest.mark.slow
def test_a_celery_worker_takes_from_each_of_its_queues(site, tmp_path):
    queues, log = [unique("celery") for _ in MARKS], tmp_path / "worker.log"
    with celery_app.make_app(url(site), queues[0]) as app:
        for queue, mark in zip(queues, MARKS, strict=True):
            for _ in range(30):
                app.tasks["add"].apply_async(("mark-", mark), queue=queue)
    env = {"AMQP_URL": url(site), "QUEUE": queues[0], "C_FORCE_ROOT": "1"}
    worker = Process([sys.executable, celery_app.__file__, f"--queues={','.join(queues)}"], log, env)
    try:
        wait_until(lambda: log.read_text().count(": 'mark-") >= 30, 90, show=log.read_text)
    finally:
        worker.kill()
    assert_shared([rest[0] for rest in log.read_text().split(": 'mark-")[1:31]])


def test_a_delivery_rate_is_shared_by_quick_and_slow_consumers(make_site, open_channel):
    users = "users: {admin: {password: admin, role: admin}, slow: {password: slow, rate: {deliver: 300/s}}}"
    site = make_site(users, ["amqp"])
    queues, marks = full_queues(open_channel(site), 5000), []
    channel = open_channel(site, login=("slow", "slow"))
    for queue, prefetch in zip(queues, (0, 5, 50), strict=True):
        channel.basic_qos(prefetch_count=prefetch)
        channel.basic_consume(
            queue, lambda on, how, _, body: (marks.append(body.decode()), on.basic_ack(how.delivery_tag))
        )
    # The first takes the second's worth that was there, and all while the others wait for a client that is held up.
    while len(marks) < 700 or min(marks[-300:].count(mark) for mark in MARKS) < 30:
        assert marks.count("A") < 4500, Counter(marks)
        channel.connection.process_data_events(1)


def test_the_feeds_of_an_mqtt_client_share_its_receive_maximum(site):
    topics = [unique().replace(".", "/") for _ in MARKS]
    with contextlib.closing(mqtt.Raw(site.port("mqtt"), 5)) as client:
        client.open(unique(), properties=b"\x21\0\2")
        client.subscribe(topics[0], 1)
        for topic in topics[1:]:
            client.subscribe(f"$share/workers/{topic}", 1)
        for topic, mark in zip(topics, MARKS, strict=True):
            amqp.publish(site, topic.replace("/", "."), [mark.encode()] * 300, "amq.topic")
        marks = []
        for _ in range(300):
            delivery = client.receive()
            marks.append(delivery.payload.decode())
            client.send(mqtt.ack(mqtt.PUBACK, delivery.packet_id))
    assert_shared(marks)


def test_the_links_of_an_amqp_1_0_session_share_its_window(site, own):
    queues, marks = full_queues(own, 300), []
    with contextlib.closing(Amqp10(site.port("amqp"), window=0)) as client:
        for handle, queue in enumerate(queues):
            client.attach(handle, f"/queues/{queue}", receives=True)
            client.flow(window=0, handle=handle, credit=1000)
        while len(marks) < 300:
            client.flow(seen=len(marks), window=5)
            marks += [MARKS[client.expect(frames.TRANSFER)[0][0]] for _ in range(5)]
    assert_shared(marks)


def read_by_amqp(site, queues, is_stream):
    with Bare(site, receive_buffer=1 << 16) as client:
        client.open().send(1, Method.BASIC_QOS, 0, 1000, False)
        for queue in queues:
            start = {"x-stream-offset": "first"} if is_stream else {}
            client.send(1, Method.BASIC_CONSUME, queue, b"", False, False, False, True, start)
        while True:
            kind, payload = client.frame()
            if kind == amqp_frames.BODY:
                yield chr(payload[0])


def read_by_stomp(site, queues, is_stream):
    client = Stomp(site.port("stomp"), receive_buffer=1 << 16)
    with client.socket:
        for queue in queues:
            start = "x-stream-offset:first\n" if is_stream else ""
            client.write(
                f"SUBSCRIBE\nid:{queue}\ndestination:/amq/queue/{queue}\nack:client\nprefetch-count:1000\n{start}\n\0"
            )
        while True:
            yield chr(client.expect("MESSAGE").body[0])


def read_by_amqp_1_0(site, queues, is_stream):
    """Each link is on a session of its own, so only the socket is shared."""
    with contextlib.closing(Amqp10(site.port("amqp"), frame_max=1 << 17)) as client:
        requests = []
        first = encode({Symbol(OFFSET): Described(Symbol(OFFSET), "first")})
        for number, queue in enumerate(queues, 1):
            source = composite(frames.SOURCE, string(f"/queues/{queue}"), *[NULL] * 6, first if is_stream else NULL)
            window = uint(0), uint(1 << 20), uint(0), uint(1000)
            requests += [
                frames.frame(number, composite(code, *fields))
                for code, *fields in (
                    (frames.BEGIN, NULL, uint(0), uint(1 << 20), uint(1000)),
                    (frames.ATTACH, string(queue), uint(0), TRUE, NULL, NULL, source, NULL),
                    (frames.FLOW, *window, uint(0), uint(0), uint(1 << 20)),
                )
            ]
        client.socket.sendall(b"".join(requests))
        while True:
            code, _, payload = client.read()
            if code == frames.TRANSFER:
                yield chr(payload[-1])


@pytest.mark.parametrize("read", [read_by_amqp, read_by_stomp, read_by_amqp_1_0])
@pytest.mark.parametrize("kind", ["classic", "stream"])
def test_the_consumers_of_a_connection_share_its_socket(site, own, read, kind):
    queues = full_queues(own, 400, 60_000, kind)
    with contextlib.closing(read(site, queues, kind == "stream")) as arriving:
        marks = [next(arriving) for _ in range(400)]
    for queue in queues:
        own.queue_delete(queue)
    assert_shared(marks[100:], 0.15)
