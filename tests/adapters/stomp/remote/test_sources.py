"""What a link leaves at a STOMP broker stays there: what did not come whole, and what it cannot deliver yet."""

import asyncio
import functools

import proton
import pytest
from proton.utils import BlockingConnection

from adapters.link.specs import SourceSpec
from adapters.stomp.codec import Frame
from adapters.stomp.remote.descriptor import StompEndOptions
from tests.adapters.amqp.remote.rig import new_vhost
from tests.adapters.link.listeners import BareStomp, Bench
from tests.adapters.link.rig import new_name
from tests.adapters.stomp.remote.kit import ActiveMqKit, ArtemisKit, RabbitStompKit
from tests.adapters.stomp.remote.test_brokers import on
from tests.gateway.links.pairs import link_of, saying
from tests.gateway.reload.operating import command
from tests.support import amqp, jms
from tests.support.amqp import numbered
from tests.support.line import FROM_TARGET
from tests.support.wait import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

_KITS = {"activemq": ActiveMqKit, "artemis": ArtemisKit, "rabbitmq": RabbitStompKit}
UNREADABLE = ["map1", "map2", "map5", "object", "stream", "streambytes"]


@pytest.fixture
def kit(server, make_kit):
    return make_kit(_KITS[server])


def pulling(url, destination, more="", queue="{}"):
    return f"""
        site: {new_name()}
        remotes: {{far: "{url}"}}
        queues: {{in: {queue}}}
        shovels:
          move:
            from: {{remote: far, destination: "{destination}"}}
            to: {{queue: in}}
            retry: {{first: 20ms, max: 100ms}}
            {more}
    """


def send_empty_text(kit, destination):
    """Without the `content-length` that our encoder adds."""
    kit.speaker.socket.sendall(f"SEND\ndestination:{destination}\nkind:stomp\n\n\0".encode())
    kit.speaker.call([Frame("BEGIN", {"transaction": "t"}), Frame("ABORT", {"transaction": "t"})])


def again_if_artemis_hid_a_message(test):
    """No client can prevent that fault, so a run in which the broker's journal shows it says nothing of the link."""

    @functools.wraps(test)
    def run(kit, **fixtures):
        try:
            test(kit=kit, **fixtures)
        except AssertionError:
            if not (isinstance(kit, ArtemisKit) and kit.server.has_hidden_a_message()):
                raise
            kit.reconnect()
            test(kit=kit, **fixtures)

    return run


def cut(site, line):
    before = line.connections
    line.reset()
    wait_until(lambda: line.connections > before, show=site.links)


@on("activemq", "artemis")
@again_if_artemis_hid_a_message
def test_jms_bodies_that_stomp_cannot_carry_stay_through_cuts_while_the_rest_flow(server, kit, make_site, make_line):
    name, line = new_name(), make_line(kit.port)
    whole = ["chinese", "emptybytes", *(["emptytext", "bare"] if server == "artemis" else []), "last"]
    jms.send(kit.server, name, ["first", *UNREADABLE, *whole])
    send_empty_text(kit, name)
    site = make_site(pulling(kit.url(line.port), name, "window: 2"))
    got = amqp.take(site, "in", len(whole) + 2)
    assert [message.headers["kind"] for message in got] == ["first", *whole, "stomp"]
    assert got[1].body.decode() == "温度" and got[-1].body == b""
    for number in range(12):
        link_of(site, state="running", error=saying("6 left at the broker"))
        cut(site, line)
        kit.speaker.call([Frame("SEND", {"destination": name, "amqp-message-id": str(number)}, b"more")])
        link_of(site, moved=len(got) + number + 1)
    link_of(site, state="running", error=saying("6 left at the broker"), backlog=0)
    command(site, "pause", "move")
    assert jms.take(kit.server, name, 6) == dict.fromkeys(UNREADABLE, "precious")


@on("artemis")
@pytest.mark.parametrize("user", ["guest", "plain"])
@again_if_artemis_hid_a_message
def test_amqp_maps_and_lists_stay_in_a_topics_subscription(kit, make_site, make_line, user):
    name, line = f"/topic/{new_name()}", make_line(kit.port)
    site = make_site(pulling(f"stomp://{user}:{user}@127.0.0.1:{line.port}", name, "window: 1"))
    link_of(site, state="running")
    connection = BlockingConnection(f"127.0.0.1:{kit.port}", user="guest", password="guest", allow_insecure_mechs=True)
    sender = connection.create_sender(name)
    for body in [{"a": 1}, {"a": 1, "b": 2, "c": 3}, [0], "", None, b"\0", "last"]:
        sender.send(proton.Message(body=body, durable=True))
    connection.close()
    got = amqp.bodies_of(amqp.take(site, "in", 4))
    assert (got[0], got[2:]) == (b"", [b"\0", b"last"])
    site.restart()
    before = link_of(site, state="running", error=saying("3 left at the broker"), moved=4)["error"]
    if user == "guest":  # they are put back under new numbers, with their deliveries restored
        cut(site, line)
        link_of(site, state="running", error=lambda error: "3 left" in (error or "") and error != before, moved=4)


@on("artemis", "rabbitmq")
@again_if_artemis_hid_a_message
def test_a_link_that_stands_still_on_a_bad_line_uses_up_no_deliveries(server, kit, make_site, make_line):
    name, line = new_name(), make_line(kit.port)
    destination = limited_queue(server, kit, name, 30)
    site = make_site(pulling(kit.url(line.port), destination, queue="{max_length: 1, overflow: reject}"))
    link_of(site, state="retrying", moved=1, backlog=29)
    for _ in range(11):
        enough = line.bytes[FROM_TARGET] + 3000
        line.reset()
        try:
            wait_until(lambda enough=enough: line.bytes[FROM_TARGET] > enough, 2, "the messages to come again")
        except AssertionError:
            break  # it stays away
    assert amqp.bodies_of(amqp.take(site, "in", 30)) == numbered(30)
    kit.speaker.call([Frame("SEND", {"destination": destination}, b"last")])
    assert amqp.bodies_of(amqp.take(site, "in", 1)) == [b"last"]  # and no repeats, although they have no ids


@on("artemis", "rabbitmq")
@pytest.mark.parametrize("is_topic", [False, True])
@again_if_artemis_hid_a_message
def test_a_link_that_stands_still_loses_nothing_to_crashes(server, kit, make_site, make_webhook, is_topic):
    name, hook, taken = new_name(), make_webhook(lambda call: 503), []
    destination, url = f"/topic/{name}" if is_topic else limited_queue(server, kit, name, 0), kit.url(kit.port)
    if is_topic and server == "rabbitmq":
        new_vhost(kit.server, name, default_queue_type="quorum")
        url += f"/{name}"
    site = make_site(f"""
        site: {name}
        remotes: {{far: "{url}", hook: "http://127.0.0.1:{hook.port()}"}}
        shovels:
          move:
            from: {{remote: far, destination: {destination}}}
            to: {{remote: hook}}
            retry: {{first: 20ms, max: 100ms}}
            window: 20
    """)
    link_of(site, state="running")
    if is_topic and server == "rabbitmq":
        limit = {"pattern": ".*", "apply-to": "queues", "definition": {"delivery-limit": 9}}
        assert kit.server.api("PUT", f"/api/policies/{name}/limit", limit).status < 300
        amqp.publish(kit.server, name, numbered(70), "amq.topic", vhost=name)
    else:
        kit.speaker.call([Frame("SEND", {"destination": destination}, body) for body in numbered(70)])
    for _ in range(11):
        before = len(hook.calls)
        wait_until(lambda before=before: len(hook.calls) > before + 3, show=site.links)
        site.restart(hard=True)
    hook.answer = lambda call: taken.append(call.body) or 200
    wait_until(lambda: numbered(70)[-1] in taken, show=lambda: (taken, site.links()))
    assert list(dict.fromkeys(taken)) == numbered(70)
    link_of(site, state="running", error=None, backlog=0)


@on("rabbitmq")
def test_a_slow_line_that_passes_a_few_between_crashes_loses_none(server, kit, make_site, make_line):
    name, line = new_name(), make_line(kit.port, bandwidth=400_000)
    destination, bodies = limited_queue(server, kit, name, 0), [body.ljust(4000) for body in numbered(200)]
    amqp.publish(kit.server, name, bodies, ids=list(map(str, range(200))))
    site = make_site(pulling(kit.url(line.port), destination))
    for _ in range(11):
        enough = min(site.links()["move"]["moved"] + 5, 200)
        link_of(site, moved=lambda count, enough=enough: count >= enough)
        site.kill()
        line.reset()
        site.start()
    assert sorted(amqp.bodies_of(amqp.take(site, "in", 200))) == sorted(bodies)


def limited_queue(server, kit, name, count):
    """One that gives up on a message after 10 deliveries."""
    if server == "artemis":
        headers = {"destination": f"/queue/{name}", "destination-type": "ANYCAST"}
        kit.speaker.call([Frame("SEND", headers, body) for body in numbered(count)])
        return f"/queue/{name}"
    with amqp.channel(kit.server) as channel:
        channel.queue_declare(name, durable=True, arguments={"x-queue-type": "quorum", "x-delivery-limit": 9})
    amqp.publish(kit.server, name, numbered(count))
    return f"/amq/queue/{name}"


@on("rabbitmq")
async def test_a_line_that_passes_a_few_between_cuts_loses_none(server, kit, make_line):
    """Each connection ends after ten acknowledgements, with the rest of what the broker sent still unsettled."""
    line, got = make_line(kit.port), set()
    spec = SourceSpec("in", options=StompEndOptions(limited_queue(server, kit, new_name(), 150)), window=1000)
    async with Bench(BareStomp, kit.url(line.port)) as bench:
        while len(got) < 150:
            end, ear = await bench.source(spec)
            for count in range(1, min(10, 150 - len(got)) + 1):
                await ear.expect(count)
                got.add(ear.bodies[count - 1])
                end.settle([ear.serials[count - 1]])
            await asyncio.sleep(0.1)
            line.reset()
            await ear.until(lambda end=end: end.report().trouble)
            end.close()
            await asyncio.sleep(0.1)
    assert got == set(numbered(150))


@on("rabbitmq")
def test_a_stream_is_read_on_from_where_the_link_was(kit, make_site):
    name = new_name()
    with amqp.channel(kit.server) as channel:
        channel.queue_declare(name, durable=True, arguments={"x-queue-type": "stream"})
    site = make_site(pulling(kit.url(kit.port), f"/amq/queue/{name}"))
    wait_until(lambda: amqp.publish(kit.server, name, [b"early"]) or site.links()["move"]["moved"])
    amqp.publish(kit.server, name, [b"mark"])
    while amqp.take(site, "in", 1)[0].body != b"mark":
        pass
    site.stop()
    amqp.publish(kit.server, name, numbered(20))
    site.start()
    assert amqp.bodies_of(amqp.take(site, "in", 20)) == numbered(20)


@on("rabbitmq")
def test_an_offset_in_a_queues_message_does_not_stop_the_link(kit, make_site):
    name = f"/queue/{new_name()}"
    site = make_site(pulling(kit.url(kit.port), name))
    for moved in (1, 2):
        kit.speaker.call([Frame("SEND", {"destination": name, "x-stream-offset": "7"}, b"x")])
        link_of(site, moved=moved)
        site.restart()
