"""Remotes on other kinds of broker, and the ends of shovels there."""

import pytest

from adapters.http.remote.descriptor import WebhookEndOptions
from adapters.kinds import kind_of
from adapters.link.keys import Address
from adapters.link.specs import RemoteTls, RemoteUrl
from adapters.mqtt.remote.descriptor import MqttEndOptions, MqttOptions
from broker.model.settings import Rate
from broker.model.stream_settings import Start, StartAt
from broker.model.topic_syntax import TopicSyntax
from gateway.links.factory import destination_spec, source_spec
from gateway.reload.snapshot import outline
from gateway.routes.model import Pattern, Unroutable
from gateway.routes.template import AddressRenderer, climbs

REMOTES = """
site: here
remotes: {c: "crossdock://c", a: "amqp://a", m: "mqtt://m", n: "nats://n", s: "stomp://s", h: "http://h"}
"""


def shovel(source="queue: q", destination="queue: r", more=""):
    return f"{REMOTES}shovels: {{x: {{from: {{{source}}}, to: {{{destination}}}, {more}}}}}"


def remote(folder, text, **environment):
    return folder.load(f"site: here\nremotes: {{r: {text}}}", **environment).remotes["r"]


@pytest.mark.parametrize(
    ("url", "kind", "expected"),
    [
        ("crossdocks://h/v", "crossdock", RemoteUrl("crossdocks", "h", 15672, "v", is_secure=True)),
        ("amqp://u:p@h/%2F", "amqp", RemoteUrl("amqp", "h", 5672, "/", "u", "p")),
        ("AMQPS://h/shop", "amqp", RemoteUrl("amqps", "h", 5671, "shop", is_secure=True)),
        ("mqtt://h/", "mqtt", RemoteUrl("mqtt", "h", 1883)),
        ("mqtts://h", "mqtt", RemoteUrl("mqtts", "h", 8883, is_secure=True)),
        ("stomp://h/v", "stomp", RemoteUrl("stomp", "h", 61613, "v")),
        ("stomps://h", "stomp", RemoteUrl("stomps", "h", 61614, is_secure=True)),
        ("nats://token@h", "nats", RemoteUrl("nats", "h", 4222, user="token")),
        ("tls://[::1]:1", "nats", RemoteUrl("tls", "::1", 1, is_secure=True)),
        ("http://h?a=b", "http", RemoteUrl("http", "h", 80, path="?a=b")),
        (
            "https://u:p@h/a@b/é %2F?q=@",
            "http",
            RemoteUrl("https", "h", 443, "/", "u", "p", "/a@b/%C3%A9%20%2F?q=@", True),
        ),
        ("https://u:${V}@h/${V}@x", "http", RemoteUrl("https", "h", 443, "/", "u", "a/@?", "/a/@?@x", is_secure=True)),
        ("https://h/${V}@x", "http", RemoteUrl("https", "h", 443, path="/a/@?@x", is_secure=True)),
    ],
)
def test_a_url(folder, url, kind, expected):
    found = remote(folder, f'"{url}"', V="a/@?")
    assert (kind_of(found).name, found.urls) == (kind, (expected,))


def test_a_site_name_is_needed_only_for_another_site(folder):
    assert folder.load("remotes: {a: 'amqp://h', h: 'http://h'}").site == "local"
    assert "needs `site`" in folder.error("remotes: {a: 'amqp://h', c: 'crossdocks://h'}")


def test_the_keys_of_a_remote(folder):
    files = [folder.write("x", name) for name in ("ca.pem", "c.pem", "k.pem")]
    found = remote(
        folder, "{url: 'mqtts://h', version: 5.0, client_id: 007, tls: {ca: ca.pem, cert: c.pem, key: k.pem}}"
    )
    assert (found.options, found.tls) == (MqttOptions("5", "007"), RemoteTls(*files))
    assert remote(folder, "{url: 'http://h', headers: {X-A: 1}}").options.headers == {"X-A": "1"}


@pytest.mark.parametrize(
    ("text", "rate"),
    [("500/s", Rate(500)), ("30/m", Rate(0.5)), ("0.5/s", Rate(0.5)), ("64KiB/s", Rate(65536, True))],
)
def test_a_rate(folder, text, rate):
    assert remote(folder, f"{{url: 'amqp://h', rate: {text}}}").rate == rate
    assert folder.load(shovel(more=f"rate: {text}")).shovels["x"].rate == rate


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("'kafka://h'", "the URL's scheme is not"),
        ("'ampq://h'", "did you mean `amqp`?"),
        ("'mqtt://h/s3cret'", "has no path"),
        ("'amqp://h?s3cret'", "settings go beside `url`"),
        ("'http://h/s3cret#x'", "write `%23`"),
        ("'http://u:s3cret/x@h'", "the port must be a number"),
        ("['amqp://h', 'mqtt://h']", "one protocol"),
        ("{url: 'amqp://h', tls: {}}", "start it with `amqps://`"),
        ("{url: 'tls://h', tls: {key: routes.yaml}}", "needs the `cert`"),
        ("{url: 'tls://h', tls: {ca: none.pem}}", "there is no file `none.pem`"),
        ("{url: 'tls://h', tls: {cert: '${KEY}'}}", "there is no file `${KEY}`"),
        ("{url: 'amqp://h', headers: {a: s3cret}}", "move it to the shovel"),
        ("{url: 'amqp://h', version: 1}", "only for a remote of the kind `mqtt` or `stomp`"),
        ("{url: 'nats://h', client_id: a}", "only for a remote of the kind `mqtt`"),
        ("{url: 'mqtt://h', version: 4}", "is not `5` or `3.1.1`"),
        ("{url: 'stomp://h', version: 1.0}", "is not `1.2` or `1.1`"),
        ("{url: 'http://h', headers: {'Bearer s3cret': x}}", "no header name"),
        ("{url: 'http://h', headers: {a: \"s3cret\\n\"}}", "line break"),
        ("{url: 'http://h', headers: {Idempotency-Key: s3cret}}", "set by the link"),
        ("{url: 'http://h', headers: {a: s3cret, A: s3cret}}", "given twice"),
        ("{url: 'http://u:s3cret@h', headers: {authorization: s3cret}}", "give one of them"),
        ("{url: 'http://h', user: 'a:b'}", "holds a `:`"),
        ("{url: 'http://h', rate: 500}", "not a rate such as `500/s`"),
        ("{url: 'http://h', rate: 0/s}", "`paused: true`"),
    ],
)
def test_a_mistake_in_a_remote(folder, text, cause):
    error = folder.error(f"remotes: {{r: {text}}}", KEY="s3cret")
    assert cause in error
    assert "s3cret" not in error


def test_without_secrets_the_ends_of_an_unknown_remote_pass(folder):
    report = folder.check(
        """
        remotes: {r: "${URL}", t: {url: "tls://h", tls: {ca: ca.pem}}}
        shovels:
          hook: {from: {queue: a}, to: {remote: r}}
          stream: {from: {remote: r, stream: S, subject: a.>}, to: {remote: r, destination: "/queue/{1}"}}
        """,
        needs_secrets=False,
    )
    assert (report.errors, [secret.name for secret in report.missing]) == ((), ["URL", "ca.pem"])


@pytest.mark.parametrize(
    ("keys", "to", "error"),
    [
        ("headers: x", "queue: q", "`headers`: expected entries that each start with `name:`"),
        ("", "destination: /queue/x, destination_type: topic", "`destination` names a queue by its prefix"),
        ("", "path: x", "`path`: must start with `/` or `?`"),
    ],
)
def test_the_keys_of_a_kind_are_checked_without_the_url(folder, keys, to, error):
    remotes = f"remotes: {{r: {{url: '${{URL}}', {keys}}}}}"
    text = f"{remotes}\nshovels: {{x: {{from: {{queue: q}}, to: {{remote: r, {to}}}}}}}"
    (found,) = folder.check(text, needs_secrets=False).errors
    assert found.cause.startswith(error)


def test_plan_sees_a_change_of_a_webhooks_path_or_headers_and_shows_neither(folder):
    def shown(url="s3cret", header="s3cret", path="s3cret"):
        routes = folder.load(f"""
            remotes: {{h: {{url: "https://h/{url}?{url}", headers: {{X-{header}: {header}}}}}}}
            shovels: {{x: {{from: {{queue: q}}, to: {{remote: h, path: /{path}}}}}}}
            """)
        return repr(outline(routes, folder.path, "salt"))

    outlines = {shown(), shown(url="s3cret2"), shown(header="s3cret2"), shown(path="s3cret2")}
    assert len(outlines) == 4 and not any("s3cret" in each for each in outlines)


def test_a_webhook_keeps_its_secrets_out_of_its_description(folder):
    routes = folder.load("""
        remotes: {h: {url: "https://u:s3cret@h/s3cret?s3cret", headers: {X-Token: s3cret}}}
        shovels: {x: {from: {queue: q}, to: {remote: h, path: /s3cret}}}
        """)
    assert "s3cret" not in f"{routes} {routes.remotes['h'].urls[0]} {destination_spec(routes.shovels['x'])}"


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("remote: a, exchange: e", {"exchange": "e", "keys": (), "window": 8192}),
        ("remote: a, stream: s", {"stream": "s", "exchange": None, "start": Start()}),
        ("remote: a, stream: s, start: First", {"start": Start(StartAt.FIRST)}),
        ("remote: a, stream: s, start: 0", {"start": Start(StartAt.SEQUENCE, 0)}),
        ("remote: n, stream: S, start: 1h30m", {"start": Start(StartAt.AGO, 5_400_000), "keys": ()}),
        ("remote: n, stream: S, start: '1970-01-01T01:00:02+01:00'", {"start": Start(StartAt.TIME, 2_000_000)}),
        ("remote: n, stream: S, topic: [a/#, +/b]", {"stream": "S", "keys": (b"a.#", b"*.b")}),
        ("remote: m, subject: a.>", {"keys": (b"a.*.#",), "options": MqttEndOptions(qos=1)}),
        (
            "remote: s, destination: '/queue/{a}'",
            {"address": Address("/queue/{a}", False), "queue": None, "exchange": None},
        ),
    ],
)
def test_a_source(folder, text, fields):
    spec = source_spec(folder.load(shovel(source=text)).shovels["x"])
    assert {name: getattr(spec, name) for name in fields} == fields


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("remote: a, stream: s", {"stream": "s", "exchange": None}),
        ("remote: m", {"options": MqttEndOptions(qos=1), "unroutable": Unroutable.DROP}),
        ("remote: n, stream: S, subject: 'a.{key}'", {"stream": "S", "unroutable": Unroutable.PARK}),
        ("remote: s, destination: '/topic/{key}'", {"address": Address("/topic/{key}", False)}),
        ("remote: h", {"address": None, "options": WebhookEndOptions(parallel=1)}),
        (
            "remote: h, path: '?k={key}', parallel: 8",
            {"address": Address("?k={key}", True), "options": WebhookEndOptions("?k={key}", 8)},
        ),
    ],
)
def test_a_destination(folder, text, fields):
    end = folder.load(shovel(destination=text)).shovels["x"].destination
    assert {name: getattr(end, name) for name in fields} == fields


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("remote: h", "let its callers post"),
        ("remote: m", "needs a `topic`"),
        ("remote: n", "needs a `subject`, a `stream` or both"),
        ("remote: s", "needs a `destination`"),
        ("remote: a", "needs a `queue`, a `stream`, an `exchange`"),
        ("remote: m, queue: q", "`queue` has no meaning at an MQTT remote; write `key`, `topic`, `subject` or `qos`"),
        ("remote: s, topic: a", "`topic` has no meaning at a STOMP remote; write `destination`"),
        ("remote: a, queue: q, destination_type: queue", "`destination_type` has no meaning at an AMQP remote"),
        ("remote: s, destination: /queue/q, destination_type: topic", "names a queue by its prefix"),
        ("remote: a, queue: q, qos: 1", "`qos` has no meaning at an AMQP remote"),
        ("destination: /queue/q", "or name a `remote`"),
        ("remote: c, stream: s.parked", "are for parked messages"),
        ("remote: a, stream: s, key: k", "`key` cannot stand beside `stream`"),
        ("remote: a, queue: q, start: first", "`start` needs the `stream`"),
        ("remote: a, exchange: amq.direct", "list each `key`"),
        ("remote: m, key: '#.a'", "write `+` for each level"),
        ("remote: m, key: a+b", "cannot hold the characters `+` and `#`"),
        ("remote: m, topic: a, qos: 2", "write `1`"),
        ("remote: n, stream: S, key: '#.a'", "write `*` for each level"),
        ("remote: n, stream: S, topic: /a", "an empty level"),
        ("remote: n, stream: a.b", "subjects go in `subject`"),
        ("remote: n, stream: S, start: frist", "did you mean `first`?"),
        ("remote: n, stream: S, start: 2030-01-31", "has no time zone"),
        ("remote: n, stream: S, start: 2030-13-01T00:00Z", "is not a time"),
    ],
)
def test_a_mistake_in_a_source(folder, text, cause):
    assert cause in folder.error(shovel(source=text))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("remote: h, queue: q", "`queue` has no meaning at a webhook; write `path` or `parallel`"),
        ("remote: a, queue: q, parallel: 2", "`parallel` has no meaning"),
        ("remote: m, exchange: e", "`exchange` has no meaning"),
        ("remote: s, destination: '/topic/{key}', destination_type: queue", "names a topic by its prefix"),
        ("remote: s, destination: /q, unroutable: drop", "`unroutable` has no meaning"),
        ("remote: n, unroutable: park", "core NATS does not tell"),
        ("remote: m, key: 'a+{key}'", "cannot hold the characters"),
        ("remote: n, stream: S, topic: '/{key}'", "an empty level"),
        ("remote: s, destination: '/queue/{1}'", "the source has no pattern"),
        ("remote: h, path: s3cret", "must start with `/`"),
        ("remote: h, path: '/s3cret#a'", "write `%23`"),
        ("remote: h, path: /s3cret/%2e./a", "`..` segment"),
        ("remote: h, path: '/{s3cret}'", "unknown placeholder"),
        ("remote: h, parallel: 257", "at most 256"),
    ],
)
def test_a_mistake_in_a_destination(folder, text, cause):
    error = folder.error(shovel(destination=text))
    assert cause in error
    assert "s3cret" not in error


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (shovel(source="remote: n, subject: a"), "core NATS is at most once"),
        (shovel(destination="remote: n"), "core NATS is at most once"),
        (shovel(source="remote: m, topic: a, qos: 0"), "QoS 0 is at most once"),
        (shovel(destination="remote: m, qos: 0"), "QoS 0 is at most once"),
        (
            shovel(source="remote: s, destination: /queue/a", more="buffer: {max_age: 1h}"),
            "the messages wait at the remote",
        ),
        (shovel("remote: m, topic: a/#", "remote: m, topic: 'a/b/{1}'"), "a cycle"),
        (shovel("remote: s, destination: /queue/a", "remote: s, destination: /queue/a"), "a cycle"),
    ],
)
def test_a_warning(folder, text, cause):
    assert cause in folder.warning(text)


def test_different_places_on_one_remote_are_no_cycle(folder):
    assert folder.load(shovel("remote: m, topic: a/#", "remote: m, topic: 'b/{1}'")).warnings == ()
    assert folder.load(shovel("remote: s, destination: /queue/a", "remote: s, destination: /queue/b")).warnings == ()


@pytest.mark.parametrize(
    ("address", "key", "expected"),
    [
        (Address("/a b/{1}?k={key}", True), b"k.x/y?\xff", b"/a%20b/x%2Fy%3F%FF?k=k.x%2Fy%3F%FF"),
        (Address("/v1.0/{1}", True), b"k", b"/v1.0/"),
        (Address("/topic/{site}.{1}", False), b"k.a.\xc3\xa9", b"/topic/here.a.\xc3\xa9"),
        (Address("/topic/out.{1}", False), b"k", b"/topic/out"),
        (Address("/queue/{1}", False), b"k.a,/queue/b?c\n\xff", b"/queue/a%2C%2Fqueue%2Fb%3Fc%0A%FF"),
    ],
)
def test_an_address(address, key, expected):
    assert AddressRenderer(address, [Pattern("k.#", TopicSyntax.KEY, b"k.#")]).render(key, "here") == expected


def test_what_counts_as_a_dot_segment():
    assert all(map(climbs, (b"/..", b"/./a", b"/a%2F..%2Fb", b"/%2E%2e/", b"/a%5C..%5Cb", b"/..%3Ba")))
    assert not any(map(climbs, (b"/...", b"/a..b/.c", b"/a?b=/../")))
