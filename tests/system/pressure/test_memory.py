"""Messages that someone holds never use up the memory that publishers, or their own release, need."""

import base64

import pika
import pytest

from tests.gateway.links.pairs import QUICK_RETRY, link_of, remote, saying
from tests.support import amqp
from tests.support.wait import wait_until
from tests.system.pressure.support import (
    KIB,
    LARGE_MESSAGES,
    MIB,
    SMALL,
    Device,
    assert_takes_messages,
    bodies,
    consume,
    post,
    wait_for_check,
)

FULL = "queues: {in: {max_length: 1, overflow: reject}}\n"


@pytest.mark.parametrize(("count", "messages", "size"), [(40, 1, MIB), (500, 32, KIB)])
def test_devices_that_vanish_before_acknowledging_block_nobody(make_site, count, messages, size):
    site, sent = make_site(SMALL), bodies(messages, size)
    devices = [Device(site, f"d{number}", "all") for number in range(count)]
    amqp.publish(site, "all", sent, "amq.topic")
    for device in devices:
        assert device.receive() == sent[0]
    assert_takes_messages(site)
    for device in devices:
        device.close()
    assert_takes_messages(site)
    site.restart(hard=True)
    assert_takes_messages(site)
    for number in (0, count - 1):
        device = Device(site, f"d{number}")
        assert [device.receive(acknowledge=True) for _ in sent] == sent
        device.close()


def test_devices_that_stay_and_read_nothing_block_nobody(make_site):
    site, sent = make_site(SMALL), bodies(8, MIB)
    devices = [Device(site, f"d{number}", f"to/{number}") for number in range(30)]
    for number in range(len(devices)):
        for body in sent[: len(sent) if number < 4 else 1]:
            post(site, f"/v1/topics/to/{number}", body)
    assert_takes_messages(site)
    for device in devices[:4]:
        assert [device.receive(acknowledge=True) for _ in sent] == sent
    for device in devices:
        device.close()


@pytest.mark.parametrize("mode", [1, 2], ids=["transient", "persistent"])
def test_consumers_that_never_acknowledge_block_nobody_and_lose_nothing(make_site, mode):
    site, sent = make_site(SMALL + "queues: {dead: {}}"), bodies(30, MIB)
    with amqp.channel(site) as channel:
        tags = []
        for number in range(len(sent)):
            arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
            channel.queue_declare(f"q{number}", durable=True, arguments=arguments)
            channel.basic_consume(f"q{number}", lambda _, method, *__: tags.append(method.delivery_tag))
        for number, body in enumerate(sent):
            channel.basic_publish("", f"q{number}", body, pika.BasicProperties(delivery_mode=mode))
            wait_until(lambda n=number: channel.connection.process_data_events(0.01) or len(tags) > n, 15, "delivery")
        assert_takes_messages(site)
        for tag in tags[:10]:
            channel.basic_reject(tag, requeue=False)
    assert_takes_messages(site)
    assert consume(site, "dead", 10) == sent[:10]
    assert [amqp.take(site, f"q{number}", 1)[0].body for number in range(10, len(sent))] == sent[10:]


def test_leases_block_nobody(make_site):
    sent = bodies(30, MIB)
    site = make_site(SMALL + "queues:\n" + "".join(f"  q{number}: {{}}\n" for number in range(len(sent))))
    leases = []
    for number, body in enumerate(sent):
        post(site, f"/v1/queues/q{number}", body)
        leases.append(site.http("POST", f"/v1/queues/q{number}/pull?lease=600").json()["lease"])
    assert_takes_messages(site)
    assert site.http("POST", "/v1/queues/q0/nack", {"lease": leases[0]}).status == 200
    (again,) = site.http("POST", "/v1/queues/q0/pull").json()["messages"]
    assert base64.b64decode(again["body_base64"]) == sent[0]


def test_open_transactions_share_one_bound(make_site):
    site, body = make_site("limits: {memory: 128MiB, message_size: 1MiB}\nqueues: {q: {}}"), bytes(MIB)

    def begin(channel):
        channel.tx_select()
        for _ in range(6):
            channel.basic_publish("", "q", body)
        channel.queue_declare("q", passive=True)

    with amqp.channel(site) as first:
        begin(first)
        with pytest.raises(pika.exceptions.AMQPConnectionError), amqp.channel(site) as second:
            begin(second)
        assert "no room for more open transactions" in site.log()
        first.tx_rollback()
        with amqp.channel(site) as third:
            begin(third)
            third.tx_commit()
    assert amqp.depth(site, "q") == 6


def shovels(count, source, destination):
    entry = f"{{from: {{{source}}}, to: {{{destination}}}, {QUICK_RETRY}}}"
    return "shovels:\n" + "".join(f"  s{number}: {entry}\n" for number in range(count))


@pytest.mark.parametrize("way", ["within", "push", "pull", "stream"])
def test_copies_toward_a_full_queue_all_arrive_once_it_is_emptied(make_site, make_line, way):
    count, (body,) = 8, bodies(1, 4 * MIB)
    if way in ("within", "stream"):
        source = "topic: big" if way == "within" else "stream: log"
        log = "streams: {log: {bind: {topic: big}}}\n"
        a = b = owner = make_site(LARGE_MESSAGES + FULL + log + shovels(count, source, "queue: in"))
    elif way == "push":
        b = make_site(f"site: b\n{LARGE_MESSAGES}{FULL}")
        links = remote("b", b.port("http")) + shovels(count, "topic: big", "remote: b, queue: in")
        a = owner = make_site(f"site: a\n{LARGE_MESSAGES}{links}")
    else:
        a = make_site(f"site: a\n{LARGE_MESSAGES}")
        links = remote("a", a.port("http")) + shovels(count, "remote: a, topic: big", "queue: in")
        b = owner = make_site(f"site: b\n{LARGE_MESSAGES}{FULL}{links}")
    for number in range(count):
        link_of(owner, f"s{number}", state="running")
    amqp.publish(b, "in", [b"first"])
    post(a, "/v1/topics/big", body)
    for number in range(count):
        link_of(owner, f"s{number}", error=saying("is full"))
    assert_takes_messages(a)
    assert consume(b, "in", count + 1) == [b"first"] + [body] * count
    assert_takes_messages(b)


@pytest.mark.parametrize("fate", ["vanishes", "is removed"])
def test_claims_for_a_plant_that_has_gone_block_nobody(make_site, make_line, fate):
    count, sent = 8, bodies(8, 4 * MIB)
    hub = make_site(f"site: hub\n{LARGE_MESSAGES}")
    line = make_line(hub.port("http"))
    links = "".join(
        f"  s{n}: {{from: {{remote: hub, topic: t/{n}}}, to: {{queue: in}}, {QUICK_RETRY}}}\n" for n in range(count)
    )
    routes = f"site: plant\n{FULL}{remote('hub', line.port)}"
    plant = make_site(f"{routes}shovels:\n{links}")
    for number in range(count):
        link_of(plant, f"s{number}", state="running")
    amqp.publish(plant, "in", [b"first"])
    for number, body in enumerate(sent):
        post(hub, f"/v1/topics/t/{number}", body)
        link_of(plant, f"s{number}", error=saying("is full"))
    plant.kill()
    if fate == "is removed":
        plant.rewrite(routes)
        plant.start()
    assert_takes_messages(hub)
    hub.restart(hard=True)
    assert_takes_messages(hub)
    plant.kill()
    plant.rewrite(f"{routes}shovels:\n{links}")
    assert sorted(consume(plant.start(), "in", count + 1)) == [*sent, b"first"]


def test_paused_links_block_nobody(make_site):
    count, sent = 16, bodies(2, 2 * MIB)
    links = "".join(f"  s{n}: {{from: {{topic: t/{n}}}, to: {{queue: in}}, rate: 1/h}}\n" for n in range(count))
    site = make_site(f"{SMALL}shovels:\n{links}")
    for number in range(count):
        for body in sent:
            post(site, f"/v1/topics/t/{number}", body)
        link_of(site, f"s{number}", moved=1)
        assert site.http("POST", f"/v1/links/s{number}/pause").status in (200, 204)
    assert_takes_messages(site)


def test_a_shovel_empties_a_queue_that_has_filled_the_memory_store(make_site):
    site = make_site(
        f"store: memory\n{SMALL}shovels:\n  move: {{from: {{queue: out}}, to: {{queue: in}}, {QUICK_RETRY}}}"
    )
    link_of(site, state="running")
    site.http("POST", "/v1/links/move/pause")
    sent = []
    for body in bodies(200, 256 * KIB):
        if site.http("POST", "/v1/queues/out", body).status == 503:
            wait_for_check(site)
            if site.http("POST", "/v1/queues/out", body).status == 503:
                break
        sent.append(body)
    assert len(sent) < 200
    site.http("POST", "/v1/links/move/resume")
    assert consume(site, "in", len(sent)) == sent


def test_a_slow_link_that_holds_its_part_of_the_memory_holds_up_no_other(make_site):
    sizes = {"giant": 15 * MIB, "large": 4 * MIB, "medium": 100 * KIB}
    links = "".join(f"  {name}: {{from: {{queue: {name}}}, to: {{queue: {name}.in}}}}\n" for name in sizes)
    site = make_site(
        f"{LARGE_MESSAGES}shovels:\n  slow: {{from: {{queue: slow}}, to: {{queue: in}}, rate: 1/h}}\n{links}"
    )
    for name in ("slow", *sizes):
        link_of(site, name, state="running")
    amqp.publish(site, "slow", bodies(70, 100 * KIB))
    for name, size in sizes.items():
        post(site, f"/v1/queues/{name}", bytes(size))
    link_of(site, "large", moved=1)
    link_of(site, "medium", moved=1)
    assert site.http("POST", "/v1/links/slow/pause").status in (200, 204)
    link_of(site, "giant", moved=1)
