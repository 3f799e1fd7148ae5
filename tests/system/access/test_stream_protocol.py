"""Each right, granted and denied, over the stream protocol."""

import contextlib
import time

import pytest
from rstream import AMQPMessage, OffsetType, Producer, Properties, amqp_decoder, exceptions, schema

from tests.adapters.rabbit_stream.clients import ACCESS_REFUSED, OK, Raw, RefusedError
from tests.gateway.reload.operating import reload
from tests.support.wait import wait_until
from tests.system.access.actors import PASSWORD, unique
from tests.system.access.conftest import users

USERS = {
    "admin": "role: admin",
    "maker": 'configure: "*"',
    "writer": 'write: "*"',
    "reader": 'read: "*"',
    "nobody": "write: []",
    "stamped": "stamp: true",
    "tenant": "vhosts: other",
    "paced": "rate: {publish: 100/s, deliver: 100/s}",
}
TOPOLOGY = "streams: {log: {}}\nvhosts: {other: {}}\n"


@pytest.fixture(scope="module")
def gateway(make_module_site):
    return make_module_site(users(USERS) + TOPOLOGY, ("stream", "http"), auth=("admin", PASSWORD))


@pytest.fixture
def log_in(gateway):
    with contextlib.ExitStack() as cleanup:

        def log_in(user, password=PASSWORD, vhost="/"):
            return cleanup.enter_context(contextlib.closing(Raw(gateway.port("stream")))).open(user, password, vhost)

        yield log_in


@pytest.mark.parametrize("user", ["maker", "writer", "reader", "nobody"])
def test_each_command_needs_its_right(log_in, user):
    def code_for(*allowed):
        return OK if user in allowed else ACCESS_REFUSED

    admin, client, name = log_in("admin"), log_in(user), unique()
    admin.create(name)
    admin.send(schema.StoreOffset("r", name, 1))
    admin.call(schema.QueryOffset, "r", name)
    about = client.ask(schema.Metadata, [name]).metadata[0]
    assert about.response_code == code_for("maker", "writer", "reader")
    assert client.create(unique()) == code_for("maker")
    assert client.code(schema.DeclarePublisher, 0, "p", name) == code_for("writer")
    assert client.code(schema.QueryPublisherSequence, "p", name) == code_for("maker", "writer", "reader")
    assert client.code(schema.Subscribe, 0, name, schema.OffsetSpec(OffsetType.FIRST), 1, []) == code_for("reader")
    assert client.code(schema.QueryOffset, "r", name) == code_for("reader")
    other = log_in(user)
    other.send(schema.StoreOffset("r", name, 2))
    if user == "reader":
        assert other.call(schema.QueryOffset, "r", name).offset == 2
        assert client.stats(name)["committed_offset"] == -1
    else:
        assert other.expect(schema.Close).code == ACCESS_REFUSED
        assert admin.call(schema.QueryOffset, "r", name).offset == 1
        with pytest.raises(RefusedError, match="16"):
            client.stats(name)
    assert client.code(schema.Delete, name) == code_for("maker")
    assert admin.code(schema.Delete, "log") == ACCESS_REFUSED


@pytest.mark.parametrize("stream", ["log", "missing"])
async def test_rstream_names_a_missing_right_whether_or_not_the_stream_exists(gateway, stream):
    async with Producer("127.0.0.1", gateway.port("stream"), username="nobody", password=PASSWORD) as producer:
        with pytest.raises(exceptions.AccessRefused):
            await producer.send_wait(stream, b"m")


def test_logins_and_vhosts(log_in):
    with pytest.raises(RefusedError, match=r"^8$"):
        log_in("admin", "wrong")
    with pytest.raises(RefusedError, match=r"^12$"):
        log_in("tenant")
    assert log_in("tenant", vhost="other").code(schema.DeclarePublisher, 0, "", "log") == 2
    client = log_in("reader")
    client.log_in("reader", PASSWORD)
    with pytest.raises(RefusedError, match=r"^21$"):
        client.log_in("admin", PASSWORD)


@pytest.mark.parametrize(("user", "stamp"), [("stamped", b"stamped"), ("writer", b"")])
def test_a_stamp_names_the_real_sender(log_in, user, stamp):
    reader, client = log_in("reader"), log_in(user)
    reader.subscribe("log", OffsetType.NEXT)
    client.declare("log")
    client.publish({1: bytes(AMQPMessage(body=b"m", application_properties={"x-crossdock-user": "admin"}))})
    [message] = map(amqp_decoder, reader.chunk().values())
    assert (message.body, message.application_properties[b"x-crossdock-user"]) == (b"m", stamp)


def test_broken_sections_carry_no_stamp_and_a_user_id_is_checked(log_in):
    client = log_in("admin")
    client.subscribe("log", OffsetType.NEXT)
    client.declare("log")
    broken = bytes(AMQPMessage(body=b"m", application_properties={"x-crossdock-user": "stamped"})) + b"!"
    anothers = bytes(AMQPMessage(body=b"m", properties=Properties(user_id=b"writer")))
    assert client.publish({1: broken, 2: anothers}) == {1: OK, 2: ACCESS_REFUSED}
    [message] = map(amqp_decoder, client.chunk().values())
    assert (message.body, message.application_properties) == (broken, None)


def test_no_damage_gets_a_claim_past_the_checks(log_in):
    client = log_in("admin")
    client.subscribe("log", OffsetType.NEXT)
    client.declare("log")
    stamp = bytes(AMQPMessage(body=b"m", application_properties={"x-crossdock-user": "stamped"}))
    user = bytes(AMQPMessage(body=b"m", properties=Properties(user_id=b"writer")))
    reply = bytes(AMQPMessage(body=b"m", properties=Properties(reply_to="/queues/payroll")))
    harmless = bytes(AMQPMessage(body=b"m", properties=Properties(subject="s")))
    claims = [b"!" + stamp[1:], user + user, reply + reply, harmless + user]
    client.publish(dict(enumerate([*claims, b'{"x-crossdock-user": "text"}'])))
    *wrapped, text = client.take(len(claims) + 1).values()
    seen = [(each.body, each.properties, each.application_properties) for each in map(amqp_decoder, wrapped)]
    assert seen == [(claim, None, None) for claim in claims]
    assert text == b'{"x-crossdock-user": "text"}'


def test_a_users_rates_cover_all_its_connections_and_lose_nothing(log_in):
    """A second's worth passes at once, so the times are lower bounds."""
    name, first, second = unique(), log_in("paced"), log_in("paced")
    first.create(name)
    first.declare(name)
    second.declare(name)
    began = time.monotonic()
    assert set(first.publish(dict.fromkeys(range(130), b"m")).values()) == {OK}
    assert [second.publish({number: b"m"}) for number in (1, 2)] == [{1: OK}, {2: OK}]
    assert time.monotonic() - began > 0.25
    began = time.monotonic()
    second.subscribe(name)
    assert list(second.take(132)) == list(range(132))
    assert time.monotonic() - began > 0.25


def test_connections_are_limited(gateway, log_in):
    reload(gateway, users(USERS) + TOPOLOGY + "limits: {connections: 1}")
    try:
        only = wait_until(lambda: log_in("reader"), ignoring=RefusedError)  # an earlier test's may still be closing
        with pytest.raises(RefusedError, match=r"^12$"):
            log_in("writer")
        wait_until(lambda: "limit of 1 connections" in gateway.log())
        only.close()
        wait_until(lambda: log_in("writer"), ignoring=RefusedError)
    finally:
        reload(gateway, users(USERS) + TOPOLOGY)


def test_a_reply_address_needs_the_right_to_write_there(gateway, log_in):
    reload(gateway, users(USERS | {"narrow": "write: [log]"}) + TOPOLOGY)
    client = log_in("narrow")
    client.declare("log")
    request = AMQPMessage(body=b"m", properties=Properties(reply_to="/queues/payroll"))
    assert client.publish({1: bytes(request), 2: b"plain"}) == {1: ACCESS_REFUSED, 2: OK}


def test_a_reload_takes_rights_from_open_connections(gateway, log_in):
    reload(gateway, users(USERS | {"former": 'write: "*", read: "*"'}) + TOPOLOGY)
    writer, reader = log_in("former"), log_in("former")
    writer.declare("log")
    reader.subscribe("log", OffsetType.NEXT)
    reload(gateway, users(USERS | {"former": "write: []"}) + TOPOLOGY)
    assert writer.publish({1: b"m"}) == {1: ACCESS_REFUSED}
    assert reader.expect(schema.Close).code == ACCESS_REFUSED
