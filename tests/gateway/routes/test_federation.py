"""The `federation` section."""

import pytest

from broker.model.settings import DedupSettings, QueueSettings, Rate
from broker.model.topic_syntax import TopicSyntax
from gateway.routes.model import Direction, Federation, Pattern, Retry

SITE = """
site: here
remotes: {east: "crossdock://e", west: "amqp://w", m: "mqtt://m"}
exchanges: {all: fanout}
queues: {single: {single_consumer: true}}
"""


def test_a_pattern_alone_pulls_topics(folder):
    routes = folder.load(SITE + "federation: {f: {remote: east, topic: a/#}}")
    pattern = Pattern("a/#", TopicSyntax.TOPIC, b"a.#")
    east = routes.remotes["east"]
    assert routes.federation == {
        "f": Federation("f", "/", east, Direction.PULL, "amq.topic", None, "amq.topic", (pattern,))
    }
    assert routes.shovels == {}


def test_every_key_of_a_federated_exchange(folder):
    link = folder.load(
        SITE
        + """federation:
  f: {remote: [west], exchange: all, remote_exchange: there, key: [a.*, b], direction: Both, max_hops: 2, window: 5,
      retry: {first: 1s}, dedup: 5s, buffer: {max_length: 9}, rate: 3/s, paused: yes}"""
    ).federation["f"]
    assert (link.exchange, link.remote_name, link.direction, link.max_hops) == ("all", "there", Direction.BOTH, 2)
    assert [pattern.binding_key for pattern in link.patterns] == [b"a.*", b"b"]
    assert (link.retry, link.dedup, link.rate) == (Retry(first=1), DedupSettings(5000), Rate(3))
    assert (link.buffer, link.window, link.paused) == (QueueSettings(keep_all=True, max_length=9), 5, True)


def test_several_remotes_give_a_link_each_in_the_vhost(folder):
    routes = folder.load(SITE + "vhosts: {v: {federation: {jobs: {remote: [east, west], queue: q, remote_queue: r}}}}")
    assert routes.vhosts["/"].federation == {}
    assert [
        (name, link.vhost, link.remote.name, link.queue, link.exchange, link.remote_name)
        for name, link in routes.federation.items()
    ] == [("jobs.east", "v", "east", "q", None, "r"), ("jobs.west", "v", "west", "q", None, "r")]


def test_included_files_add_to_it(folder):
    folder.write("federation: {g: {remote: west, queue: q}}", "more.yaml")
    routes = folder.load(SITE + "include: more.yaml\nfederation: {f: {remote: east, queue: q}}")
    assert routes.federation.keys() == {"f", "g"}


def test_an_undeclared_exchange_is_a_warning(folder):
    assert "the federation waits until" in folder.warning(SITE + "federation: {f: {remote: east, exchange: e}}")


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("queue: q", "needs a `remote`"),
        ("remote: east", "needs a `queue`, an `exchange`"),
        ("remote: eats, queue: q", "did you mean `east`?"),
        ("remote: m, topic: a", "reach `m` with a shovel"),
        ("remote: [east, east], queue: q", "listed twice"),
        ("remote: east, queue: q, exchange: all", "cannot stand beside `queue`"),
        ("remote: east, queue: q, topic: a", "cannot stand beside `queue`"),
        ("remote: east, queue: q, max_hops: 1", "only for a federated exchange"),
        ("remote: east, queue: q, buffer: {max_age: 1h}", "only for a federated exchange"),
        ("remote: east, queue: q, remote_exchange: e", "write `remote_queue`"),
        ("remote: east, exchange: all, remote_queue: q", "write `remote_exchange`"),
        ("remote: east, exchange: ''", "default exchange"),
        ("remote: east, exchange: all, remote_exchange: ''", "the value is empty"),
        ("remote: east, exchange: amq.mine", "is not declared"),
        ("remote: east, queue: amq.q", "reserved"),
        ("remote: east, queue: single", "`single_consumer`"),
        ("remote: east, queue: f.buffer", "kept for the buffer of the federation `f`"),
        ("remote: east, exchange: all, max_hops: 65", "at most 64"),
        ("remote: east, exchange: all, direction: bith", "did you mean `both`?"),
        ("remote: east, queue: q, to: x", "that is for a shovel"),
    ],
)
def test_a_mistake(folder, entry, cause):
    assert cause in folder.error(f"{SITE}federation: {{f: {{{entry}}}}}")


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ("shovels: {f.east: {from: {queue: a}, to: {queue: b}}}", "`f.east` is taken by the shovel"),
        ("vhosts: {v: {federation: {f.west: {remote: west, queue: q}}}}", "`f.west` is taken by the federation"),
        ("vhosts: {v: {queues: {f.west.buffer: }}}", "kept for the buffer"),
        (f"vhosts: {{v: {{federation: {{{'n' * 241}: {{remote: west, queue: q}}}}}}}}", "may have 240 bytes"),
    ],
)
def test_names_are_unique_and_fit(folder, other, cause):
    assert cause in folder.error(f"{SITE}federation: {{f: {{remote: [east, west], queue: q}}}}\n{other}")
