"""What the keys of listeners, exchanges, queues, streams and vhosts do on a running site."""

import socket
import sys

import pytest

from tests.adapters.http.api.clients import bodies, drain, publish
from tests.support import amqp
from tests.support.amqp import bodies_of
from tests.support.mqtt import MqttClient
from tests.support.wait import wait_until

ROUTES = """
listen:
  amqp: ${AMQP_PORT}
  http: ${HTTP_PORT}
  mqtt: {address: "127.0.0.1:${MQTT_PORT}", vhost: lab}
  nats: {address: "${NATS_PORT}", vhost: lab}
exchanges:
  exact: direct
  tagged: headers
queues:
  key-one: {bind: {key: "s.*.t"}}
  topic-one: {bind: {topic: s/+/t}}
  subject-one: {bind: {subject: "s.*.t"}}
  key-rest: {bind: {key: "s.#"}}
  topic-rest: {bind: {topic: "s/#"}}
  subject-rest: {bind: {subject: "s.>"}}
  listed: {bind: [{exchange: exact, key: [a, b]}, {subject: listed}]}
  default: {bind: {exchange: tagged, headers: {a: 1, b: 2}}}
  all: {bind: {exchange: tagged, headers: {a: 1, b: 2}, match: all}}
  any: {bind: {exchange: tagged, headers: {a: 1, b: 2}, match: any}}
  small: {max_bytes: 10, overflow: drop-oldest}
  single: {single_consumer: true}
streams:
  short: {max_length: 2}
  light: {max_bytes: 2500}
  brief: {max_age: 1ms}
  once: {dedup: 1h}
vhosts:
  lab:
    exchanges: {results: fanout}
    queues:
      heard: {bind: {topic: heard}}
      results: {bind: {exchange: results}}
    streams:
      results-log: {bind: {exchange: results}}
    shovels:
      file: {from: {queue: samples}, to: {exchange: results}}
shovels:
  fetch: {from: {vhost: lab, queue: outbox}, to: {queue: fetched}}
"""


@pytest.fixture(scope="module")
def site(make_module_site):
    return make_module_site(ROUTES)


def stored(site, stream, query=""):
    answer = site.http("GET", f"/v1/streams/{stream}/messages?start=first{query}")
    assert answer.status == 200, answer.body
    return bodies(answer.json()["messages"])


def test_the_three_spellings_bind_the_shared_exchange(site):
    topics = ["s", "s/a", "s/a/t", "s/a/b/t"]
    for topic in ["other/a/t", *topics]:
        publish(site, f"/v1/topics/{topic}", topic)
    expected = dict.fromkeys(["key-one", "topic-one", "subject-one"], topics[2:3])
    expected |= {"key-rest": topics, "topic-rest": topics, "subject-rest": topics[1:]}
    assert {queue: bodies(drain(site, queue)) for queue in expected} == expected


def test_bindings_and_their_keys_may_be_lists(site):
    for path in ("exchanges/exact?key=a", "exchanges/exact?key=b", "exchanges/exact?key=c", "topics/listed"):
        publish(site, f"/v1/{path}", path[-1])
    assert bodies(drain(site, "listed")) == ["a", "b", "d"]


def test_match_asks_for_all_headers_or_any(site):
    for body, headers in {b"both": {"a": "1", "b": "2"}, b"one": {"b": "2"}, b"none": {"a": "2"}}.items():
        amqp.publish(site, "", [body], "tagged", headers=headers)
    assert [bodies(drain(site, queue)) for queue in ("default", "all", "any")] == [["both"], ["both"], ["both", "one"]]


def test_a_queue_past_max_bytes_drops_the_oldest(site):
    amqp.publish(site, "small", [b"1111", b"2222", b"3333"])
    assert bodies(drain(site, "small")) == ["2222", "3333"]


def test_a_single_consumer_gets_everything_until_it_leaves(site):
    with amqp.channel(site) as channel:
        got = []
        for tag in ("first", "second"):
            channel.basic_consume("single", lambda _c, m, _p, _b: got.append(m.consumer_tag), True, consumer_tag=tag)

        def send(count):
            total = len(got) + count
            amqp.publish(site, "single", amqp.numbered(count))
            wait_until(lambda: channel.connection.process_data_events() or len(got) == total)

        send(4)
        channel.basic_cancel("first")
        send(1)
    assert got == ["first"] * 4 + ["second"]


@pytest.mark.parametrize(("stream", "kept"), [("short", "bc"), ("light", "bc"), ("brief", "")])
def test_a_stream_keeps_what_its_retention_allows(site, stream, kept):
    for letter in "abc":
        publish(site, f"/v1/streams/{stream}", letter * 1000)
    wait_until(lambda: stored(site, stream) == [letter * 1000 for letter in kept])


def test_a_stream_with_dedup_stores_an_id_once(site):
    amqp.publish(site, "once", [b"a", b"a", b"b"], ids=["1", "1", "2"])
    assert stored(site, "once") == ["a", "b"]


def test_a_vhost_has_its_own_exchanges_queues_streams_and_shovels(site):
    amqp.publish(site, "samples", [b"x"], vhost="lab")
    assert bodies_of(amqp.take(site, "results", 1, vhost="lab")) == [b"x"]
    wait_until(lambda: stored(site, "results-log", "&vhost=lab") == ["x"])
    for path in ("exchanges/results", "queues/results", "queues/samples", "streams/results-log"):
        assert site.http("POST", f"/v1/{path}", b"x").status == 404


def test_a_shovel_takes_from_another_vhost(site):
    amqp.publish(site, "outbox", [b"x"], vhost="lab")
    assert bodies_of(amqp.take(site, "fetched", 1)) == [b"x"]


def test_a_listeners_vhost_is_where_its_clients_publish(site):
    with MqttClient(site.port("mqtt")) as client:
        client.publish("heard", b"mqtt")
    with socket.create_connection(("127.0.0.1", site.port("nats")), 30) as nats:
        nats.sendall(b"CONNECT {}\r\nPUB heard 4\r\nnats\r\n")
        assert bodies_of(amqp.take(site, "heard", 2, vhost="lab")) == [b"mqtt", b"nats"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs a second loopback address")
def test_a_bare_port_binds_only_loopback_and_a_host_only_that_host(make_site):
    """Had either listener bound every address, the other could not have the same port."""
    site = make_site('listen: {http: "${HTTP_PORT}", nats: "127.0.0.2:${HTTP_PORT}"}')
    assert site.http("GET", "/healthz").status == 200
    with socket.create_connection(("127.0.0.2", site.port("http")), 30) as nats, nats.makefile("rb") as lines:
        assert lines.readline().startswith(b"INFO ")


def test_what_http_posts_and_what_a_buffer_gets_at_qos_0_outlive_a_kill(make_site):
    site = make_site("queues: {q: }\nshovels: {held: {from: {topic: t}, to: {queue: q}, paused: true}}")
    with MqttClient(site.port("mqtt")) as client:
        client.publish("t", b"at most once", qos=0)
        wait_until(lambda: site.links()["held"]["backlog"] == 1)
    publish(site, "/v1/queues/q", b"posted")  # whose commit follows the buffer's
    site.restart(hard=True)
    assert [bodies(drain(site, queue)) for queue in ("q", "held.buffer")] == [["posted"], ["at most once"]]
    assert [folder.name for folder in (site.folder / "data").iterdir()] == ["local"]


def test_a_store_in_memory_writes_no_folder_and_starts_empty(make_site):
    site = make_site("store: memory\nqueues: {q: }")
    publish(site, "/v1/queues/q", b"x")
    assert amqp.depth(site, "q") == 1
    site.restart()
    assert amqp.depth(site, "q") == 0
    assert not (site.folder / "data").exists() and not (site.folder / "memory").exists()
