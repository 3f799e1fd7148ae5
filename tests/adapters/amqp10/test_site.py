"""What only crossdock promises: commits, restarts, links, limits and refusals."""

import contextlib
import secrets

import pytest
from proton import Delivery, Described, SSLDomain, Terminus, symbol
from proton.reactor import Copy, Filter, Selector
from proton.utils import LinkDetached

from adapters.amqp.server.server import AmqpServer
from adapters.amqp10 import frames
from adapters.amqp10.server import Amqp10Server
from adapters.amqp10_format.encode import FALSE, NULL, TRUE, composite, descriptor, encode, uint
from adapters.amqp10_format.sections import ANNOTATIONS, APPLICATION, split
from adapters.amqp10_format.values import Symbol
from broker.model.identity import Identity
from broker.model.stream_settings import StreamSettings
from broker.session.streams import MAX_UNSETTLED
from tests.adapters.amqp10.clients import Raw, Setting, connected, data, send, take
from tests.broker.rig import message
from tests.support import amqp, faults
from tests.support.certificates import Authority
from tests.support.wait import wait_until

# Wide encodings and a symbolic descriptor, which encoding anew would not keep.
BARE = (
    b"\0\xa3\x14amqp:properties:list\xd0\0\0\0\x0d\0\0\0\x01\x80\0\0\0\0\0\0\0\x07"
    b"\0\x53\x74\xc1\x09\x02\xa1\x01a\x71\0\0\0\x01"
    b"\0\x53\x75\xb0\0\0\0\x01x\0\x53\x75\xa0\x01y\0\x53\x78\xc1\x01\0"
)
DURABLE = composite(0x70, TRUE)
ROUTES = "limits: {message_size: 64KiB}\nstreams: {log: {}}\n"


@pytest.fixture(scope="module")
def here(make_module_site):
    return make_module_site(ROUTES, launcher=faults.LAUNCHER)


@pytest.fixture
def address(here):
    with amqp.channel(here) as channel:
        return "/queues/" + channel.queue_declare(secrets.token_hex(6), durable=True).method.queue


@pytest.fixture
def raw(here):
    with contextlib.ExitStack() as cleanup:
        yield lambda site=here, **options: cleanup.enter_context(contextlib.closing(Raw(site.port("amqp"), **options)))


def publisher(client, address, first=0):
    client.attach(0, address, first=first)
    assert client.expect(frames.FLOW)[0][6] > 0
    return client


def outcome(client):
    return client.expect(frames.DISPOSITION)[0][4].descriptor


def test_accepted_follows_the_commit_and_the_bytes_survive_a_kill_and_a_link(make_site, raw):
    far = make_site("site: far\nqueues: {in: {}}")
    far.stop()
    link = "shovels: {move: {from: {queue: out}, to: {remote: far, queue: in}}}"
    remotes = f"remotes: {{far: 'crossdock://127.0.0.1:{far.port('http')}'}}"
    near = make_site(f"site: near\nqueues: {{out: {{}}}}\n{remotes}\n{link}", launcher=faults.LAUNCHER)
    client = publisher(raw(near), "/queues/out")
    with faults.Faults(near).commits_held() as held:
        client.transfer(0, DURABLE + BARE)
        held.wait_for_held_commit()
        client.flow(echo=True)
        client.expect(frames.FLOW)
    assert outcome(client) == frames.ACCEPTED
    near.restart(hard=True)
    client = raw(far.start())
    client.attach(0, "/queues/in", receives=True)
    client.flow(handle=0, credit=1)
    assert client.expect(frames.TRANSFER)[1].endswith(BARE)


def test_credit_is_withheld_while_the_site_is_blocked(here, raw, address):
    early, late, logged = publisher(raw(), address), raw(), here.log_size()
    faults.Faults(here).set_free_space(1)
    try:
        wait_until(lambda: "publishers are blocked" in here.log(logged))
        late.attach(0, address)
        early.transfer(0, BARE)
        for client in (late, early):
            client.flow(echo=True)
            assert len(client.expect(frames.FLOW)[0]) == 4  # the session's, with no credit or outcome before it
    finally:
        faults.Faults(here).set_free_space(None)
    assert late.expect(frames.FLOW)[0][6] > 0
    assert outcome(early) == frames.ACCEPTED


def test_aborted_transfers_session_windows_and_settling_second(raw, address):
    client, whole = publisher(raw(window=1), address), data(b"x" * 600).encode()
    client.transfer(0, whole[:100], more=True)
    client.transfer(0, b"", aborted=True)
    client.transfer(1, whole[:100], more=True)
    client.transfer(1, whole[100:])
    assert client.expect(frames.DISPOSITION)[0][1:3] == [1, 1]
    client.attach(1, address, receives=True)
    client.flow(0, 1, handle=1, credit=5)
    fields, first = client.expect(frames.TRANSFER)
    assert fields[5] is True
    client.flow(1, 0, echo=True)
    client.expect(frames.FLOW)
    client.flow(1, 5)
    assert split(first + client.expect(frames.TRANSFER)[1])[2] == b"x" * 600
    client.flow(2, 5, handle=1, credit=5, echo=True)
    assert client.expect(frames.FLOW)[0][4:7] == [1, 1, 4]
    client.send(frames.DISPOSITION, TRUE, uint(0), uint(frames.SERIAL), FALSE, composite(frames.ACCEPTED))
    assert outcome(client) == frames.ACCEPTED


def test_two_deliveries_are_not_taken_for_one(here, raw, address):
    client, section = publisher(raw(), address), descriptor(0x75) + encode(b"x")
    client.transfer(0, section, more=True)
    client.transfer(1, section)
    assert client.condition(frames.DETACH) == "amqp:invalid-field"
    assert amqp.depth(here, address.removeprefix("/queues/")) == 0


def test_serial_numbers_wrap_around(raw, address):
    client = raw(first=frames.SERIAL)
    publisher(client, address, first=frames.SERIAL)
    for delivery in (frames.SERIAL, 0):
        client.transfer(delivery, BARE)
        assert client.expect(frames.DISPOSITION)[0][1:3] == [delivery, delivery]
    client.flow(handle=0, count=1, echo=True)
    flow = client.expect(frames.FLOW)[0]
    assert (flow[0], flow[5], flow[6]) == (1, 1, 1022)

    client.attach(1, address, receives=True)
    client.flow(handle=1, credit=frames.SERIAL, drain=True)
    for _ in range(2):
        client.expect(frames.TRANSFER)
    assert client.expect(frames.FLOW)[0][5:7] == [frames.SERIAL, 0]
    client.flow(2, handle=1, count=frames.SERIAL, credit=1)
    client.send(frames.DISPOSITION, TRUE, uint(0), uint(1), TRUE, composite(frames.RELEASED))
    client.expect(frames.TRANSFER)
    client.flow(2, handle=1, count=frames.SERIAL, credit=1, echo=True)  # sent before that transfer came
    assert client.expect(frames.FLOW)[0][5:7] == [0, 0]


def test_no_spelling_of_a_stamp_gets_through(raw, address):
    client = publisher(raw(), address)
    client.attach(1, address, receives=True)
    client.flow(handle=1, credit=1)
    annotations = descriptor(ANNOTATIONS) + encode({Symbol("X-Crossdock-User"): "admin", Symbol("x-a"): "kept"})
    client.transfer(0, annotations + descriptor(APPLICATION) + encode({b"x-crossdock-user": "admin"}), settled=True)
    _, values, _ = split(payload := client.expect(frames.TRANSFER)[1])
    assert b"admin" not in payload
    assert values[ANNOTATIONS][Symbol("x-a")] == "kept"


def test_idle_timeouts_run_both_ways(raw):
    client = raw(idle_ms=500)
    assert client.condition(frames.CLOSE) == "amqp:resource-limit-exceeded"
    assert client.beats


def test_bad_input_is_refused_at_its_own_level(raw, address):
    client = publisher(raw(), address)
    client.transfer(0, b"not sections")
    assert outcome(client) == frames.REJECTED
    for _ in range(2):
        client.transfer(1, bytes(100_000), more=True)
    assert client.condition(frames.DETACH) == "amqp:link:message-size-exceeded"
    client.flow(handle=9)
    assert client.condition(frames.END) == "amqp:session:unattached-handle"
    client.send(frames.BEGIN, NULL, b"\xf0\0\0\0\x05\xff\xff\xff\xff\x40")
    assert client.condition(frames.CLOSE) == "amqp:decode-error"
    client = raw()
    client.socket.sendall(b"\x7f\0\0\0\2\0\0\0")
    assert client.condition(frames.CLOSE) == "amqp:connection:framing-error"


def test_what_is_not_built_is_refused_and_the_connection_goes_on(here, address):
    offset = symbol("rabbitmq:stream-offset-spec")
    with connected(here.port("amqp"), allowed_mechs="ANONYMOUS") as client:
        for number, option in enumerate((Selector("a = 1"), Copy(), Filter({offset: Described(offset, "first")}))):
            with pytest.raises(LinkDetached, match="amqp:not-implemented"):
                client.create_receiver(address, name=f"{number}", options=option)
        with pytest.raises(LinkDetached, match="transactions"):
            client.create_sender(None, options=Setting(lambda link: setattr(link.target, "type", Terminus.COORDINATOR)))
        sender = client.create_sender(address)
        assert send(sender, data(b"", user_id=b"another")) == Delivery.REJECTED
        assert send(sender, data(bytes(65 << 10))) == Delivery.REJECTED
        assert send(sender, data(bytes(1000))) == Delivery.ACCEPTED
        small = Setting(lambda link: setattr(link, "max_message_size", 100))
        with pytest.raises(LinkDetached, match="message-size-exceeded"):
            client.create_receiver(address, name="small", options=small).receive()
        assert take(client.create_receiver(address)).body == bytes(1000)
        assert b'protocol="amqp10"' in here.http("GET", "/metrics").body
        assert b"AMQP 1-0" in here.http("GET", "/api/connections").body


def test_a_stream_is_drained(here):
    with connected(here.port("amqp")) as client:
        send(client.create_sender("/queues/log"), data(b"a"))
        options = Filter({symbol("rabbitmq:stream-offset-spec"): "10m"})
        receiver = client.create_receiver("/queues/log", credit=0, options=options)
        receiver.link.drain(5)
        client.wait(lambda: not receiver.link.draining())
        assert take(receiver).body == b"a"


def test_the_unsettled_of_all_a_connections_stream_readers_are_limited(in_process, raw):
    own = in_process.call(in_process.broker.connect, Identity("test"), "/")
    in_process.serve(lambda broker: Amqp10Server(broker, AmqpServer(broker)))
    in_process.call(own.streams.declare, "long", StreamSettings())
    client = raw(in_process)
    for handle in range(3):
        client.attach(handle, "/queues/long", receives=True)
    (session,) = in_process.broker.sessions - {own}
    in_process.call(session.streams.count_unsettled, MAX_UNSETTLED - 5)  # as if a further reader held these
    in_process.call(lambda: [own.publish(message(number, "long")) for number in range(3)])
    wait_until(lambda: own.streams.find("long").committed == 3)

    def drained(handle, count):
        client.flow(handle=handle, credit=3, drain=True)
        for _ in range(count):
            client.expect(frames.TRANSFER)
        client.expect(frames.FLOW)

    drained(0, 3)
    client.flow(handle=1, credit=3)
    for _ in range(2):
        client.expect(frames.TRANSFER)
    client.flow(handle=1, credit=3, echo=True)
    assert client.expect(frames.FLOW)[0][5:7] == [2, 1]
    client.send(frames.DISPOSITION, TRUE, uint(0), NULL, TRUE, composite(frames.ACCEPTED))
    client.expect(frames.TRANSFER)
    client.send(frames.DETACH, uint(1), TRUE)
    client.expect(frames.DETACH)
    drained(2, 3)


def test_tls_with_a_certificate_for_a_login(make_site, tmp_path):
    authority = Authority(tmp_path)
    server, own = authority.issue(), authority.issue("device")
    tls = f"{{cert: '{server[0]}', key: '{server[1]}', verify_client: true, ca: '{authority.file}'}}"
    site = make_site(
        f"listen: {{amqp: {{address: '${{AMQP_PORT}}', tls: {tls}}}}}\n"
        "users: {device: {}}\nauth: {certificate: true}"
    )
    domain = SSLDomain(SSLDomain.MODE_CLIENT)
    domain.set_credentials(str(own[0]), str(own[1]), None)
    domain.set_trusted_ca_db(str(authority.file))
    domain.set_peer_authentication(SSLDomain.VERIFY_PEER)
    with connected(site.port("amqp"), scheme="amqps", ssl_domain=domain, allowed_mechs="EXTERNAL") as client:
        sender = client.create_sender("/exchanges/amq.topic/a")
        assert send(sender, data(b"", user_id=b"device")) == Delivery.RELEASED
