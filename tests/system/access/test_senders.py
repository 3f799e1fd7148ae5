"""A `user_id` or a stamp that comes over a link counts as verified only if that link is trusted with it."""

import pytest
import stomp
from msgspec import msgpack

from adapters.amqp10_format.convert import to_message
from broker.model.message import Message
from broker.model.properties import AMQP, AMQP10, NEUTRAL, STOMP
from tests.adapters.amqp10 import clients as amqp10
from tests.gateway.admin.rabbitmq_api.support import Api
from tests.support import amqp
from tests.support.wait import wait_until
from tests.system.access.actors import PASSWORD, unique
from tests.system.access.conftest import PROTOCOLS, users

BOSS = ("boss", PASSWORD)
USERS = {"boss": "role: admin", "plain": "", "granted": "write: '*', configure: '*'", "trusted": "trust_user_id: true"}
SECTIONS = bytes(amqp10.data(b"m", user_id=b"boss", subject="kept").encode())
CLAIMS = {
    "amqp": Message("", b"", b"m", AMQP, b"\0\x30\4kept\4boss"),
    "stomp": Message("", b"", b"m", STOMP, b"type:kept\nuser-id:boss\n"),
    "amqp10": to_message(SECTIONS, "", b""),
    "neutral": Message("", b"", b"m", NEUTRAL, msgpack.encode({"type": "kept", "user_id": "boss"})),
}


@pytest.fixture(scope="module")
def hub(make_module_site):
    return make_module_site("site: hub\n" + users(USERS | {"remote": "sites: edge"}), PROTOCOLS, auth=BOSS)


def by_amqp(site, queue):
    (got,) = amqp.take(site, queue, 1)
    return got.properties.user_id, (got.headers or {}).get("x-user-id"), got.properties.type


def by_amqp10(site, queue):
    with amqp10.connected(site.port("amqp"), *BOSS) as connection:
        got = amqp10.take(connection.create_receiver(f"/queues/{queue}"))
        return got.user_id.decode() or None, (got.annotations or {}).get("x-user-id"), got.subject


def by_stomp(site, queue):
    connection, frames = stomp.Connection12([("127.0.0.1", site.port("stomp"))], vhost="/"), []
    connection.set_listener("", type("Listener", (stomp.ConnectionListener,), {"on_message": frames.append})())
    connection.connect(*BOSS, wait=True)
    connection.subscribe(f"/amq/queue/{queue}", "1")
    headers = wait_until(lambda: frames)[0].headers
    connection.disconnect()
    return headers.get("user-id"), headers.get("x-user-id"), headers.get("type")


READERS = [by_amqp, by_amqp10, by_stomp]


def brought_by(link, message):
    """The queue that it is in."""
    link.send(link.offer(None, queue := unique()), message)
    return queue


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize("protocol", CLAIMS)
def test_only_a_trusted_site_names_the_sender(hub, at, protocol, read):
    for user in USERS:
        expected = ("boss", None, "kept") if user == "trusted" else (None, "boss", "kept")
        assert read(hub, brought_by(at(hub, "link", user), CLAIMS[protocol])) == expected, user


@pytest.mark.parametrize("read", READERS)
def test_properties_that_are_broken_or_contradict_each_other_name_nobody(hub, at, read):
    link, sections = at(hub, "link", "plain"), msgpack.decode(CLAIMS["amqp10"].properties)
    for format, properties in (
        (NEUTRAL, msgpack.encode({"sections": sections})),
        (AMQP10, msgpack.encode([sections[2], b"", b"", *sections[3:]])),
        (AMQP10, msgpack.encode([b"", sections[2], b"", *sections[3:]])),
        (NEUTRAL, b"\x82\xa1\xff\xc0\xa7user_id\xa4boss"),
        (AMQP, b"\0\x10\4boss and more"),
        (STOMP, b"user-id:boss\nbroken\n"),
    ):
        assert read(hub, brought_by(link, Message("", b"", b"m", format, properties)))[0] is None, properties


def test_a_stamp_is_trusted_like_a_user_id(hub, at):
    stamped = Message("", b"", b"m", added={"x-crossdock-user": "boss"}, amended=True)
    for user, expected in (("plain", ("", "boss")), ("trusted", ("boss", None))):
        (got,) = amqp.take(hub, brought_by(at(hub, "link", user), stamped), 1)
        assert (got.headers["x-crossdock-user"], got.headers.get("x-user-id")) == expected


def test_a_stored_user_is_trusted_by_a_tag(hub, at):
    for tags, expected in (("", None), ("impersonator", "boss")):
        link = at(hub, "link", Api(hub).user(tags=tags))
        assert by_amqp(hub, brought_by(link, CLAIMS["amqp"]))[0] == expected


@pytest.mark.parametrize("read", READERS)
def test_a_corrected_message_no_longer_has_its_publishers_word(hub, read):
    first, second = unique(), unique()
    for queue in (first, second):
        Api(hub).ok("PUT", f"queues/%2F/{queue}", {"durable": True})
    with amqp10.connected(hub.port("amqp"), *BOSS) as connection:
        sender = connection.create_sender(f"/queues/{first}")
        for _ in range(2):
            amqp10.send(sender, amqp10.data(b"m", user_id=b"boss"))
    serials = [each["serial"] for each in hub.http("GET", f"/v1/parked/messages?queue={first}").json()["messages"]]
    for serial, change, expected in zip(serials, (None, {"body": "n"}), (("boss", None), (None, "boss")), strict=True):
        order = {"queue": first, "serials": [serial], "to_queue": second, "change": change}
        assert hub.http("POST", "/v1/parked/replay", order).json()["done"] == 1
        assert read(hub, second)[:2] == expected


@pytest.mark.parametrize("scheme", ["crossdock", "amqp", "stomp"])
def test_only_a_trusted_remote_names_the_sender_also_of_what_is_parked(hub, make_site, scheme):
    port, queues = hub.port("http" if scheme == "crossdock" else scheme), {}
    for name in ("kept", "parks"):
        Api(hub).ok("PUT", f"queues/%2F/{queues.setdefault(name, unique())}", {"durable": True})
        amqp.publish(hub, queues[name], [b"m"], user_id="boss")
    url = f"{scheme}://remote:{PASSWORD}@127.0.0.1:{port}"
    source = "destination: /amq/queue/" if scheme == "stomp" else "queue: "
    routes = f"""
        site: edge
        remotes: {{hub: {{url: "{url}"}}}}
        shovels:
          kept: {{from: {{remote: hub, {source}{queues["kept"]}}}, to: {{queue: kept}}}}
          parks: {{from: {{remote: hub, {source}{queues["parks"]}}}, to: {{exchange: amq.direct}}}}
    """
    edge = make_site(routes)
    wait_until(lambda: edge.links()["parks"]["in_parking"], show=edge.links)
    assert by_amqp(edge, "kept")[:2] == by_amqp(edge, "parks.parked")[:2] == (None, "boss")

    edge.rewrite(routes.replace("{url:", "{trust_user_id: true, url:"))
    assert edge.http("POST", "/v1/reload").status == 200
    amqp.publish(hub, queues["kept"], [b"n"], user_id="boss")
    assert by_amqp(edge, "kept")[:2] == ("boss", None)
