"""/ws, for STOMP and MQTT."""

import socket
import time

import pytest
from websockets.exceptions import InvalidStatus
from websockets.frames import Opcode
from websockets.sync.client import connect

from tests.adapters.stomp.server.clients import PATIENCE, Tab, unique
from tests.support.mqtt import V5, V31, V311, MqttClient

ROUTES = """
listen:
  http:
    - address: ${HTTP_PORT}
      origins: ["https://app.example.org"]
      vhost: plant
    - address: ${ADMIN_PORT}
      serve: [admin, links]
  stomp: ${STOMP_PORT}
vhosts:
  plant:
    queues:
      only-here: {}
"""


@pytest.fixture
def tab(crossdock, opened):
    return lambda *args, **options: opened(Tab(crossdock.port("http"), *args, **options))


@pytest.fixture(scope="module")
def configured(make_module_site):
    return make_module_site(ROUTES)


def handshake(port, host="127.0.0.1", **options):
    """The status, and the subprotocol or the body. `host` goes in the request only: the connection is to loopback."""
    with socket.create_connection(("127.0.0.1", port)) as plain:
        try:
            with connect(f"ws://{host}:{port}/ws", sock=plain, proxy=None, open_timeout=PATIENCE, **options) as opened:
                return 101, opened.subprotocol
        except InvalidStatus as refusal:
            return refusal.response.status_code, refusal.response.body.decode()


@pytest.mark.parametrize(
    ("offered", "chosen"),
    [
        (["v12.stomp", "v11.stomp"], "v12.stomp"),
        (["chat", "v10.stomp"], "v10.stomp"),
        (["mqtt"], "mqtt"),
        (["mqttv3.1"], "mqttv3.1"),
        (None, None),
    ],
)
def test_the_first_known_subprotocol_is_chosen(crossdock, offered, chosen):
    assert handshake(crossdock.port("http"), subprotocols=offered) == (101, chosen)


def test_an_unknown_subprotocol_is_refused_with_the_known_ones(crossdock):
    status, body = handshake(crossdock.port("http"), subprotocols=["amqp"])
    assert status == 400
    assert "v12.stomp" in body
    assert "mqtt" in body


def test_no_subprotocol_means_stomp(crossdock):
    with connect(f"ws://127.0.0.1:{crossdock.port('http')}/ws", proxy=None) as plain:
        plain.send("CONNECT\n\n\0")
        assert plain.recv(PATIENCE).startswith("CONNECTED\n")


@pytest.mark.parametrize(
    ("host", "origin", "status"),
    [
        ("127.0.0.1", None, 101),
        ("127.0.0.1", "http://127.0.0.1:{port}", 101),
        ("127.0.0.1", "http://localhost:5173", 101),
        ("localhost", "http://[::1]:8000", 101),
        ("127.0.0.1", "https://other.example", 403),
        ("127.0.0.1", "http://localhost.other.example", 403),
        ("127.0.0.1", "null", 403),
        ("other.example", "http://other.example:{port}", 403),
    ],
)
def test_the_default_origins(crossdock, host, origin, status):
    port = crossdock.port("http")
    assert handshake(port, host, origin=origin and origin.format(port=port))[0] == status


@pytest.mark.parametrize(
    ("origin", "status"),
    [("https://app.example.org", 101), ("http://app.example.org", 403), ("http://localhost:5173", 403)],
)
def test_listed_origins(configured, origin, status):
    assert handshake(configured.port("http"), origin=origin)[0] == status


def test_only_a_listener_for_clients_serves_it(configured):
    assert handshake(configured.port("admin"))[0] in (403, 404)


def test_the_listeners_vhost_applies(configured, opened):
    client = opened(Tab(configured.port("http")))
    client.write("SUBSCRIBE\nid:1\ndestination:/amq/queue/only-here\nreceipt:found\n\n\0")
    client.expect("RECEIPT")


def test_c3_each_frame_is_one_message_and_binary_only_if_it_must_be(tab, connect_here):
    topic, client, sender = f"/topic/{unique()}", tab(), connect_here()
    client.write(f"SUBSCRIBE\nid:1\ndestination:{topic}\nreceipt:r\n\n\0")
    client.expect("RECEIPT")
    client.events.clear()
    sender.call("begin", "together")
    for body in ("größe".encode(), b"\xff\0\xfe"):
        sender.connection.send(topic, body, transaction="together")
    sender.call("commit", "together")
    assert [client.expect("MESSAGE").body for _ in range(2)] == ["größe".encode(), b"\xff\0\xfe"]
    text, binary = client.events
    assert (text.opcode, binary.opcode) == (Opcode.TEXT, Opcode.BINARY)
    assert binary.data.endswith(b"\ncontent-length:3\n\n\xff\0\xfe\0")


def test_b1_an_error_is_readable_before_the_close(tab):
    client = tab()
    client.write("SUBSCRIBE\nid:1\ndestination:/exchange/missing/key\n\n\0")
    client.expect_error("no exchange 'missing'")
    assert [event.opcode for event in client.events[-2:]] == [Opcode.TEXT, Opcode.CLOSE]
    assert client.protocol.close_rcvd.code == 1000


def test_b2_pongs_stand_in_for_heartbeats_and_a_dead_peer_is_dropped(tab):
    throttled, dead = (tab(headers="heart-beat:1000,0\n") for _ in range(2))
    dead.answers_pings = False
    until = time.monotonic() + 4  # twice what silence is allowed
    while time.monotonic() < until:
        assert {event.opcode for event in throttled.pump()} == {Opcode.PING}
    throttled.write("DISCONNECT\nreceipt:alive\n\n\0")
    throttled.expect("RECEIPT")
    dead.expect_error("no heartbeat")


def test_frames_need_not_line_up_with_messages(tab):
    destination, client = f"/queue/{unique()}", tab()
    data = f"SUBSCRIBE\nid:1\ndestination:{destination}\n\n\0SEND\ndestination:{destination}\n\nin pieces\0".encode()
    client.protocol.send_binary(data[:7], fin=False)
    client.protocol.send_ping(b"between")
    client.protocol.send_continuation(data[7:-4], fin=True)
    client.write(data[-4:])
    assert client.expect("MESSAGE").body == b"in pieces"
    assert [event.data for event in client.events if event.opcode is Opcode.PONG] == [b"between"]


def test_what_precedes_the_close_is_published(tab, connect_here):
    destination, client, reader = f"/queue/{unique()}", tab(None), connect_here()
    client.protocol.send_text(f"CONNECT\n\n\0SEND\ndestination:{destination}\n\nlast words\0".encode())
    client.protocol.send_close(1001)
    client.flush()
    reader.subscribe(destination)
    assert reader.take().body == b"last words"
    assert client.read() is None
    assert client.protocol.close_rcvd.code == 1001


def test_a_body_may_reach_the_limit_and_then_gets_stomps_error(tab):
    client = tab()
    client.write(f"SEND\ndestination:/topic/t\nreceipt:r\n\n{'x' * (2 << 20)}\0")
    client.expect("RECEIPT")
    client.write(f"SEND\ndestination:/topic/t\n\n{'x' * (2 << 20)}y\0")
    client.expect_error("larger than the limit")


@pytest.mark.parametrize(
    ("version", "data", "code"),
    [
        (None, b"\x82\xff" + (300 << 10).to_bytes(8), 1009),
        ("1.2", b"\x82\xff" + (4 << 20).to_bytes(8), 1009),
        ("1.2", b"\x81\x01x", 1002),
    ],
    ids=["large before login", "large", "unmasked"],
)
def test_a_bad_websocket_frame_is_refused_from_its_header(tab, version, data, code):
    client = tab(version)
    client.socket.sendall(data)
    assert client.read() is None
    assert client.protocol.close_rcvd.code == code


def test_pings_from_a_peer_that_never_reads_are_not_all_answered(tab):
    client, count = tab(receive_buffer=4096), 100_000
    client.protocol.send_ping(b"p" * 125)
    client.socket.sendall(b"".join(client.protocol.data_to_send()) * count)
    client.protocol.send_ping(b"last")
    client.flush()
    while client.events[-1].data != b"last":
        client.pump()
    assert len(client.events) < count


@pytest.mark.parametrize("version", [V31, V311, V5])
def test_mqtt(crossdock, tab, version):
    name, page, large = unique(), tab(), bytes(range(256)) * 2048
    page.write(f"SUBSCRIBE\nid:1\ndestination:/topic/{name}.up\nreceipt:r\n\n\0")
    page.expect("RECEIPT")
    with MqttClient(crossdock.port("http"), name, version=version, websocket_path="/ws") as device:
        device.subscribe(f"{name}/down")
        device.publish(f"{name}/up", large)
        assert page.expect("MESSAGE").body == large
        page.write(f"SEND\ndestination:/topic/{name}.down\n\nplain text\0")
        assert device.payloads(1) == [b"plain text"]
