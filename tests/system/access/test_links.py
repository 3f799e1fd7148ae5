"""What a linked site may federate, learn and call itself."""

import pytest

from adapters.link.contract import EndLocation, Stamp
from adapters.link.control import InterestChange, RetainedAnswer, RetainedDigest, RetainedOffer
from adapters.site import frames
from broker.model.federation import InterestPath
from broker.model.message import FederationHeader, FederationKind, Hop, Message
from broker.model.properties import Properties, encode_neutral
from broker.model.settings import Federating
from tests.gateway.links.pairs import link_of, saying
from tests.support import amqp
from tests.support.mqtt import MqttClient
from tests.support.wait import wait_until
from tests.system.access.actors import PASSWORD, TOPICS, Denied, unique
from tests.system.access.conftest import users

EDGE = """
site: plant-1
listen:
  mqtt: ${MQTT_PORT}
  http: ${HTTP_PORT}
remotes:
  hq: crossdock://plant-1:${HQ_PASSWORD}@127.0.0.1:25672
shovels:
  telemetry:
    from: {topic: "sensors/#"}
    to: {remote: hq, exchange: telemetry, key: "{site}.{key}"}
federation:
  commands: {remote: hq, exchange: amq.topic, topic: "commands/plant-1/#"}
"""

HQ = """
site: hq
listen:
  amqp: ${AMQP_PORT}
  stomp: ${STOMP_PORT}
  http: ${HTTP_PORT}
users:
  admin: {password: "${ADMIN_PASSWORD}", role: admin}
  plant-1: {password: "${HQ_PASSWORD}", write: telemetry, subscribe: {topic: "commands/{user}/#"}}
exchanges:
  telemetry: topic
queues:
  readings:
    bind: {exchange: telemetry, key: "*.sensors.#"}
"""


def test_a_plant_sends_telemetry_and_reads_only_its_own_commands(make_site, at):
    env = {"HQ_PASSWORD": "plant secret", "ADMIN_PASSWORD": PASSWORD}
    hq = make_site(HQ, env=env, auth=("admin", PASSWORD))
    routes = EDGE.replace("25672", str(hq.port("http")))
    edge, admin = make_site(routes, env=env), at(hq, "http", "admin")

    def first_commands():
        with MqttClient(edge.port("mqtt")) as device:
            device.subscribe("commands/#")
            wait_until(lambda: admin.post("/v1/topics/commands/plant-1/go", body=b"for 1")["routed"])
            assert not admin.post("/v1/topics/commands/plant-2/go", body=b"for 2")["routed"]
            admin.post("/v1/topics/commands/plant-1/go", body=b"end")
            return set(iter(lambda: device.receive().payload, b"end"))

    admin.post("/v1/topics/commands/plant-2/kept", "&retain=true", b"retained for 2")
    with MqttClient(edge.port("mqtt")) as device:
        device.publish("sensors/a", b"21")
    assert amqp.take(hq, "readings", 1)[0][:2] == (b"21", "plant-1.sensors.a")
    assert first_commands() == {b"for 1"}
    link_of(edge, "commands", state="running", error=None, backlog=0)

    edge.stop()
    greedy = (
        routes.replace("commands/plant-1/#", "#")
        + '  theirs: {remote: hq, topic: "commands/plant-2/#", exchange: amq.topic}'
    )
    edge.rewrite(greedy)
    edge.start()
    link_of(edge, "theirs", error=saying("not within its `subscribe` patterns"))
    assert first_commands() <= {b"for 1"}


def test_retained_values_and_interest_are_narrowed_to_subscribe(act):
    admin, link, name = act("mqtt", "admin"), act("link", "device"), unique()
    for owner in ("another", "device"):
        admin.publish(TOPICS, f"own.{owner}.{name}", f"retained for {owner}", retain=True)
    channel = link.request(None, TOPICS, [], Federating((f"own.*.{name}".encode(),)))
    link.tell(channel, frames.Aside(InterestChange({b"t#": (InterestPath(("device",)),)}, True)))
    link.tell(channel, frames.Aside(RetainedAnswer(link.expect(frames.Aside).note.number, True)))
    offer = link.expect(frames.Aside).note
    assert [key for key, _ in offer.versions] == [f"own.device.{name}".encode()]
    link.tell(channel, frames.Aside(RetainedAnswer(offer.number, True, [-1, 0, 0, 1])))
    assert link.hear().body == b"retained for device"
    for owner in ("another", "device"):
        admin.publish(TOPICS, f"own.{owner}.{name}", f"for {owner}")
    assert link.hear().body == b"for device"
    for owner in ("another", "device"):
        admin.publish(TOPICS, f"own.{owner}.{name}", retain=True)


def test_a_site_is_told_only_of_interest_that_it_could_serve(act):
    admin, link = act("amqp", "admin"), act("link", "narrow")
    link.offer("events", federating=Federating())
    for pattern in ("secret.plan", "*.wanted"):
        admin.listen("events", pattern)
    told = set()
    while b"tup.wanted" not in told:
        told |= set(link.expect(frames.Aside).note.changes)
    assert all(selector.startswith(b"tup.") for selector in told)


def test_a_retained_value_outside_publish_is_dropped_and_the_rest_flow(act):
    admin, link, name = act("amqp", "admin"), act("link", "narrow"), unique()
    admin.listen(TOPICS, f"*.{name}")
    channel = link.offer(TOPICS, federating=Federating())
    link.send(
        channel, Message("", f"down.{name}".encode(), b"no", retain=True), Message("", f"up.{name}".encode(), b"yes")
    )
    assert admin.hear().body == b"yes"


def test_a_site_learns_nothing_of_the_retained_values_outside_publish(act):
    link, name = act("link", "narrow"), unique()
    channel = link.offer(TOPICS, federating=Federating())
    link.tell(channel, frames.Aside(RetainedOffer(7, [(f"{way}.{name}".encode(), (1, "a")) for way in ("down", "up")])))
    while not isinstance(answer := link.expect(frames.Aside).note, RetainedAnswer):
        pass
    assert (answer.number, answer.lacking) == (7, [1])


def test_the_way_for_replies_needs_no_right_and_carries_nothing_else(act):
    link, replies = act("link", "nobody"), Federating(only_replies=True)
    link.request(None, TOPICS, [], replies)
    channel = link.offer(TOPICS, federating=replies)
    link.tell(channel, frames.Aside(RetainedDigest(1, b"", b"z", 0)))
    with pytest.raises(Denied, match="write access"):
        link.send(channel, Message("", b"a", b""))
    for attach in (
        lambda: link.offer(TOPICS, federating=Federating()),
        lambda: link.request(None, TOPICS, [], Federating()),
    ):
        with pytest.raises(Denied, match="refused for user 'nobody'"):
            attach()


def test_a_site_may_answer_a_federated_request(act):
    asker, link, service = act("nats", "admin"), act("link", "responder"), f"rpc.{unique()}"
    back = link.offer(TOPICS, federating=Federating(only_replies=True))
    channel = link.request(None, TOPICS, [], Federating())
    link.tell(channel, frames.Aside(InterestChange({b"t" + service.encode(): (InterestPath(("responder",)),)}, True)))
    asker.listen(TOPICS, address := f"_INBOX.{unique()}")
    wait_until(lambda: act("http", "admin").post(f"/v1/exchanges/{TOPICS}", f"&key={service}")["routed"])
    act("http", "admin").publish(TOPICS, service, reply=address)
    while link.hear().reply is None:
        pass
    link.send(
        back,
        Message(
            TOPICS, address.encode(), b"answer", federation_header=FederationHeader("", 0, 1, FederationKind.REPLY)
        ),
    )
    assert asker.hear().body == b"answer"


def test_a_reply_address_is_no_way_to_listen_in(act):
    link, admin, name = act("link", "narrow"), act("http", "admin"), unique()
    act("nats", "admin").listen(TOPICS, f"up.{name}")
    link.request(None, TOPICS, [], Federating(only_replies=True))
    channel = link.offer(TOPICS, federating=Federating())
    addresses = (f"up.{name}.of-others", f"_INBOX.{name}")
    for address in addresses:
        properties = encode_neutral(Properties(reply_key=address.encode()))
        link.send(channel, Message("", f"up.{name}".encode(), b"", 0, properties))
    for address, is_routed in zip(addresses, (False, True), strict=True):
        assert admin.post(f"/v1/exchanges/{TOPICS}", f"&key={address}", address.encode())["routed"] == is_routed
    assert link.hear().body == addresses[1].encode()


def test_a_site_cannot_pass_for_another(act):
    with pytest.raises(Denied, match="may not link in as site device"):
        act("link", "writer", name="device")
    watcher, key = act("link", "admin"), unique()
    watcher.listen("events", key)
    claims = {
        "origin": "device",
        "path": (Hop("device", "/", "", "device/x"),),
        "added": {"x-crossdock-user": "device"},
    }
    for user, origin, sender in (("writer", "writer", ""), ("admin", "device", "device")):
        link = act("link", user, links=[watcher.link])
        in_message = Stamp(f"{user}/x", EndLocation(user), "store", adds_hop=False), claims
        in_stamp = Stamp("device/x", EndLocation("device", "/"), "store", claims["added"]), {}
        for stamp, fields in (in_message, in_stamp):
            link.send(link.offer("events", stamp=stamp), Message("", key.encode(), b"", id=unique().encode(), **fields))
            assert watcher.hear().headers["x-crossdock-user"] == sender
            assert (watcher.last.origin, watcher.last.path[-1].site) == (origin, origin)


def test_real_sites_share_a_queue_and_its_replies_with_one_right(make_site, at):
    hq = make_site(
        "site: hq\nqueues: {jobs: {}, payroll: {}}\n" + users({"admin": "role: admin", "east": "read: jobs"}),
        auth=("admin", PASSWORD),
    )
    east = make_site(f"""
        site: east
        remotes: {{hq: "crossdock://east:{PASSWORD}@127.0.0.1:{hq.port("http")}"}}
        federation: {{jobs: {{remote: hq, queue: jobs}}}}
        shovels:
          take: {{from: {{remote: hq, queue: payroll}}, to: {{queue: loot}}}}
          give: {{from: {{queue: out}}, to: {{remote: hq, queue: jobs}}}}
    """)
    link_of(east, "jobs", state="running")
    asker, worker = at(hq, "amqp", "admin"), at(east, "amqp", "anyone")
    asker.listen(TOPICS, unique())
    worker.consume("jobs")
    amqp.publish(hq, "jobs", [b"job"], reply_to=asker.queue)
    worker.answer(worker.hear(), b"done")
    assert asker.hear().body == b"done"
    link_of(east, "take", state="retrying", error=saying("access to queue 'payroll'"))
    link_of(east, "give", state="retrying", error=saying("write access to queue 'jobs'"))
