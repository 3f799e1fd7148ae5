"""Bad input, logins, limits, and clients that misbehave."""

import pika
import psutil
import pytest

from tests.adapters.mqtt.server import raw
from tests.support.mqtt import V311, RefusedError
from tests.support.wait import wait_until

ROUTES = """
limits: {message_size: 64KiB, buffer: 100KiB}
users:
  ann: {password: a, vhosts: [/, plant]}
  bob: {password: b}
vhosts:
  plant: {}
queues:
  tight: {bind: {topic: tight}, max_length: 1, overflow: reject}
"""
ANN = {"user": "ann", "password": "a"}


@pytest.fixture(scope="module")
def strict(make_module_site):
    return make_module_site(ROUTES)


def publish5(topic="t", properties=b"", qos=0, **options):
    return raw.publish(topic, b"", qos, level=5, properties=properties, **options)


# The packet, our reason code, and words of the reason.
BROKEN = {
    "long length": (b"\x30\xff\xff\xff\xff\x01", 0x81, "four bytes"),
    "qos 3": (raw.packet(0x36, raw.string("t"), b"\0\1\0"), 0x81, "flags"),
    "id 0": (publish5(qos=1, packet_id=0), 0x81, "packet id"),
    "cut topic": (raw.packet(0x30, b"\0\x09t"), 0x81, "cut off"),
    "empty topic": (publish5(""), 0x90, "empty"),
    "wildcard": (publish5("a/+"), 0x90, "wildcard"),
    "deep topic": (publish5("a" + "/" * 300), 0x90, "levels"),
    "nul": (publish5("a\0"), 0x81, "U+0000"),
    "not utf-8": (publish5(b"\xff"), 0x81, "UTF-8"),
    "surrogate": (publish5(b"\xed\xa0\x80"), 0x81, "UTF-8"),
    "newline in a property": (publish5(properties=b"\x26\0\1a\0\1\n"), 0x81, "U+000A"),
    "unknown property": (publish5(properties=b"\x7f\0"), 0x81, "property 127"),
    "property twice": (publish5(properties=b"\x01\0\x01\0"), 0x82, "twice"),
    "alias 0": (publish5(properties=b"\x23\0\0"), 0x94, "cannot be 0"),
    "high alias": (publish5(properties=b"\x23\xff\xff"), 0x94, "above"),
    "unset alias": (publish5("", b"\x23\0\1"), 0x82, "never set"),
    "second connect": (raw.connect("x", 5), 0x82, "type 1"),
    "type 0": (b"\0\0", 0x82, "type 0"),
    "subscribe flags": (b"\x80" + raw.subscribe("t", 0, 5)[1:], 0x81, "flags"),
    "subscribe qos 3": (raw.subscribe("t", 3, 5), 0x81, "options"),
    "identifier 0": (raw.subscribe("t", 0, 5, b"\x0b\0"), 0x82, "cannot be 0"),
    "late expiry": (raw.packet(0xE0, b"\0", raw.listed(5, raw.LASTS_AN_HOUR)), 0x82, "expiry"),
}
# Mosquitto lets some of these pass, and has other limits.
BROKEN_HERE = {
    "suback": (raw.packet(0x90, b"\0\1\0\0"), 0x82, "type 9"),
    "shared no local": (raw.subscribe("$share/g/t", 4, 5), 0x82, "No Local"),
    "no filter": (raw.packet(0x82, b"\0\1\0"), 0x82, "no topic filter"),
    "wild response topic": (publish5(properties=b"\x08\0\1#"), 0x90, "response topic"),
    "ping with a body": (b"\xc0\1\0", 0x81, "too many"),
    "huge publish": (b"\x30\xff\xff\xff\x7f", 0x95, "limit"),
    "huge subscribe": (b"\x82\xff\xff\x7f", 0x95, "limit"),
    "huge properties": (publish5(properties=b"\x26\0\0\0\0" * 60_000), 0x95, "limit"),
}


@pytest.mark.parametrize("case", BROKEN)
def test_a_broken_packet_ends_its_connection(either, dial, name, case):
    client = dial(5).open(name)
    client.send(BROKEN[case][0], raw.PING)
    assert raw.PINGRESP not in [first >> 4 for first, _ in client.rest()]


@pytest.mark.parametrize("case", [*BROKEN, *BROKEN_HERE])
def test_a_broken_packet_is_explained_and_what_came_before_is_answered(dial, name, case):
    broken, code, words = (BROKEN | BROKEN_HERE)[case]
    bystander, client = dial().open(f"{name}-b"), dial(5).open(name, will=(name, "will", 0))
    bystander.subscribe(name)
    client.send(raw.publish(name, b"good", 1, level=5), broken)
    client.expect(raw.PUBACK)
    goodbye = client.expect(raw.DISCONNECT)
    assert goodbye[0] == code and words.encode() in goodbye
    assert client.rest() == []
    assert [bystander.receive().payload for _ in range(2)] == [b"good", b"will"]


@pytest.mark.parametrize(
    ("hello", "code"),
    [
        (raw.connect("a", 6), 1),
        (raw.connect("", 4, clean=False), 2),
        (raw.connect("", 3), 2),
        (raw.connect("a", 5, properties=b"\x15\0\5SCRAM"), 0x8C),
        (raw.connect("a", 4, will=("a/#", "", 0)), None),
        (raw.connect("a", 4, will=("a", "", 3)), None),
        (raw.PING, None),
    ],
    ids=["level", "no id", "no id in 3.1", "method", "will topic", "will qos", "no connect"],
)
def test_a_bad_connect_is_refused(either, dial, hello, code):
    client = dial()
    client.send(hello)
    assert [body[1] for _, body in client.rest()] == ([code] if code else [])


@pytest.mark.parametrize(
    ("hello", "words"), [(b"GET / HTTP/1.1\r\n", "b'GET / HT"), (b"\x10\xff\xff\xff\x7f", "268435455 bytes")]
)
def test_a_stranger_is_dropped_at_once_and_logged(crossdock, dial, hello, words):
    client = dial()
    client.send(hello)
    assert client.rest() == []
    wait_until(lambda: words in crossdock.log())


@pytest.mark.parametrize("pattern", ["a/#/b", "a+", "a/b#", "", "$share/g", "$share//a", "$share/+/a", "/" * 300])
def test_an_invalid_filter(dial, name, pattern):
    new, old = dial(5).open(f"{name}-5"), dial().open(name)
    assert new.subscribe(pattern) == 0x8F
    new.expect_nothing()
    old.send(raw.subscribe(pattern))
    assert old.rest() == []


def test_subscriptions_are_limited(dial, name):
    client = dial(5).open(name)
    client.send(raw.packet(0x82, b"\0\1\0", *(raw.string(f"{name}/{n}") + b"\0" for n in range(10_001))))
    assert client.expect(raw.SUBACK)[-10_001:] == bytes(10_000) + b"\x97"
    assert client.subscribe(f"{name}/0", 1) == 1


def test_the_servers_receive_maximum(connect, dial, name):
    limit, client = connect().told.ReceiveMaximum, dial(5).open(name)
    client.send(*(publish5(name, qos=2, packet_id=n + 1) for n in range(limit + 1)))
    *answers, (first, goodbye) = client.rest()
    assert (len(answers), first >> 4, goodbye[0]) == (limit, raw.DISCONNECT, 0x93)


def test_logins(strict, connect, version):
    for login in ({}, {"user": "ann", "password": "b"}, {"user": "nobody", "password": "a"}):
        with pytest.raises(RefusedError, match="0x86"):
            connect(to=strict, version=version, **login)
    with pytest.raises(RefusedError, match="0x87"):
        connect(to=strict, version=version, user="plant:bob", password="b")
    assert not connect(to=strict, version=version, **ANN).session_present


def test_a_session_belongs_to_its_user_and_vhost(strict, connect, name):
    own = connect(name, to=strict, clean=False, **ANN)
    own.subscribe(name, noLocal=True)
    other_user = connect(name, to=strict, clean=False, user="bob", password="b")
    other_vhost = connect(name, to=strict, clean=False, user="plant:ann", password="a")
    assert not other_user.session_present and not other_vhost.session_present
    assert other_vhost.publish(name, b"elsewhere") == 0x10
    other_user.publish(name, b"hello")
    assert own.receive().payload == b"hello"


def test_the_size_limit(strict, connect, name):
    client = connect(to=strict, **ANN)
    assert client.told.MaximumPacketSize == 65_536
    client.subscribe(name)
    client.publish(name, bytes(65_536))
    assert len(client.receive().payload) == 65_536
    client.send(name, bytes(65_537))
    assert client.wait_for_end() == 0x95


@pytest.mark.parametrize("qos", [1, 2])
def test_a_full_queue_never_looks_like_success(strict, connect, dial, name, qos):
    new, old = dial(5, to=strict).open(f"{name}-5", login=("ann", "a")), dial(to=strict).open(name, login=("ann", "a"))
    watcher, answer = connect(to=strict, **ANN), raw.PUBACK if qos == 1 else raw.PUBREC
    watcher.subscribe("tight", 2)
    with pika.BlockingConnection(pika.URLParameters(f"amqp://ann:a@127.0.0.1:{strict.port('amqp')}/%2F")) as amqp:
        channel = amqp.channel()
        channel.queue_purge("tight")
        old.send(*(raw.publish("tight", b"%d" % n, qos, n) for n in (1, 2, 3)))
        assert old.rest() == [(answer << 4, b"\0\1")]
        new.publish("tight", b"again", qos, 7)
        assert new.expect_ack(answer, 7) == 0x97
        assert channel.basic_get("tight", auto_ack=True)[2] == b"1"
        new.publish("tight", b"again", qos, 7)
        assert new.expect_ack(answer, 7) == 0
        assert channel.basic_get("tight", auto_ack=True)[2] == b"again"
    # At QoS 2 a refused message reaches nobody, or the retry would repeat it.
    watcher.publish("tight", b"end", 2)
    heard = [b"1", b"again", b"end"] if qos == 2 else [b"1", b"2", b"again", b"again", b"end"]
    assert watcher.payloads(len(heard)) == heard


def test_a_full_backlog_drops_its_oldest_and_says_so(make_site, connect):
    site = make_site("limits: {buffer: 1MiB}", ["mqtt", "http"])
    with connect("away", to=site, version=V311, clean=False) as away:
        away.subscribe("data")
    site.rewrite("limits: {buffer: 10000}")  # the limit also applies to sessions from before
    site.restart()
    publisher = connect(to=site)
    for number in range(15):
        publisher.publish("data", b"%1000d" % number)
    away = connect("away", to=site, version=V311, clean=False)
    assert [int(payload) for payload in away.payloads(10)] == list(range(5, 15))
    assert site.http("GET", "/v1/drops").json() == {"session backlog full": 5}
    site.stop()
    assert "queue 'amq.mqtt./away' dropped" in site.log()


def test_keep_alive(either, connect, dial, name):
    watcher, beating = connect(), connect(keep_alive=2)
    watcher.subscribe(name)
    silent = dial().open(name, keep_alive=2, will=(name, "silent", 0))
    assert silent.rest() == []
    beating.publish(name, b"alive")
    assert watcher.payloads(2) == [b"silent", b"alive"]


@pytest.mark.slow
def test_silent_clients_are_dropped(dial, name):
    mute, halting, idle, forgetful = dial(), dial(), dial().open(name), dial(5).open(f"{name}-5", keep_alive=1)
    halting.send(raw.connect(name)[:5])
    assert forgetful.expect(raw.DISCONNECT)[0] == 0x8D
    assert mute.rest() == halting.rest() == []
    idle.expect_nothing()  # it asked for no keep-alive


@pytest.mark.slow
def test_clients_that_never_read_cost_bounded_memory_and_hold_up_nobody(make_site, dial):
    site, count, body = make_site(protocols=["mqtt"], forked=False), 2500, bytes(64 << 10)
    stuck = [dial(to=site, receive_buffer=4096).open(f"stuck-{qos}") for qos in (0, 1)]
    for qos, client in enumerate(stuck):
        client.subscribe("flood", qos)
    reader = dial(to=site).open("reader")
    reader.subscribe("flood")
    before = psutil.Process(site.pid).memory_info().rss
    for number in range(count):
        reader.publish("flood", b"%4d" % number + body)
        assert int(reader.receive().payload[:4]) == number
    assert psutil.Process(site.pid).memory_info().rss - before < count * len(body) * 0.6
    assert [int(stuck[1].receive().payload[:4]) for _ in range(count)] == list(range(count))
    site.stop()
    assert "MQTT session '/stuck-0' dropped" in site.log()
