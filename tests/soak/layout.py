"""The three sites' route files, and the paths that messages take through them."""

from typing import NamedTuple

from tests.soak import clients, ledger

SITES = ("edge", "hub", "depot")
PROTOCOLS = ("amqp", "mqtt", "stomp", "nats", "http")
# Who dials whom, and by which protocol. Each has a line of its own.
LINES = {
    "edge-hub": "http",
    "edge-depot": "http",
    "depot-hub": "http",
    "hub-depot": "http",
    "hub-rabbit": "amqp",
    "depot-rabbit": "amqp",
    "hub-nats": "nats",
    "edge-webhook": "http",
}
WINDOWS = (8192, 16, 256)
# Counted copy by copy, each surge is more than the 22 MiB that messages may take of a site's 128.
DEVICES, BROADCAST_BYTES = 40, 1 << 20
FLOOD_LINKS, FLOOD_MESSAGES, FLOOD_BYTES = [f"flood-{n}" for n in range(8)], 3, 2 << 20


class End(NamedTuple):
    server: str
    protocol: str
    client: type | None  # None is the webhook, which is called
    address: str


class Path(NamedTuple):
    name: str
    promise: ledger.Promise
    has_ids: bool
    publisher: End
    readers: tuple


def _witness(site, stream):
    """A stream that a link fills together with a queue. Its positions leave no doubt about what the link delivered."""
    return End(site, "http", clients.HttpStream, stream)


PATHS = (
    Path(
        "pushed",
        ledger.BETWEEN_SITES,
        True,
        End("edge", "mqtt", clients.Mqtt, "pushed"),
        (End("hub", "amqp", clients.Amqp, "pushed"), _witness("hub", "pushed-log")),
    ),
    Path(
        "pulled",
        ledger.BETWEEN_SITES,
        False,
        End("hub", "amqp", clients.Amqp, "to-pull"),
        (End("depot", "stomp", clients.Stomp, "/amq/queue/pulled"),),
    ),
    Path(
        "relayed",
        ledger.BETWEEN_SITES,
        False,
        End("edge", "http", clients.Http, "to-relay"),
        (End("depot", "amqp", clients.Amqp, "relayed"), _witness("depot", "relayed-log")),
    ),
    Path(
        "federated",
        ledger.BETWEEN_SITES,
        False,
        End("edge", "stomp", clients.Stomp, "/topic/federated"),
        (
            End("hub", "http", clients.Http, "federated"),
            End("depot", "mqtt", clients.MqttSession, "federated"),
            _witness("depot", "federated-log"),
        ),
    ),
    Path(
        "mirrored",
        ledger.BETWEEN_SITES,
        True,
        End("depot", "nats", clients.JetStream, "mirrored"),
        (End("hub", "nats", clients.JetStream, "mirror"), _witness("hub", "mirror")),
    ),
    Path(
        "from-rabbit",
        ledger.FROM_A_BROKER,
        True,
        End("rabbit", "amqp", clients.Amqp, "from-rabbit"),
        (End("depot", "stomp", clients.Stomp, "/amq/queue/from-rabbit"), _witness("depot", "from-rabbit-log")),
    ),
    Path(
        "to-jetstream",
        ledger.TO_JETSTREAM,
        False,
        End("hub", "stomp", clients.Stomp, "/amq/queue/to-jetstream"),
        (End("nats", "nats", clients.JetStream, "to-jetstream"),),
    ),
    Path(
        "to-rabbit",
        ledger.TO_ANOTHER,
        False,
        End("hub", "amqp", clients.Amqp, "to-rabbit"),
        (End("rabbit", "amqp", clients.Amqp, "to-rabbit"),),
    ),
    Path(
        "to-webhook",
        ledger.TO_ANOTHER,
        False,
        End("edge", "mqtt", clients.Mqtt, "to-webhook"),
        (End("webhook", "http", None, "/"),),
    ),
    Path(
        "unconfirmed",
        ledger.UNCONFIRMED,
        False,
        End("edge", "mqtt", clients.MqttAtMostOnce, "unconfirmed"),
        (End("hub", "nats", clients.CoreNats, "unconfirmed"),),
    ),
)

# A queue has one consumer at a time, or one whose broken connection is not yet noticed would upset the order.
_COMMON = """
site: {site}
store: disk/store
limits: {{memory: 128MiB, disk_free: 1MiB, trace: 1MiB}}
"""
_ROUTES = {
    "edge": """
queues:
  barrier: {bind: {topic: barrier}, max_length: 1}
  to-relay:
  relaying:
shovels:
  pushed: {from: {topic: pushed}, to: {remote: hub, topic: pushed}, DEDUP, LINK}
  within: {from: {queue: to-relay}, to: {queue: relaying}, dedup: off, LINK}
  relayed: {from: {queue: relaying}, to: {remote: depot, topic: relayed}, dedup: off, LINK}
  to-webhook: {from: {topic: to-webhook}, to: {remote: webhook}, dedup: off, LINK}
  unconfirmed: {from: {topic: unconfirmed}, to: {remote: hub, topic: unconfirmed}, dedup: off, LINK}
federation:
  mesh: {remote: [hub, depot], topic: federated, direction: both, dedup: off, LINK}
""",
    "hub": """
queues:
  barrier: {bind: {topic: barrier}, max_length: 1}
  pushed: {bind: {topic: pushed}, single_consumer: true}
  federated: {bind: {topic: federated}, single_consumer: true}
  to-pull:
  to-rabbit:
  to-jetstream:
FLOOD_QUEUES
streams:
  pushed-log: {bind: {topic: pushed}, KEPT}
  mirror: {KEPT}
shovels:
  mirrored: {from: {remote: depot, stream: mirrored, start: first}, to: {stream: mirror}, dedup: off, LINK}
  to-rabbit: {from: {queue: to-rabbit}, to: {remote: rabbit, queue: to-rabbit}, dedup: off, LINK}
  to-jetstream:
    {from: {queue: to-jetstream}, to: {remote: nats, stream: to-jetstream, subject: to-jetstream}, dedup: off, LINK}
""",
    "depot": """
queues:
  barrier: {bind: {topic: barrier}, max_length: 1}
  pulled: {single_consumer: true}
  relayed: {bind: {topic: relayed}, single_consumer: true}
  from-rabbit: {bind: {topic: from-rabbit}, single_consumer: true}
streams:
  mirrored: {bind: {topic: mirrored}, DEDUP, KEPT}
  relayed-log: {bind: {topic: relayed}, KEPT}
  federated-log: {bind: {topic: federated}, KEPT}
  from-rabbit-log: {bind: {topic: from-rabbit}, KEPT}
shovels:
  pulled: {from: {remote: hub, queue: to-pull}, to: {queue: pulled}, dedup: off, LINK}
  from-rabbit: {from: {remote: rabbit, queue: from-rabbit}, to: {topic: from-rabbit}, DEDUP, LINK}
FLOOD_SHOVELS
federation:
  mesh: {remote: hub, topic: federated, direction: both, dedup: off, LINK}
""",
}
_FLOOD_QUEUE = "  NAME: {max_length: 1, overflow: reject, single_consumer: true}"
_FLOOD_SHOVEL = "  NAME: {from: {topic: flood}, to: {remote: hub, queue: NAME}, dedup: off, LINK}"
_URLS = {"rabbit": "amqp://admin:admin@", "nats": "nats://", "webhook": "http://"}


def routes(site, lines, rate, edition=0):
    """Each edition differs from the last in every link, and every second one in every remote too."""
    kept = max(5000, 150 * rate)  # outlasts any outage, yet fills early, so that later growth is a leak
    text = _COMMON.format(site=site) + "remotes:\n"
    for name, line in lines.items():
        dialler, remote = name.split("-")
        if dialler == site:
            url = f"{_URLS.get(remote, 'crossdock://')}127.0.0.1:{line.port}"
            text += f'  {remote}: {{url: "{url}", heartbeat: 1s, timeout: {3 + edition // 2 % 2}s}}\n'
    return text + (
        _ROUTES[site]
        .replace("FLOOD_QUEUES", "\n".join(_FLOOD_QUEUE.replace("NAME", link) for link in FLOOD_LINKS))
        .replace("FLOOD_SHOVELS", "\n".join(_FLOOD_SHOVEL.replace("NAME", link) for link in FLOOD_LINKS))
        .replace("LINK", f"window: {WINDOWS[edition % len(WINDOWS)]}, retry: {{first: 100ms, max: 1s}}")
        .replace("DEDUP", f"dedup: {{max_ids: {kept}}}")
        .replace("KEPT", f"max_length: {kept}")
    )
