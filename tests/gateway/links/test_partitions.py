"""A shovel with `partition_by` spreads messages over several sites, in order for each value."""

from collections import Counter, defaultdict

import pytest

from broker.model.message import Message
from gateway.links.partition import sorter
from gateway.routes import loader
from gateway.routes.model import Partition
from tests.gateway.links.pairs import QUICK_RETRY, link_of
from tests.gateway.reload.operating import command, edit, leftovers, reload
from tests.support import amqp
from tests.support.mqtt import V5, MqttClient
from tests.support.wait import wait_until

NAMES = ("p1", "p2", "p3")


@pytest.fixture(scope="module")
def partitions(make_module_site):
    return {name: make_module_site(f"site: {name}\nqueues: {{all: {{bind: {{key: 'to.#'}}}}}}") for name in NAMES}


def front(ports, shovels):
    remotes = "".join(f"  {name}: crossdock://127.0.0.1:{port}\n" for name, port in ports.items())
    return f"site: front\nremotes:\n{remotes}shovels:\n{shovels}"


def direct(partitions):
    return {name: site.port("http") for name, site in partitions.items()}


def arrivals(partitions, queue, count):
    wait_until(lambda: sum(amqp.depth(site, queue) or 0 for site in partitions.values()) >= count, 40)
    depths = {name: amqp.depth(site, queue) for name, site in partitions.items()}
    assert sum(filter(None, depths.values())) == count
    return {name: amqp.take(partitions[name], queue, depth) for name, depth in depths.items() if depth}


def test_each_device_keeps_its_order_and_a_partition_that_is_down_holds_up_no_other(partitions, make_site, make_line):
    line = make_line(partitions["p2"].port("http"))
    to = '{remote: [p1, p2, p3], partition_by: "{1}", key: "to.{2}.{1}"}'
    site = make_site(
        front(direct(partitions) | {"p2": line.port}, f"  spread: {{from: {{topic: d/+/+}}, to: {to}, {QUICK_RETRY}}}")
    )

    def send(rounds):
        with MqttClient(site.port("mqtt")) as client:
            sent = [client.send(f"d/{device}/s{n % 3}", b"%d" % n) for n in rounds for device in range(30)]
            for number in sent:
                client.wait_for_answer(number)

    send(range(5))
    link_of(site, "spread", moved=150)
    shares = {name: link_of(site, f"spread.{name}", backlog=0)["moved"] // 5 for name in NAMES}
    assert sum(shares.values()) == 30
    line.cut()
    send(range(5, 10))
    site.restart(hard=True)
    send(range(10, 15))
    for name in ("p1", "p3"):
        link_of(site, f"spread.{name}", moved=15 * shares[name])
    link_of(site, "spread.p2", state="retrying", backlog=10 * shares["p2"])
    line.restore()
    by_device = defaultdict(list)
    for name, messages in arrivals(partitions, "all", 450).items():
        for message in messages:
            _, sensor, device = message.key.split(".")
            assert sensor == f"s{int(message.body) % 3}"
            by_device[device].append((name, int(message.body)))
    assert len(by_device) == 30
    for seen in by_device.values():
        assert seen == [(seen[0][0], n) for n in range(15)]
    explained = command(site, "explain", site.file, *(each.file for each in partitions.values()), "--topic", "d/7/s0")
    assert [name for name in NAMES if f"spread.{name}" in explained.stdout] == [by_device["7"][0][0]]


def test_a_key_an_id_or_a_header_decides_and_dedup_holds_for_the_whole(partitions, make_site):
    shovels = "".join(
        f"  {name}: {{from: {{{source}}}, to: {{remote: [p1, p2, p3], partition_by: {by}, queue: {name}}}}}\n"
        for name, source, by in (("k", "key: 'k.*'", "key"), ("i", "queue: i", "ID"), ("h", "key: h", "header:tenant"))
    )
    site = make_site(front(direct(partitions), shovels))
    with MqttClient(site.port("mqtt"), version=V5) as client:
        for number in range(12):
            client.publish(f"k/{number}", b"%d" % number)
            client.publish("h", b"%d" % number, UserProperty=("tenant", str(number)))
            amqp.publish(site, f"k.{number}", [b"%d" % number], "amq.topic")
            amqp.publish(site, "h", [b"%d" % number], "amq.topic", headers={"tenant": number})
        client.publish("h", b"no tenant")
        client.publish("h", b"no tenant")
    amqp.publish(site, "i", amqp.numbered(30) * 2, ids=[str(number) for number in range(30)] * 2)
    for queue, count in (("k", 24), ("h", 26)):
        got = arrivals(partitions, queue, count)
        assert len(got) == 3
        assert all(set(Counter(amqp.bodies_of(messages)).values()) == {2} for messages in got.values())
    link_of(site, "i", moved=30, duplicates=30)
    assert len(arrivals(partitions, "i", 30)) == 3


def test_a_reload_that_drops_a_partition_keeps_what_waited_for_it(partitions, make_site):
    shovel = "  s: {from: {key: 'r.*'}, to: {remote: [p1, p2], partition_by: key, queue: r}}"
    site = make_site(front({"p1": partitions["p1"].port("http"), "p2": 1}, shovel))

    def send():
        for number in range(10):
            amqp.publish(site, f"r.{number}", [b"x"], "amq.topic")

    send()
    link_of(site, "s", moved=10)
    stranded = site.links()["s.p2"]["backlog"]
    assert 0 < stranded < 10
    edit(site, "[p1, p2]", "[p1]")
    assert reload(site) == {("change", "link", "s"), ("remove", "link", "s.p2"), ("remove", "buffer", "s.p2.buffer")}
    assert leftovers(site) == {"s.p2.buffer": stranded}
    send()
    edit(site, "shovels:\n", "shovels:\n  rescue: {from: {queue: s.p2.buffer}, to: {remote: p1, queue: r}}\n")
    reload(site)
    assert arrivals(partitions, "r", 20).keys() == {"p1"}


def test_the_spread_is_even_fixed_and_a_new_remote_takes_only_its_share():
    def places(remotes):
        choose = sorter(Partition("key", {name: name for name in remotes}), ())
        return [choose(Message("", b"device-%d" % number, b"")) for number in range(6000)]

    three, four = places(NAMES), places([*reversed(NAMES), "p4"])
    assert all(1850 < count < 2150 for count in Counter(three).values())
    assert {after for before, after in zip(three, four, strict=True) if before != after} == {"p4"}
    assert 1350 < four.count("p4") < 1650
    # Another result would break the order of running fleets at an upgrade.
    assert "".join(place[1] for place in three[:24]) == "212231213122213222112332"


@pytest.mark.parametrize(
    ("to", "more", "cause"),
    [
        ("remote: [p1, p2]", "", "several remotes need `partition_by`"),
        ("partition_by: key", "", "`partition_by` needs `remote`"),
        ("remote: [p1, p1], partition_by: key", "", "`p1` is listed twice"),
        ("remote: [p1, p9], partition_by: key", "", "the remote `p9` is not declared"),
        ("remote: [p1, p2], partition_by: body", "", "expected `key`, `id`, `header:NAME`"),
        ("remote: [p1, p2], partition_by: {1}", "", "put it in quotes"),
        ('remote: [p1, p2], partition_by: "{2}"', "", "`{2}` stands for wildcard 2, but the source's pattern has 1"),
        ("remote: [p1, p2], partition_by: key", "  s.p1: {from: {queue: a}, to: {queue: b}}", "`s.p1` is taken"),
    ],
)
def test_a_mistake_is_named(tmp_path, to, more, cause):
    file = tmp_path / "routes.yaml"
    file.write_text(front({"p1": 1, "p2": 2}, f"  s: {{from: {{key: 'a.*'}}, to: {{{to}, queue: q}}}}\n{more}"))
    assert any(cause in str(error) for error in loader.check(file).errors), loader.check(file).errors
