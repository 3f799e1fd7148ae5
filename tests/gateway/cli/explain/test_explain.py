"""What `crossdock explain` says, and `check` about cycles between sites."""

import shlex
import socket

import pytest

from tests.gateway.cli.commands import crossdock
from tests.gateway.routes.test_examples import EDGE, HQ

REMOTE = "site: a\nremotes: {b: 'crossdock://b.example.com'}\n"


@pytest.fixture
def explain(folder):
    def run(options, *texts):
        files = [folder.write(text, f"{number}.yaml").name for number, text in enumerate(texts or (EDGE, HQ))]
        return crossdock("explain", *files, *shlex.split(options))

    return run


def test_the_tree_needs_no_secret_no_socket_and_no_store(explain, folder, monkeypatch):
    for method in ("connect", "bind"):
        monkeypatch.setattr(socket.socket, method, None)
    ran = explain("--topic sensors/a/temp")
    assert (ran.code, ran.err) == (0, "")
    assert ran.out.splitlines()[:6] == [
        "plant-1: exchange amq.topic, key sensors.a.temp",
        "└─ shovel telemetry [topic sensors/#]",
        "   └─ hq: exchange telemetry, key plant-1.sensors.a.temp",
        "      └─ queue readings [key *.sensors.#]",
        "",
        "It arrives in hq:readings.",
    ]
    assert sorted(file.name for file in folder.path.iterdir()) == ["0.yaml", "1.yaml"]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("--subject sensors.a --expect readings --expect hq:readings=plant-1.sensors.a --exact", ""),
        ("-t other --exact", ""),
        ("-t commands/plant-1/stop --site hq --expect-exchange plant-1:amq.topic", ""),
        ("-t commands/plant-2/stop --site hq --expect-exchange plant-1:amq.topic", "would not get it"),
        ("-t sensor/a --expect hq:readings", "expected hq:readings, but it does not arrive there"),
        ("-t sensors/a --expect plant-1:readings", "does not arrive there"),
        ("-t sensors/a --expect telemetry", "does not arrive there"),
        ("-t sensors/a --expect readings=sensors.a", "has the key plant-1.sensors.a there"),
        ("-t sensors/a --exact", "it arrives in hq:readings, which was not expected"),
    ],
)
def test_expectations_decide_the_exit_code(explain, options, complaint):
    ran = explain(f"{options} --json")
    assert (ran.code, ran.json()["ok"], bool(ran.err)) == (int(bool(complaint)), not complaint, bool(complaint))
    assert complaint in ran.err


@pytest.mark.parametrize(
    ("options", "miss"),
    [
        ("-t shop/order/payed", "queue paid wants shop.*.paid, but level 3 is payed, not paid"),
        ("-t Shop/order/paid", "queue paid wants shop.*.paid, but the letter case differs"),
        ("-t shop.order.paid", "queue paid wants shop.*.paid, but the separators differ"),
        ("-t shop/order/paid/late", "queue paid wants shop.*.paid, but the key has too many levels"),
        ("-e amq.direct -k a.b", "queue plain wants a.*, but a direct exchange has no wildcards"),
        ("-e amq.match -H a=1", "queue both wants all of a=1, b=2, but b is missing"),
        ("-q payd", "no file declares a queue of that name; did you mean `paid`?"),
    ],
)
def test_a_miss_names_the_nearest_binding(explain, options, miss):
    routes = """
        queues:
          logs: {bind: {key: "logs.#"}}
          paid: {bind: {key: "shop.*.paid"}}
          plain: {bind: {exchange: amq.direct, key: "a.*"}}
          both: {bind: {exchange: amq.match, headers: {a: 1, b: 2}}}
    """
    out = explain(options, routes).out
    assert miss in out
    assert "arrives nowhere" in out


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("write: telemetry", "write: other", "waits: write access to exchange 'telemetry'"),
        ("write: telemetry", "write: telemetry, publish: {key: 'x.#'}", "is not within its `publish` patterns"),
        ("  plant-1: {", "  plant-2: {", "waits: hq has no user `plant-1`; did you mean `plant-2`?"),
        ("write: telemetry", "write: telemetry, vhosts: []", "waits: access to vhost '/' refused"),
    ],
)
def test_a_grant_that_would_refuse_a_link(explain, old, new, cause):
    ran = explain("-t sensors/a --expect readings", EDGE, HQ.replace(old, new))
    assert ran.code == 1
    assert cause in ran.out


def test_the_name_of_a_site_and_the_grants_of_a_publisher_are_judged(explain):
    renamed = EDGE.replace("site: plant-1", "site: plant-9")
    assert "may not link in as site plant-9" in explain("-t sensors/a", renamed, HQ).out
    assert "refused: write access to exchange 'amq.topic'" in explain("-t a --site hq --user plant-1").out
    assert explain("-e telemetry -k a.sensors --site hq --user plant-1 --expect readings").code == 0


def test_what_depends_on_clients_is_marked_and_meets_no_expectation(explain):
    assert "only if a client at plant-1, or beyond, subscribes" in explain("-t commands/plant-1/x --site hq").out
    assert "only if" not in explain("-t commands/plant-1/x --site hq --retain").out
    work = REMOTE + "federation: {jobs: {remote: b, queue: render, direction: both}}", "site: b"
    ran = explain("-q render --expect a:render --expect b:render", *work)
    assert ran.err == "expected b:render, but it arrives there only if a consumer at b has room, and none at a has\n"
    assert ran.out.count("federation jobs") == 1


def test_other_brokers_are_followed_as_far_as_the_files_tell(explain):
    sender = """
        site: a
        remotes: {rabbit: "amqp://u:${P}@${HOST:-mq}", hook: "https://example.com/${TOKEN}", old: "stomp://old"}
        shovels:
          out: {from: {key: "#"}, to: {remote: rabbit, queue: inbox}}
          call: {from: {key: "#"}, to: {remote: hook, path: /hush}, headers: {token: "${TOKEN}"}}
          stomp: {from: {key: "#"}, to: {remote: old, destination: "/queue/{key}"}}
          bare: {from: {key: "#"}, to: {remote: old, destination: news, destination_type: topic}}
        federation:
          both: {remote: rabbit, key: "#", direction: both}
    """
    receiver = (
        "site: b\nremotes: {mq: 'amqp://mq'}\nshovels: {in: {from: {remote: mq, queue: inbox}, to: {queue: got}}}"
    )
    ran = explain("-k x --expect hook --expect old:/queue/x --expect rabbit:amq.topic", sender, receiver)
    assert (ran.code, "hush" in ran.out, ran.out.count("a: exchange")) == (0, False, 1)
    assert "no file tells what else is bound there" in ran.out
    assert "It may arrive in b:got." in ran.out
    assert "a topic, by its `destination_type`" in ran.out
    assert explain("--site mq -q inbox --expect b:got --exact", receiver).code == 0


def test_a_remote_is_found_by_its_host_or_is_named(explain):
    edge = EDGE.replace("hq:", "up:").replace("remote: hq", "remote: up")
    assert "taken to be the site hq, by its address" in explain("-t sensors/a", edge, HQ).out
    assert "by its host name" in explain("-t sensors/a", edge.replace("127.0.0.1", "hq.example.com"), HQ).out
    edge = edge.replace("127.0.0.1:25672", "${HOST}:${PORT}")
    assert "name its site: --remote up=SITE" in explain("-t sensors/a", edge, HQ).out
    assert explain("-t sensors/a --remote up=hq --expect readings", edge, HQ).code == 0


def test_vhosts_pauses_loops_and_undeclared_exchanges(explain):
    routes = """
        queues: {a: {dead_letter: {exchange: "", key: b}}, b: }
        shovels:
          there: {from: {queue: a}, to: {queue: b}}
          back: {from: {queue: b}, to: {queue: a}, dedup: off}
          held: {from: {key: held}, to: {queue: c}, paused: true}
          later: {from: {key: later}, to: {exchange: theirs}}
        vhosts:
          shop: {shovels: {over: {from: {key: "#"}, to: {vhost: /, queue: c}}}}
    """
    loop = explain("-q a", routes).out
    assert "parked: in there.parked at local, for loop" in loop
    assert "if it expires or is rejected, it goes to the queue b" in loop
    assert "waits: the link is paused" in explain("-k held", routes).out
    assert "only if a client declares the exchange theirs" in explain("-k later", routes).out
    assert explain("--vhost shop -k x --expect local:/:c --exact", routes).code == 0


@pytest.mark.parametrize(
    ("options", "texts", "code", "cause"),
    [
        ("-t a", ["queues: {q: {bind: {key: '${UNSET_KEY}'}}}"], 1, "`UNSET_KEY` is not set, and this value decides"),
        ("-t a", ["remotes: {r: '${UNSET_URL}'}"], 1, "0.yaml:1:14: the variable `UNSET_URL` is not set"),
        ("-t a", ["queus: {}"], 1, "0.yaml:1:1: unknown key `queus`"),
        ("-t a", ["site: a", "site: a"], 1, "0.yaml is the site `a` too"),
        ("-e telemetri --site hq", [], 1, "did you mean `telemetry`?"),
        ("-t a --site hk", [], 1, "use `plant-1` or `hq`"),
        ("-t a --vhost shop", [], 1, "has no vhost `shop`"),
        ("-t a --remote hq=mars", [], 1, "no file is for the site `mars`"),
        ("-t a/#", [], 2, "without + or #"),
        ("-t a -k b", [], 2, "give one of"),
        ("-t a -H level", [], 2, "needs a name, an = and a value"),
    ],
)
def test_a_question_that_cannot_be_answered(explain, options, texts, code, cause):
    ran = explain(options, *texts)
    assert (ran.code, ran.out) == (code, "")
    assert cause in ran.err


def test_a_second_path_through_federation_is_shown_as_a_repeat(explain):
    def site(name, *others):
        remotes = "".join(f"{other}: 'crossdock://{other}', " for other in others)
        link = f"{{remote: {list(others)}, key: k, direction: push}}"
        return f"site: {name}\nremotes: {{{remotes}}}\nfederation: {{f: {link}}}"

    ran = explain(
        "-k k --expect c:q --exact", site("a", "b", "c"), site("b", "c"), "site: c\nqueues: {q: {bind: {key: k}}}"
    )
    assert ran.code == 0
    assert "dropped as a repeat: it has reached the exchange amq.topic at c by another way" in ran.out


def test_a_key_cannot_move_the_cursor(explain):
    assert "key a\\x1b[2J\\nb" in explain("-k 'a\x1b[2J\nb'").out


@pytest.mark.parametrize(
    ("sent", "fetched", "is_cycle"),
    [("{key}", "events/north/#", True), ("{key}", "commands/#", False), ("seen/{1}", "#", False)],
)
def test_check_warns_of_a_shovel_whose_messages_federation_brings_back(folder, sent, fetched, is_cycle):
    folder.write("site: b", "b.yaml")
    shovel = f"shovels:\n  up: {{from: {{topic: 'events/#'}}, to: {{remote: b, topic: '{sent}'}}}}\n"
    folder.write(f"{REMOTE}{shovel}federation: {{down: {{remote: b, topic: '{fetched}'}}}}", "a.yaml")
    ran = crossdock("check", "--strict", "a.yaml", "b.yaml")
    warning = (
        "a.yaml:4:3: warning: a message with the key `events.north.x` comes back to a, and is delivered again: "
        "shovel `up` of a -> federation `down` of a\n"
    )
    assert (ran.code, warning in ran.err) == (int(is_cycle), is_cycle)


def test_check_knows_a_ring_of_federation_from_a_ring_of_moves(folder):
    def ring(link):
        files = [
            folder.write(f"site: {site}\nremotes: {{{to}: 'crossdock://{to}'}}\n{link % to}", f"{site}.yaml")
            for site, to in ("ab", "bc", "ca")
        ]
        return crossdock("check", *files).err

    assert ring("federation: {f: {remote: %s, key: '#'}}\nshovels: {s: {from: {key: '#'}, to: {queue: q}}}") == ""
    assert ring("shovels: {s: {from: {queue: q}, to: {remote: %s, queue: q}}}").count("comes back") == 1


def test_a_partition_by_an_id_that_is_minted_on_the_way_is_not_known(explain):
    routes = """
        remotes: {x: "amqp://x", y: "amqp://y"}
        shovels: {s: {from: {key: "#"}, to: {remote: [x, y], queue: q, partition_by: id}}}
    """
    assert "It may arrive in x:q, y:q." in explain("-k a", routes).out
    assert [each["only_if"] for each in explain("-k a --id 7 --json", routes).json()["arrivals"]] == [[]]
