"""A trace across links: both ways, over several hops, in a ring, and past sites that cannot or may not tell."""

import pytest

from adapters.site import frames
from tests.gateway.links.pairs import QUICK_RETRY, link_of
from tests.support import amqp
from tests.support.line import FROM_TARGET, Line
from tests.support.site_peer import SitePeer
from tests.support.wait import wait_until
from tests.system.trace.asking import crossdock, events, states, told, trace

PROTOCOLS = ("amqp", "http")
HUB = """
site: hub
users:
  admin: {password: secret, role: admin, vhosts: [/, other]}
  east: {password: secret}
  west: {password: secret, write: [inbox], read: [for-west]}
queues: {relay: , inbox: , private: , for-west: }
vhosts: {other: {queues: {elsewhere: }}}
"""


def remote(name, port, login=""):
    return f'  {name}: "crossdock://{login}127.0.0.1:{port}"\n'


@pytest.fixture(scope="module")
def star(make_module_site):
    """Both edges dial the hub. `east` may use all of the vhost, and `west` has grants."""
    hub = make_module_site(HUB, PROTOCOLS, auth=("admin", "secret"))
    with Line(hub.port("http")) as line:
        east = make_module_site(
            f"site: east\nvhosts: {{own: {{queues: {{local: }}}}}}\nremotes:\n{remote('hq', line.port, 'east:secret@')}"
            f"shovels:\n  up: {{from: {{queue: out}}, to: {{remote: hq, queue: for-west}}, {QUICK_RETRY}}}\n",
            PROTOCOLS,
        )
        west = make_module_site(
            f"site: west\nremotes:\n{remote('hq', hub.port('http'), 'west:secret@')}shovels:\n"
            f"  down: {{from: {{remote: hq, queue: for-west}}, to: {{queue: in}}, {QUICK_RETRY}}}\n"
            f"  up: {{from: {{queue: out}}, to: {{remote: hq, queue: inbox}}, {QUICK_RETRY}}}\n",
            PROTOCOLS,
        )
        link_of(east, "up", state="running")
        link_of(west, "down", state="running")
        yield hub, east, west, line


def test_a_message_is_followed_from_edge_to_edge_whoever_asks(star):
    hub, east, west, _ = star
    amqp.publish(east, "out", [b"x"])
    minted = amqp.take(west, "in", 1)[0].properties.message_id
    for asker, via in ((hub, []), (east, ["hub"])):
        told(asker, minted, "accepted routed sent settled", "east")
        told(asker, minted, "accepted routed sent settled", "hub")
        found = told(asker, minted, "sent accepted routed delivered acknowledged", "west")
        assert found["complete"]
        assert (found["events"][0]["site"], found["sites"][-1]["site"], found["sites"][-1]["via"]) == (
            "east",
            "west",
            via,
        )
        assert [event["peer"] for event in found["events"] if event["event"] == "sent" and "peer" in event] == [
            "hub",
            "west",
        ]


def test_a_repeat_that_a_link_drops(star):
    hub, east, west, _ = star
    amqp.publish(east, "out", [b"x", b"x"], ids=["again"] * 2)
    amqp.take(west, "in", 1)
    found = wait_until(lambda: "duplicate" in events(found := trace(hub, "again")) and found)
    assert [(e["site"], e["link"]) for e in found["events"] if e["event"] == "duplicate"] == [("east", "up")]


def test_a_site_without_a_role_learns_of_its_vhost_and_of_no_user(star):
    hub, east, *_ = star
    amqp.publish(hub, "elsewhere", [b"x"], ids=["fenced"], vhost="other")
    amqp.publish(east, "local", [b"x"], ids=["fenced"], vhost="own")
    assert {(e["site"], e["vhost"]) for e in trace(hub, "fenced")["events"]} == {("hub", "other")}
    assert {(e["site"], e["vhost"]) for e in trace(east, "fenced")["events"]} == {("east", "own")}
    amqp.publish(hub, "private", [b"x"], ids=["read"])
    amqp.take(hub, "private", 1)
    way = "accepted routed delivered acknowledged"
    assert told(hub, "read", way)["events"][2]["user"] == "admin"
    assert "admin" not in str(told(east, "read", way))


def test_a_site_with_grants_learns_only_of_what_they_cover(star):
    hub, east, west, _ = star
    amqp.publish(hub, "private", [b"x"], ids=["not yours"])
    amqp.publish(hub, "inbox", [b"x"], ids=["not yours"])
    amqp.publish(east, "", [b"x"], "amq.topic", ["not yours"])
    assert events(trace(hub, "not yours")).count("accepted") == 3
    found = trace(west, "not yours")
    assert (found["events"], found["complete"], states(found)) == ([], False, {"west": "answered", "hub": "restricted"})
    amqp.publish(west, "out", [b"x"], ids=["yours"])
    assert told(west, "yours", "accepted routed", "hub")["sites"][1]["waiting_in"] == ["inbox"]


def test_asking_needs_a_role(star):
    assert star[0].http("GET", "/v1/trace/x", auth=("east", "secret")).status == 403


def test_a_silent_or_absent_site_is_named(star):
    hub, east, _, line = star
    line.hold(FROM_TARGET)
    silent = next(each for each in trace(hub, "x", "?timeout=0.2")["sites"] if each["site"] == "east")
    assert (silent["state"], silent["note"]) == ("unreachable", "it did not answer within 0.2 s")
    line.cut()
    wait_until(lambda: "east could not be reached: it is not linked in" in crossdock(hub, "trace", "x").stdout)
    wait_until(lambda: "hub could not be reached: the remote 'hq' is not" in crossdock(east, "trace", "x").stdout)
    line.release()
    line.restore()
    wait_until(lambda: trace(hub, "x")["complete"])


def test_a_ring_answers_once_for_each_site_and_by_any_way(make_site):
    names = ("a", "b", "c")
    sites = [make_site(f"site: {name}", PROTOCOLS, start=False) for name in names]
    with Line(sites[1].port("http")) as line:
        for name, site, port in zip(
            names, sites, (line.port, sites[2].port("http"), sites[0].port("http")), strict=True
        ):
            site.rewrite(
                f"site: {name}\nqueues: {{all: {{bind: {{exchange: amq.topic, key: '#'}}}}}}\n"
                f"remotes:\n{remote('next', port)}"
                f"federation:\n  ring: {{remote: next, topic: '#', direction: both, {QUICK_RETRY}}}\n"
            )
            site.start()
        a, sent = sites[0], []

        def comes_twice():
            """Not before the interest has gone round."""
            sent.append(a.http("POST", "/v1/topics/t", b"x").json()["id"])
            earlier = sent[len(sent) // 2]
            return "duplicate" in events(trace(a, earlier)) and earlier

        minted = wait_until(comes_twice)
        found = wait_until(
            lambda: all((found := trace(a, minted))["sites"][n]["waiting_in"] for n in range(3)) and found
        )
        assert sorted(each["site"] for each in found["sites"]) == ["a", "b", "c"]
        assert all(events(found, name).count("routed") == 1 for name in names)
        line.cut()
        link_of(a, "ring", state="retrying")
        found = trace(a, minted)
        assert (found["complete"], found["sites"][2]["site"], found["sites"][2]["via"]) == (True, "b", ["c"])

        with SitePeer.dial(a, "eager") as eager:
            eager.hello()
            ask = frames.Ask(7, b"token", minted.encode(), ["eager"], True, 20_000)
            eager.tell(1, ask)
            assert {account.site for account in eager.expect(frames.Tell).accounts} >= {"a", "b", "c"}
            eager.tell(1, ask)
            assert eager.expect(frames.Tell).accounts == []


def test_a_site_that_links_in_as_a_limited_admin_is_told_only_of_its_vhost(make_site):
    hub = make_site(HUB.replace("east: {", "east: {role: admin, vhosts: /, "), PROTOCOLS, auth=("admin", "secret"))
    east = make_site(
        f"site: east\nremotes:\n{remote('hq', hub.port('http'), 'east:secret@')}"
        "shovels: {up: {from: {queue: out}, to: {remote: hq, queue: inbox}}}",
        PROTOCOLS,
    )
    link_of(east, "up", state="running")
    amqp.publish(hub, "private", [b"x"], ids=["both"])
    amqp.publish(hub, "elsewhere", [b"x"], ids=["both"], vhost="other")
    assert {event["vhost"] for event in east.http("GET", "/v1/trace/both").json()["events"]} == {"/"}
