"""Every section but `shovels`."""

import pytest

from adapters.link.specs import RemoteUrl
from broker.model.settings import (
    Binding,
    Conflict,
    DedupSettings,
    ExchangeSettings,
    ExchangeType,
    Limits,
    Overflow,
    QueueSettings,
)
from gateway.routes import loader
from gateway.routes.model import Role, Serve, User

USERS = "users: {u: {password: p}}\n"


def test_defaults(folder):
    routes = folder.load("version: 1")
    assert (routes.site, routes.store, routes.is_open) == ("local", folder.path / "data/local", True)
    assert routes.limits == Limits(16 << 20, 512 << 20, 256 << 20, None)
    assert {listener.protocol.value: listener.address for listener in routes.listeners} == {
        "amqp": "127.0.0.1:5672",
        "mqtt": "127.0.0.1:1883",
        "stomp": "127.0.0.1:61613",
        "nats": "127.0.0.1:4222",
        "http": "127.0.0.1:15672",
    }


def test_listeners(folder):
    routes = folder.load(USERS + "vhosts: {v: }\nlisten: {stomp: [1, '0.0.0.0:2', '[::1]:1'], nats: {vhost: v}}")
    assert [(each.protocol.value, each.address, each.vhost) for each in routes.listeners] == [
        ("stomp", "127.0.0.1:1", "/"),
        ("stomp", "0.0.0.0:2", "/"),
        ("stomp", "[::1]:1", "/"),
        ("nats", "127.0.0.1:4222", "v"),
    ]


def test_admin_is_served_beyond_loopback_only_on_request(folder):
    routes = folder.load(USERS + "listen: {http: [1, '0.0.0.0:2', {address: '0.0.0.0:3', serve: Admin}]}")
    assert [each.serve for each in routes.listeners] == [set(Serve), {Serve.CLIENTS, Serve.LINKS}, {Serve.ADMIN}]


@pytest.mark.parametrize(
    ("written", "origin"),
    [
        ("HTTPS://App.Example.com/", "https://app.example.com"),
        ("https://example.com:443", "https://example.com"),
        ("http://example.com:443", "http://example.com:443"),
        ("http://[0:0::1]:80", "http://[::1]"),
        ("http://[::1]:3000", "http://[::1]:3000"),
        ("https://bücher.example", "https://xn--bcher-kva.example"),
        ("capacitor://localhost", "capacitor://localhost"),
    ],
)
def test_an_origin_is_spelled_as_a_browser_sends_it(folder, written, origin):
    assert folder.load(f"listen: {{http: {{origins: ['{written}', '{origin}']}}}}").listeners[0].origins == (origin,)


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("*", "wildcard"),
        ("https://*.example.com", "wildcard"),
        ("example.com", "expected an origin"),
        ("null", "expected an origin"),
        ("https://example.com/app", "no path"),
        ("wss://example.com", "where the page is served from"),
        ("https://", "host is missing"),
        ("https://example.com:0", "port must be"),
    ],
)
def test_a_bad_origin(folder, written, cause):
    assert cause in folder.error(f"listen: {{http: {{origins: '{written}'}}}}")


@pytest.mark.parametrize(
    ("text", "store"), [("kept", "kept"), ("{url: kept}", "kept"), ("/srv/x", "/srv/x"), ("Memory", None)]
)
def test_store(folder, text, store):
    assert folder.load(f"store: {text}").store == (store and folder.path / store)


def test_users_and_limits(folder):
    routes = folder.load("""
        vhosts: {v: }
        users: {u: {password: p, role: MONITOR, vhosts: [v, /], sites: "plant-*"}}
        limits: {message_size: 1MiB, memory: 1GiB, disk_free: 0, buffer: 5MB}
        """)
    assert routes.users == {"u": User("u", "p", Role.MONITOR, ("v", "/"), ("plant-*",))}
    assert routes.limits == Limits(message_size=1 << 20, memory=1 << 30, disk_free=0, buffer=5_000_000)


@pytest.mark.parametrize(("memory", "message_size", "trace"), [(128, 2, 2), (256, 7, 4), (512, 16, 8), (4096, 16, 8)])
def test_defaults_follow_the_memory(folder, memory, message_size, trace):
    limits = folder.load(f"limits: {{memory: {memory}MiB}}").limits
    assert (limits.message_size, limits.trace) == (message_size << 20, trace << 20)


def test_messages_too_large_for_the_memory_are_warned_of(tmp_path):
    (file := tmp_path / "routes.yaml").write_text("limits: {memory: 128MiB, message_size: 16MiB}")
    report = loader.check(file)
    assert report.routes.limits.message_size == 16 << 20
    assert ["raise that to 464MiB" in str(warning) for warning in report.warnings] == [True]


def test_remotes(folder):
    remotes = folder.load("""
        site: a
        remotes:
          listed: [crossdock://one, "CROSSDOCK://[::1]:7/%2F"]
          long: {url: crossdock://one/shop, user: u, password: "%41", heartbeat: 500ms, timeout: 1m}
        """).remotes
    assert remotes["listed"].urls == (RemoteUrl("crossdock", "one", 15672), RemoteUrl("crossdock", "::1", 7))
    assert remotes["long"].urls == (RemoteUrl("crossdock", "one", 15672, "shop", "u", "%41"),)
    assert (remotes["long"].heartbeat, remotes["long"].timeout) == (0.5, 60)


def test_every_queue_setting(folder):
    routes = folder.load("""
        queues:
          bare:
          braces: {}
          full:
            dead_letter: {exchange: "", key: bare}
            max_deliveries: 3
            ttl: 1m
            max_length: 10
            max_bytes: 1KiB
            overflow: reject-and-dead-letter
            max_priority: 9
            single_consumer: true
            ack_timeout: 2m
            dedup: {window: 5s, by: [ID, "header:X-Seq", site], max_ids: 7, conflict: pass}
        """)
    assert routes.vhosts["/"].queues == {
        "bare": QueueSettings(),
        "braces": QueueSettings(),
        "full": QueueSettings(
            dead_letter_exchange="",
            dead_letter_key=b"bare",
            max_deliveries=3,
            ttl_ms=60_000,
            max_length=10,
            max_bytes=1024,
            overflow=Overflow.REJECT_AND_DEAD_LETTER,
            max_priority=9,
            single_consumer=True,
            ack_timeout_ms=120_000,
            dedup=DedupSettings(5000, ("id", "header:X-Seq", "site"), 7, Conflict.PASS),
        ),
    }


def test_exchanges_and_bindings(folder):
    vhost = folder.load("""
        exchanges:
          all: Fanout
          events: {type: topic, alternate: all, dedup: 1s, bind: {topic: a/+}}
        queues:
          q:
            bind:
              - {exchange: all}
              - {exchange: events}
              - {exchange: amq.direct, key: [a, b, a, ""]}
              - {exchange: amq.headers, headers: {size: 007}, match: any}
        """).vhosts["/"]
    assert vhost.exchanges == {
        "all": ExchangeSettings(ExchangeType.FANOUT),
        "events": ExchangeSettings(ExchangeType.TOPIC, alternate="all", dedup=DedupSettings(1000)),
    }
    assert vhost.bindings == (
        Binding("amq.topic", "events", b"a.*", to_exchange=True),
        Binding("all", "q"),
        Binding("events", "q", b"#"),
        *(Binding("amq.direct", "q", key) for key in (b"a", b"b", b"")),
        Binding("amq.headers", "q", arguments={"x-match": "any", "size": "007"}),
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("site: plant 1", "only ASCII letters"),
        ("remotes: {r: 'crossdock://h'}", "needs `site`"),
        ("listen: {amqp: '0.0.0.0:1'}", "beyond loopback on an open site"),
        ("listen: {amqp: '[::]:1'}", "beyond loopback on an open site"),
        ("listen: {amqp: 'example.com:1'}", "beyond loopback on an open site"),
        ("listen: {amqp: 1, mqtt: 'localhost:1'}", "taken by the amqp listener"),
        (USERS + "listen: {amqp: '0.0.0.0:1', nats: 1}", "taken by the amqp listener"),
        ("listen: {amqp: 65536}", "from 1 to 65535"),
        ("listen: {amqp: ':1'}", "host is missing"),
        ("listen: {amqp: '::1:1'}", "needs brackets"),
        ("listen: {amqp: localhost}", "expected a port"),
        ("listen: {amqp: []}", "list is empty"),
        ("listen: {amqp: {serve: admin}}", "`serve` is only for an `http` listener"),
        ("listen: {stomp: {origins: 'http://h'}}", "`origins` is only for an `http` listener"),
        ("listen: {mqtt: {vhost: v}}", "the vhost `v` is not declared"),
        ("store: {}", "needs a `url`"),
        ("store: ~", "an empty value"),
        ("store: redis://h", "not a URL"),
        ("users: {}", "has no user"),
        ("users: {u: {role: admin}}", "needs a `password`"),
        ("users: {u: {password: p, vhosts: v}}", "the vhost `v` is not declared"),
        ("limits: {memory: 512}", "at least"),
        ("site: a\nremotes: {r: {user: u}}", "needs a `url`"),
        ("site: a\nremotes: {r: {url: 'crossdock://u@h', user: v}}", "give it once"),
        ("site: a\nremotes: {r: {url: 'crossdock://h', password: p}}", "needs a `user`"),
        ("site: a\nremotes: {r: ['crossdock://h/a', 'crossdock://i/b']}", "the same path"),
        ("exchanges: {e: {}}", "needs a `type`"),
        ("exchanges: {amq.mine: topic}", "reserved"),
        ("exchanges: {amq.topic: direct}", "is built in"),
        ("exchanges: {e: {type: topic, alternate: e}}", "its own `alternate`"),
        ("exchanges: {e: {type: topic, alternate: f}}", "the exchange `f` is not declared"),
        ("queues: {amq.q: }", "reserved"),
        ("queues: [a, b]", "not a list"),
        ("queues: {q: {expires: 1h}}", "never deletes itself"),
        ("queues: {q: {x-max-length-bytes: 1}}", "did you mean `max_bytes`?"),
        ("queues: {q: {dead_letter: {key: k}}}", "needs an `exchange`"),
        ("queues: {q: {dead_letter: {exchange: e}}}", "the exchange `e` is not declared"),
        ("queues: {q: {dead_letter: {exchange: '', key: k}}}", "the queue `k` is not declared"),
        ("queues: {q: {overflow: reject-and-dead-letter}}", "needs a `dead_letter`"),
        ("queues: {q: {bind: {}}}", "needs an `exchange`"),
        ("queues: {q: {bind: {exchange: '', key: k}}}", "default exchange"),
        ("queues: {q: {bind: {key: k, headers: {a: b}}}}", "type `headers`"),
        ("queues: {q: {bind: {exchange: amq.headers, headers: {x-match: any}}}}", "use `match`"),
        ("queues: {q: {dedup: {by: body}}}", "not one of"),
        ("exchanges: {e: topic}\nvhosts: {v: {queues: {q: {bind: {exchange: e}}}}}", "not declared in the vhost `v`"),
        ("queues: {q: }\nvhosts: {/: {queues: {q: }}}", "declared twice"),
    ],
)
def test_a_mistake(folder, text, cause):
    assert cause in folder.error(text)
