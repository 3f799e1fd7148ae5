"""What the keys of remotes, shovels and federation do between two running sites."""

import http.client
import socket
import time

import pytest

from tests.adapters.http.api.clients import bodies, drain, publish
from tests.gateway.links.pairs import link_of, saying
from tests.support import amqp
from tests.support.amqp import bodies_of, numbered
from tests.support.line import FROM_TARGET
from tests.support.wait import wait_until

EXCHANGES = "exchanges: {once: topic, twice: topic, held: topic, slow: topic, keyed: topic, spoken: topic}"
HUB = f"""
site: hub
users:
  admin: {{password: admin, role: admin, vhosts: [/, lab]}}
  any: {{password: any, sites: "*"}}
  edge: {{password: secret, vhosts: [/, lab]}}
{EXCHANGES}
queues:
  once: {{bind: {{exchange: once, key: "#"}}}}
  twice: {{bind: {{exchange: twice, key: "#"}}}}
  slow: {{bind: {{exchange: slow, key: "#"}}}}
  keyed: {{bind: {{exchange: keyed, key: "#"}}}}
  spoken: {{bind: {{exchange: spoken, key: "#"}}}}
  by-site: {{dedup: {{by: [id, site]}}}}
  by-id: {{dedup: {{by: id}}}}
streams: {{log: }}
vhosts:
  lab:
    queues: {{heard: {{bind: {{topic: "lab/#"}}}}}}
"""
EDGE = f"""
site: edge
remotes:
  hub: {{url: "crossdock://127.0.0.1:${{HUB}}", user: edge, password: secret}}
  lab: crossdock://edge:secret@127.0.0.1:${{HUB}}/lab
{EXCHANGES}
queues:
  renamed: {{bind: {{topic: "new/#"}}}}
shovels:
  in-topic: {{from: {{key: "k.*.#"}}, to: {{topic: "new/{{site}}/{{2}}/{{1}}/{{key}}"}}}}
  in-subject: {{from: {{subject: "s.*.>"}}, to: {{subject: "new.{{site}}.{{2}}.{{1}}.{{key}}"}}}}
  dropped: {{from: {{queue: dropped}}, to: {{exchange: amq.direct, unroutable: drop}}}}
  parked: {{from: {{queue: parked}}, to: {{remote: hub, topic: nobody, unroutable: park}}}}
  light: {{from: {{topic: light}}, to: {{queue: light}}, paused: true, buffer: {{max_bytes: 10}}}}
  by-key: {{from: {{topic: "by-key/+"}}, to: {{queue: by-key}}, dedup: {{by: key, compare: body}}}}
  by-list: {{from: {{topic: "by-list/+"}}, to: {{queue: by-list}}, dedup: {{by: [key, "header:n"]}}}}
  few: {{from: {{topic: few}}, to: {{queue: few}}, dedup: {{max_ids: 10}}}}
  by-site: {{from: {{queue: by-site}}, to: {{remote: hub, queue: by-site}}}}
  by-id: {{from: {{queue: by-id}}, to: {{remote: hub, queue: by-id}}}}
  to-lab: {{from: {{queue: to-lab}}, to: {{remote: lab, queue: arrived}}}}
federation:
  once: {{remote: hub, exchange: once, direction: push}}
  twice: {{remote: hub, exchange: twice, direction: push, dedup: off}}
  held: {{remote: hub, queue: held, direction: push, paused: true}}
  slow: {{remote: hub, exchange: slow, direction: push, rate: 50/s}}
  keyed: {{remote: hub, exchange: keyed, direction: push, key: "in.*"}}
  spoken: {{remote: hub, exchange: spoken, direction: push, subject: "in.>"}}
vhosts:
  plant:
    federation:
      plant: {{remote: lab, topic: "lab/#", direction: push}}
"""


@pytest.fixture(scope="module")
def hub(make_module_site):
    return make_module_site(HUB, ("amqp", "nats", "http"), auth=("admin", "admin"))


@pytest.fixture(scope="module")
def edge(make_module_site, hub):
    return make_module_site(EDGE, env={"HUB": str(hub.port("http"))})


def wait_until_routed(edge, exchange, key, vhost="%2F"):
    """Leaves one message, `first`, on its way."""
    wait_until(lambda: publish(edge, f"/v1/exchanges/{exchange}?key={key}&vhost={vhost}", b"first")["routed"])


@pytest.mark.parametrize("start", ["k", "s"])
def test_placeholders_take_the_templates_spelling(edge, start):
    publish(edge, f"/v1/topics/{start}/a/b/c")
    assert amqp.take(edge, "renamed", 1)[0].key == f"new.edge.b.c.a.{start}.a.b.c"


def test_unroutable_overrides_the_default_of_each_exchange(edge, hub):
    for queue in ("dropped", "parked"):
        publish(edge, f"/v1/queues/{queue}", b"x")
    link_of(edge, "dropped", dropped=1, parked=0, backlog=0)
    link_of(edge, "parked", dropped=0, parked=1, backlog=0)
    wait_until(lambda: {each["name"]: each["parked"] for each in hub.http("GET", "/v1/sites").json()}["edge"] == 1)
    assert bodies(drain(edge, "parked.parked")) == ["x"]


def test_a_buffer_past_max_bytes_drops_the_oldest(edge):
    amqp.publish(edge, "light", [b"1111", b"2222", b"3333"], "amq.topic")
    link_of(edge, "light", backlog=2, dropped=1)
    assert bodies(drain(edge, "light.buffer")) == ["2222", "3333"]


@pytest.mark.parametrize(("link", "passed"), [("by-key", ["0", "2"]), ("by-list", ["0", "2", "3"])])
def test_dedup_by_the_key_alone_or_with_a_header(edge, link, passed):
    for number, (key, header) in enumerate(["a1", "a1", "b1", "a2"]):
        amqp.publish(edge, f"{link}.{key}", [b"same"], "amq.topic", [str(number)], headers={"n": header})
    link_of(edge, link, moved=len(passed), duplicates=4 - len(passed))
    assert [got.properties.message_id for got in amqp.take(edge, link, len(passed))] == passed


def test_past_max_ids_the_oldest_ids_are_forgotten(edge):
    amqp.publish(edge, "few", numbered(30), "amq.topic", [str(number) for number in range(30)])
    link_of(edge, "few", moved=30)
    amqp.publish(edge, "few", [b"29", b"0"], "amq.topic", ["29", "0"])
    link_of(edge, "few", moved=31, duplicates=1)
    assert bodies_of(amqp.take(edge, "few", 31))[-1] == b"0"


@pytest.mark.parametrize(("queue", "kept", "parked"), [("by-site", 2, None), ("by-id", 1, 1)])
def test_an_id_from_another_site_is_a_conflict_unless_dedup_is_by_site(edge, hub, queue, kept, parked):
    amqp.publish(hub, queue, [b"same", b"same"], ids=["1", "1"])
    amqp.publish(edge, queue, [b"same"], ids=["1"])
    wait_until(lambda: (amqp.depth(hub, queue), amqp.depth(hub, f"{queue}.parked")) == (kept, parked))


def test_the_path_of_a_sites_url_is_the_vhost(edge, hub):
    publish(edge, "/v1/queues/to-lab", b"x")
    assert bodies_of(amqp.take(hub, "arrived", 1, vhost="lab")) == [b"x"]
    assert amqp.depth(hub, "arrived") is None


def test_a_vhost_has_its_own_federation(edge, hub):
    wait_until_routed(edge, "amq.topic", "lab.a", "plant")
    assert bodies_of(amqp.take(hub, "heard", 1, vhost="lab")) == [b"first"]
    assert not publish(edge, "/v1/topics/lab/a")["routed"]


@pytest.mark.parametrize(("name", "passed"), [("once", [b"a", b"b"]), ("twice", [b"a", b"a", b"b"])])
def test_federation_drops_repeats_unless_dedup_is_off(edge, hub, name, passed):
    wait_until_routed(edge, name, "k")
    amqp.publish(edge, "k", [b"a", b"a", b"b"], name, ["1", "1", "2"])
    assert bodies_of(amqp.take(hub, name, 1 + len(passed))) == [b"first", *passed]


@pytest.mark.parametrize(("name", "crossing"), [("keyed", ["in.a"]), ("spoken", ["in.a", "in.a.b"])])
def test_federation_keeps_to_a_key_or_a_subject(edge, hub, name, crossing):
    wait_until_routed(edge, name, "in.first")
    for key in ("in", "in.a", "out.a", "in.a.b", "in.last"):
        amqp.publish(edge, key, [b"x"], name)
    assert [got.key for got in amqp.take(hub, name, len(crossing) + 2)] == ["in.first", *crossing, "in.last"]


def test_paused_federation_moves_nothing_until_it_is_resumed(edge, hub):
    publish(edge, "/v1/queues/held", b"x")
    link_of(edge, "held", state="paused", moved=0)
    assert amqp.depth(edge, "held") == 1
    assert edge.http("POST", "/v1/links/held/resume").status == 200
    assert bodies_of(amqp.take(hub, "held", 1)) == [b"x"]


def test_a_rate_holds_federation_back(edge, hub):
    wait_until_routed(edge, "slow", "k")
    began = time.monotonic()
    amqp.publish(edge, "k", numbered(30), "slow")
    amqp.take(hub, "slow", 31)
    assert time.monotonic() - began > 0.4  # a busy machine only adds to it


@pytest.mark.parametrize("kind", ["shovel", "federation"])
def test_no_more_than_the_window_is_in_flight(hub, make_site, make_line, kind):
    name, line = f"window-{kind}", make_line(hub.port("http"))
    with amqp.channel(hub) as channel:
        channel.queue_declare(name, durable=True)
        channel.queue_bind(name, "amq.topic", name)
    links = {
        "shovel": f"shovels: {{move: {{from: {{key: {name}}}, to: {{remote: hub, key: {name}}}, window: 3}}}}",
        "federation": f"federation: {{move: {{remote: hub, key: {name}, direction: push, window: 3}}}}",
    }
    site = make_site(f"site: {name}\nremotes: {{hub: 'crossdock://any:any@127.0.0.1:{line.port}'}}\n{links[kind]}")
    wait_until_routed(site, "amq.topic", name)
    link_of(site, moved=1)
    line.hold(FROM_TARGET)
    amqp.publish(site, name, numbered(10), "amq.topic")
    assert bodies_of(amqp.take(hub, name, 4)) == [b"first", *numbered(3)]
    assert amqp.depth(hub, name) == 0
    line.release()
    assert bodies_of(amqp.take(hub, name, 7)) == numbered(7, 3)


def test_retry_sets_the_wait_of_shovels_and_federation(hub, make_site):
    site = make_site(f"""
        site: refused
        remotes: {{hub: "crossdock://any:any@127.0.0.1:{hub.port("http")}"}}
        shovels:
          patient: {{from: {{queue: out}}, to: {{remote: hub, exchange: missing}}, retry: {{first: 1h, max: 2h}}}}
        federation:
          waiting: {{remote: hub, exchange: amq.topic, remote_exchange: missing, retry: {{first: 1h, max: 2h}}}}
    """)
    for name in ("patient", "waiting"):
        link_of(site, name, error=saying("missing"), next_try_seconds=lambda seconds: 600 < (seconds or 0) <= 7200)


def test_a_remotes_headers_are_in_the_request_to_another_site(make_site):
    with socket.create_server(("127.0.0.1", 0)) as ingress:
        ingress.settimeout(30)
        make_site(f"""
            site: edge
            remotes:
              hub: {{url: "crossdock://127.0.0.1:{ingress.getsockname()[1]}", headers: {{X-Gate: open}}}}
            shovels: {{move: {{from: {{queue: out}}, to: {{remote: hub, queue: in}}}}}}
        """)
        connection, _ = ingress.accept()
        connection.settimeout(30)
        with connection, connection.makefile("rb") as request:
            assert request.readline() == b"GET /link HTTP/1.1\r\n"
            assert http.client.parse_headers(request)["X-Gate"] == "open"


def test_each_kind_of_start_in_a_stream_of_a_site_or_of_jetstream(hub, make_site):
    amqp.publish(hub, "log", numbered(3, 1))
    firsts = {"first": 1, "last": 3, "next": 4, "2": 2, "1h": 1, "2001-01-01T00:00:00Z": 1}
    cases = {f"{remote}{n}": (remote, start) for remote in ("site", "nats") for n, start in enumerate(firsts)}
    routes = f"""
site: reader
remotes:
  site: crossdock://any:any@127.0.0.1:{hub.port("http")}
  nats: nats://any:any@127.0.0.1:{hub.port("nats")}
shovels:
"""
    for name, (remote, start) in cases.items():
        routes += f"  {name}: {{from: {{remote: {remote}, stream: log, start: '{start}'}}, to: {{queue: {name}}}}}\n"
    site = make_site(routes)
    for name in cases:
        link_of(site, name, state="running")
    amqp.publish(hub, "log", [b"4"])
    for name, (_, start) in cases.items():
        expected = numbered(5)[firsts[start] :]
        assert bodies_of(amqp.take(site, name, len(expected))) == expected, name


def test_a_rate_holds_back_a_remote(hub, make_site):
    site = make_site(f"""
        site: paced
        remotes:
          capped: {{url: "crossdock://any:any@127.0.0.1:{hub.port("http")}", rate: 50/s}}
        shovels:
          capped: {{from: {{queue: capped}}, to: {{remote: capped, queue: capped}}}}
    """)
    link_of(site, "capped", state="running")
    began = time.monotonic()
    amqp.publish(site, "capped", numbered(30))
    amqp.take(hub, "capped", 30)
    assert time.monotonic() - began > 0.4
