"""The promises of a link, for every kind of source and destination, against the real server.

Each scenario runs all kits of one server at once, in both directions, so that one start or restart serves them all.
"""

import os
import re
import time
from dataclasses import replace
from decimal import Decimal

import pytest

from tests.adapters.link.kit import Kit, Letter, kits_by_server
from tests.support import amqp
from tests.support.wait import wait_until

SERVERS = kits_by_server()
TYPED_HEADERS = {
    "text": "grüße, a:b",
    "number": -7,
    "large": 1 << 40,
    "flag": True,
    "bytes": b"\xff\x00",
    "list": [1, "two"],
    "table": {"inner": 3},
}
AS_TEXT = {
    "text": "grüße, a:b",
    "number": "-7",
    "large": "1099511627776",
    "flag": "true",
    "bytes": "base64:/wA=",
    "list": '[1,"two"]',
    "table": '{"inner":3}',
}
ONLY_TYPED = {"price": Decimal("1.25"), "nothing": None}

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def on_servers(with_a_kit=lambda kit: True):
    chosen = [
        pytest.param(name, marks=[pytest.mark.xdist_group(name)] if kits[0].is_heavy else [])
        for name, kits in SERVERS.items()
        if any(map(with_a_kit, kits)) and (kits[0].runs_in_ci or os.environ.get("CROSSDOCK_PEERS"))
    ]
    return pytest.mark.parametrize("server", chosen)


def overrides(method):
    return lambda kit: getattr(kit, method) is not getattr(Kit, method)


def is_lossless_source(kit):
    return kit.is_source and kit.is_lossless


def parked(leg):
    leg.link(parked=1, in_parking=1, backlog=0)
    [message] = amqp.take(leg.site, f"{leg.name}.parked", 1)
    return message


@on_servers()
def test_bodies_ids_and_headers_arrive_as_they_were_sent(kits, make_rig):
    rig = make_rig()
    rig.both_ways(kits, shovel={"headers": {"added": "on the way"}})
    for leg in rig.start():
        is_typed = leg.kit.header_values == "typed"
        headers = TYPED_HEADERS | ONLY_TYPED if is_typed else AS_TEXT if leg.is_inbound else TYPED_HEADERS
        headers = {name: value for name, value in headers.items() if name not in leg.kit.lost_headers}
        bodies = [bytes(range(256)), b"\xff\x00\xfe\r\n\r\n\x00", b"", os.urandom(50_000)]
        letters = [Letter(body, f"{leg.from_name}/{n}", headers, "image/png") for n, body in enumerate(bodies)]
        leg.send_these(letters)
        leg.send(300)
        leg.expect_all()
        if leg.kit.carries_ids:
            assert [letter.id for letter in leg.got] == [letter.id for letter in leg.sent], leg.name
        if leg.kit.header_values != "none":
            wanted = (headers if is_typed else AS_TEXT) | {"added": "on the way"}
            for letter in leg.got[: len(letters)]:
                found = {name: letter.headers.get(name, "missing") for name in wanted}
                assert (found, letter.content_type) == (wanted, "image/png"), leg.name
                # pika has subclasses of int for the wide types.
                assert all(isinstance(found[name], type(value)) for name, value in wanted.items()), leg.name
        leg.link(moved=len(leg.sent), backlog=0, duplicates=0, parked=0, dropped=0)


@on_servers()
def test_the_remote_restarts_midway_and_is_down_when_another_site_starts(kits, make_rig):
    early, late = make_rig(), make_rig()
    early.both_ways(kits)
    late.both_ways(kits)
    for leg in early.start():
        leg.strand(100)
    kits[0].server.stop()
    try:
        for leg in early.legs:
            leg.line.reset()
            leg.line.restore()
        for leg in early.legs + late.start(state=lambda state: True):
            if not leg.is_inbound:
                leg.send(50)
            leg.link(state="retrying", error=bool, parked=0)
    finally:
        kits[0].server.start()
    for kit in kits:
        kit.reconnect()
    for leg in early.legs + late.legs:
        leg.link(state="running")
        leg.send(50)
    for leg in early.legs + late.legs:
        leg.expect_promise()


@on_servers()
def test_the_line_is_cut(kits, make_rig):
    rig = make_rig()
    rig.both_ways(kits)
    for leg in rig.start():
        leg.strand(100)
        leg.line.cut()
        leg.send(50)
        leg.link(state="retrying", error=bool)
        leg.line.restore()
    for leg in rig.legs:
        leg.expect_promise()
    # This time the messages themselves are lost on the line.
    for leg in rig.legs:
        leg.line.hold(leg.onward)
        leg.send(50, size=1000)
        wait_until(lambda leg=leg: leg.line.waiting(leg.onward) > 1000, what=f"messages on the line of {leg.name}")
        leg.line.cut()
        leg.link(state="retrying")
        leg.line.restore()
    for leg in rig.legs:
        leg.expect_promise()


@on_servers()
def test_a_half_open_connection_is_noticed_and_replaced(kits, make_rig):
    rig = make_rig()
    rig.both_ways(kits, remote={"heartbeat": "1s", "timeout": "3s"})
    for leg in rig.start():
        leg.send(10)
        leg.expect_promise()
    before = [leg.line.connections for leg in rig.legs]
    for leg in rig.legs:
        leg.line.stall()
        leg.send(50)
    for leg, count in zip(rig.legs, before, strict=True):
        wait_until(lambda leg=leg, count=count: leg.line.connections > count, 60, f"{leg.name} to dial again")
    for leg in rig.legs:
        # Until the remote notices too, it may hand some messages to the old connection.
        leg.expect_promise(in_order=not leg.is_inbound)


@on_servers()
def test_the_site_is_killed(kits, make_rig):
    rig = make_rig()
    rig.both_ways(kits)
    for leg in rig.start():
        leg.strand(100)
    rig.site.kill()
    for leg in rig.legs:
        leg.line.reset()
        leg.line.restore()
        if leg.is_inbound:
            leg.send(50)
    for leg in rig.start():
        leg.send(50)
    for leg in rig.legs:
        leg.expect_promise()


@on_servers(overrides("refusing_destination"))
def test_a_refused_message_is_parked_and_the_rest_flow_on(kits, make_rig):
    rig = make_rig()
    rig.outbound(kits, refusing=True)
    for leg in rig.start():
        leg.send(5)
        rig.here.put(leg.from_name, [Letter(b"unwanted", "unwanted")], "refused")
        leg.send(5)
    for leg in rig.legs:
        message = parked(leg)
        assert message.body == b"unwanted" and message.headers["x-parked-reason"], leg.name
        leg.expect_promise(parked=1)


@on_servers(lambda kit: kit.is_destination and kit.max_body)
def test_a_message_too_large_for_the_remote_is_parked(kits, make_rig):
    rig = make_rig(limits={"message_size": "32MiB"})
    rig.outbound([kit for kit in kits if kit.max_body])
    for leg in rig.start():
        large = Letter(bytes(leg.kit.max_body + 1), "large")
        leg.send(3)
        rig.here.put(leg.from_name, [large])
        leg.send(3)
        message = parked(leg)
        assert message.body == large.body and message.headers["x-parked-reason"], leg.name
        leg.expect_promise(parked=1)
        # A broker may hang up without a word. Then it is tried behind each of the three, as the first of several, alone
        # for the three `attempts`, and after a probe.
        tries = leg.line.bytes[leg.onward] // len(large.body)
        assert tries <= 3 + 1 + 3 + 1, f"{leg.name} went on sending it"


@on_servers(lambda kit: kit.is_source)
def test_a_message_too_large_for_this_site_is_parked(kits, make_rig):
    rig = make_rig(limits={"message_size": "16KiB"})
    rig.inbound(kits)
    for leg in rig.start():
        large = Letter(os.urandom(20_000), "large")
        leg.send(3)
        leg.source.put(leg.from_name, [large])
        leg.send(3)
        message = parked(leg)
        assert message.body == large.body and message.headers["x-parked-reason"].startswith("too large"), leg.name
        leg.expect_all()


@on_servers()
def test_a_wrong_password_is_named_and_not_shown(kits, make_rig):
    rig = make_rig()
    rig.both_ways(kits, password="Wr0ngSecret")
    for leg in rig.start(state=lambda state: True):
        if not leg.is_inbound:
            leg.send(20)
        leg.link(state="retrying", error=lambda error, leg=leg: re.search(leg.kit.login_refused, error or ""))
    for leg in rig.legs:
        # More tries than `attempts`, except at the heavy brokers, which take seconds to refuse a login.
        enough = leg.line.connections + (1 if leg.kit.is_heavy else 8)
        wait_until(lambda leg=leg, enough=enough: leg.line.connections >= enough, 60)
        leg.link(backlog=len(leg.sent), moved=0, parked=0)
    assert "Wr0ngSecret" not in rig.site.log() + str(rig.site.links())
    rig.site.stop()
    for leg in rig.legs:
        rig.routes["remotes"][leg.remotes[0]]["url"] = leg.kit.url(leg.line.port)
    for leg in rig.start():
        leg.send(5)
        leg.expect_all()


@on_servers()
def test_the_next_url_takes_over(kits, make_rig):
    rig = make_rig()
    for leg in rig.both_ways(kits, urls=3):
        leg.lines[0].cut()
    for leg in rig.start():
        leg.send(20)
        leg.expect_all()
        assert [bool(line.connections) for line in leg.lines] == [False, True, False], leg.name
        leg.lines[1].cut()
        leg.send(20)
    for leg in rig.legs:
        wait_until(lambda leg=leg: leg.lines[2].connections, what=f"{leg.name} to dial its third URL")
        leg.expect_promise()


@on_servers(overrides("delete_source"))
def test_a_deleted_source_is_noticed(kits, make_rig):
    rig = make_rig()
    rig.inbound(kits, remote={"heartbeat": "1s"})
    deleted = []
    for leg in rig.start():
        leg.send(5)
        leg.expect_promise()
        if leg.source.delete_source(leg.from_name):
            deleted.append(leg)
    assert deleted
    for leg in deleted:
        logged = f"link {leg.name} is retrying"
        wait_until(lambda logged=logged: logged in rig.site.log(), 60, repr(logged), show=rig.site.links)
        leg.link(state="running")
        leg.send(5)
        leg.expect_promise()


@on_servers()
def test_rate_holds_a_link_back(kits, make_rig):
    rig = make_rig()
    rig.both_ways(kits, shovel={"rate": "50/s"})
    rig.start()
    began = time.monotonic()
    for leg in rig.legs:
        leg.send(60)

    def all_moved():
        moved = [link["moved"] for link in rig.site.links().values()]
        assert max(moved) <= (time.monotonic() - began) * 50 + 5
        return min(moved) == 60

    wait_until(all_moved, 60, show=rig.site.links)
    for leg in rig.legs:
        leg.expect_all()


@on_servers()
def test_a_paused_link_moves_nothing_and_loses_nothing(kits, make_rig):
    rig = make_rig()
    legs, twins = rig.both_ways(kits), rig.both_ways(kits, suffix="-twin")
    rig.start()

    def restart(paused):
        rig.site.stop()
        for leg in legs:
            rig.routes["shovels"][leg.name]["paused"] = paused
        for leg in rig.start(state=lambda state: True):
            leg.link(state="paused" if paused and leg in legs else "running")
        return legs

    for leg in restart(paused=True):
        leg.send(30)
    for twin in twins:
        twin.send(30)
        twin.expect_all()
    for leg in legs:
        assert leg.collect() == [], leg.name
    for leg in restart(paused=False):
        leg.expect_promise()


@on_servers(is_lossless_source)
def test_a_full_destination_leaves_the_backlog_at_the_source_or_in_the_buffer(kits, make_rig):
    size = 4000
    rig = make_rig()
    rig.inbound(filter(is_lossless_source, kits), shovel={"window": 20}, queue={"max_length": 50, "overflow": "reject"})
    for leg in rig.start():
        leg.send(300, size)
    for leg in rig.legs:
        leg.link(state="retrying", moved=50)
    for leg in rig.legs:
        for moved in range(51, 56):  # each takes another try
            leg.got += rig.here.take(leg.to_name, 1)
            leg.link(moved=moved)
        if leg.source.holds_backlog:
            assert leg.line.bytes[leg.onward] < 150 * size, f"{leg.name} took in far more than its window"
        else:
            leg.link(backlog=245, moved=55)
        leg.expect_all()


@on_servers()
def test_links_with_neither_end_here(server, kits, make_kit, make_rig):
    """From this server to each light one and to itself. A heavy one is also fed by each light one."""
    light = [make_kit(each[0]) for name, each in SERVERS.items() if name != server and not each[0].is_heavy]
    own, rig = kits[0], make_rig()
    pairs = [(own, other) for other in (own, *light)]
    if own.is_heavy or not own.is_source:
        pairs += [(other, own) for other in light]
    for source, destination in pairs:
        if source.is_source and destination.is_destination:
            rig.add(source, destination)
    for leg in rig.start():
        leg.send_these([replace(letter, headers={"unit": "°C"}) for letter in leg.letters(50)])
    for leg in rig.legs:
        leg.expect_all()
        if "none" not in (leg.source.header_values, leg.destination.header_values):
            assert leg.got[0].headers["unit"] == "°C", leg.name
        leg.line.hold(leg.back)
        leg.send(50)
        for line in leg.lines:
            line.cut()
        leg.link(state="retrying")
        for line in leg.lines:
            line.restore()
    for leg in rig.legs:
        leg.expect_promise()
