"""`crossdock explain` and three running sites, given the same files and the same messages, agree."""

import itertools
import shlex
from collections import Counter

from pika import BasicProperties

from tests.gateway.cli.commands import crossdock
from tests.support import amqp
from tests.support.wait import wait_until

HUB = """
site: hub
users:
  admin: {password: "${PASSWORD}", role: admin}
  east: {password: "${PASSWORD}"}
  west:
    password: "${PASSWORD}"
    write: [telemetry, mesh, parts]
    read: [mesh, near]
    subscribe: {key: ["commands.{user}.#", "m.#", "n.#"]}
exchanges:
  telemetry: {type: topic, alternate: strays}
  strays: fanout
  sorted: {type: headers, bind: {exchange: telemetry, key: "*.alarm.#"}}
  strict: direct
  mesh: topic
  near: topic
queues:
  readings: {bind: {exchange: telemetry, key: "*.sensors.#"}}
  strays: {bind: {exchange: strays}}
  urgent: {bind: {exchange: sorted, headers: {level: high}}}
  known: {bind: {exchange: strict, key: strict.known}}
  meshed: {bind: {exchange: mesh, key: m.all}}
  near: {bind: {exchange: near}}
  twice: {bind: {key: "copy.#"}}
  once: {bind: {key: "copy.#"}, dedup: {by: id}}
  config: {bind: {topic: "config/#"}}
  parts:
  jobs:
  replayed:
streams:
  history: {bind: {exchange: telemetry, key: "west.#"}}
shovels:
  replay: {from: {stream: history, start: first}, to: {queue: replayed}}
"""
EAST = """
site: east
remotes:
  hub: crossdock://east:${PASSWORD}@127.0.0.1:%(hub)s
exchanges: {mesh: topic, near: topic}
queues:
  meshed: {bind: {exchange: mesh, key: "m.#"}}
  config: {bind: {topic: "config/#"}}
  outbox:
  parts:
shovels:
  up:
    from: {topic: ["sensors/#", "alarm/#", "odd/#"]}
    to: {remote: hub, exchange: telemetry, key: "{site}.{key}"}
  strict: {from: {key: "strict.*"}, to: {remote: hub, exchange: strict}}
  copy-a: {from: {key: "copy.*"}, to: {remote: hub, key: "copy.a.{1}"}}
  copy-b: {from: {key: "copy.*"}, to: {remote: hub, key: "copy.b.{1}"}}
  config-out: {from: {topic: "config/#"}, to: {remote: hub, topic: "{key}"}}
  config-in: {from: {remote: hub, topic: "config/#"}, to: {topic: "{key}"}}
  jobs: {from: {queue: outbox}, to: {remote: hub, queue: jobs}}
federation:
  mesh: {remote: hub, exchange: mesh, direction: both}
  near: {remote: hub, exchange: near, direction: push}
"""
WEST = """
site: west
remotes:
  headquarters: crossdock://west:${PASSWORD}@127.0.0.1:%(hub)s
  east: crossdock://127.0.0.1:%(east)s
exchanges: {mesh: topic, near: topic}
queues:
  meshed: {bind: {exchange: mesh, key: [m.all, m.west]}}
  near: {bind: {exchange: near}}
  commands: {bind: {topic: "commands/#"}}
  spied:
shovels:
  up: {from: {topic: "sensors/+/#"}, to: {remote: headquarters, exchange: telemetry, key: "{site}.sensors.{2}.{1}"}}
  spread:
    from: {topic: "parts/+/#"}
    to: {remote: [headquarters, east], queue: parts, partition_by: "{1}"}
  spy: {from: {remote: headquarters, exchange: strays}, to: {queue: spied}}
federation:
  mesh: {remote: [headquarters, east], exchange: mesh, direction: both}
  near: {remote: headquarters, exchange: near, max_hops: 1}
  commands: {remote: headquarters, topic: "commands/#"}
"""
QUEUES = {
    "hub": "readings strays urgent known meshed near twice once config jobs replayed parts",
    "east": "meshed config strict.parked up.parked parts",
    "west": "meshed near commands spied",
}
# Each a site, an exchange, a key and headers, and then how many places it should get to.
MESSAGES = [
    ("east", "amq.topic", "sensors.a.temp", {}, 1),
    ("east", "amq.topic", "odd.one", {}, 1),
    ("east", "amq.topic", "alarm.fire", {"level": "high"}, 1),
    ("east", "amq.topic", "alarm.fire", {"level": "low"}, 1),
    ("east", "amq.topic", "nothing", {}, 0),
    ("east", "amq.topic", "strict.known", {}, 1),
    ("east", "amq.topic", "strict.other", {}, 1),
    ("east", "amq.topic", "copy.x", {}, 3),
    ("east", "amq.topic", "config.a", {}, 2),
    ("hub", "amq.topic", "config.a", {}, 2),
    ("east", "", "outbox", {}, 1),
    ("west", "amq.topic", "sensors.a.b.c", {}, 2),
    ("hub", "amq.topic", "commands.west.stop", {}, 1),
    ("hub", "amq.topic", "commands.east.stop", {}, 0),
    *((site, "mesh", "m.all", {}, 3) for site in QUEUES),
    *(("west", "amq.topic", f"parts.{part}.x", {}, 1) for part in "abcd"),
    ("hub", "mesh", "m.west", {}, 2),
    ("east", "near", "n.x", {}, 1),
    ("hub", "near", "n.x", {}, 2),
]


def predicted(sites, number):
    site, exchange, key, headers, count = MESSAGES[number]
    options = " ".join(f"-H {name}={value}" for name, value in headers.items())
    options = shlex.split(f"--json --site {site} --exchange '{exchange}' --key {key} {options}")
    answer = crossdock("explain", *(each.file for each in sites.values()), *options).json()
    found = [each for each in answer["arrivals"] if not each["only_if"] and each["kind"] == "queue"]
    waiting = [answer["tree"]]
    while waiting:
        waiting += (step := waiting.pop())["children"]
        if step["result"] == "parked":
            found.append(step | {"name": f"{step['name']}.parked"})
    assert len(found) == count, (MESSAGES[number], answer)
    return [(number, each["site"], each["name"], each["key"]) for each in found]


def wait_for_rest(sites):
    before = None

    def rests():
        nonlocal before
        links = [link for site in sites.values() for link in site.links().values() if link["name"] != "spy"]
        visitors = [each for site in sites.values() for each in site.http("GET", "/v1/sites").json()]
        now = [(link["moved"], link["duplicates"], link["parked"]) for link in links]
        is_same, before = now == before, now
        is_empty = not any(each["backlog_to"] for each in visitors) and not any(link["backlog"] for link in links)
        return is_same and is_empty and all(link["state"] == "running" for link in links)

    wait_until(rests, 60, "the links to rest", show=lambda: {name: site.links() for name, site in sites.items()})


def delivered(sites, attempt):
    for name, site in sites.items():
        with amqp.channel(site) as channel:
            channel.confirm_delivery()
            for number, (home, exchange, key, headers, _) in enumerate(MESSAGES):
                if home == name:
                    channel.basic_publish(exchange, key, f"{attempt} {number}", BasicProperties(headers=headers))
    wait_for_rest(sites)
    found = Counter()
    for name, site in sites.items():
        with amqp.channel(site) as channel:
            for queue in QUEUES[name].split():
                while (got := channel.basic_get(queue, auto_ack=True))[0]:
                    sent_in, number = map(int, got[2].split())
                    found[number, name, queue, got[0].routing_key] += sent_in == attempt
    return +found


def test_messages_arrive_where_explain_says_and_nowhere_else(make_site):
    options = {"protocols": ("amqp", "http"), "env": {"PASSWORD": "secret"}}
    sites = {"hub": make_site(HUB, auth=("admin", "secret"), **options)}
    for name, routes in (("east", EAST), ("west", WEST)):
        sites[name] = make_site(routes % {name: site.port("http") for name, site in sites.items()}, **options)
    with amqp.channel(sites["east"]) as channel:
        for link in ("strict", "up"):
            channel.queue_declare(f"{link}.parked", durable=True)
    expected = Counter(place for number in range(len(MESSAGES)) for place in predicted(sites, number))

    attempts = itertools.count()
    wait_until(lambda: delivered(sites, next(attempts)) >= expected, 90, "the sites to learn each other's bindings")
    assert delivered(sites, next(attempts)) == expected

    said = crossdock("explain", *(site.file for site in sites.values()), "--exchange", "strays").out
    cause = wait_until(lambda: sites["west"].links()["spy"]["error"], 60, "the refusal")
    assert "refused: read access to exchange 'strays' in vhost '/' refused for user 'west'" in said
    assert "read access to exchange 'strays' in vhost '/' refused for user 'west'" in cause
