"""The three sites' route files, and the paths that messages take through them."""

from typing import NamedTuple

from tests.soak import clients, ledger

SITES = ("edge", "hub", "depot")
PROTOCOLS = ("amqp", "mqtt", "stomp", "nats", "http")
# Each line is named for its dialler and the remote there, and leads to a server's port for one protocol.
LINES = {
    "edge-hub": ("hub", "http"),
    "edge-depot": ("depot", "http"),
    "edge-far": ("depot", "http"),
    "depot-hub": ("hub", "http"),
    "hub-depot": ("depot", "http"),
    "hub-rabbit": ("rabbit", "amqp"),
    "depot-rabbit": ("rabbit", "amqp"),
    "hub-nats": ("nats", "nats"),
    "edge-webhook": ("webhook", "http"),
}
SLOW_LINE = "edge-far"
WINDOWS = (8192, 16, 256)
SLOW_WINDOWS = (8192, 128, 512)  # 16 messages in each round trip would be fewer than are published
# Counted copy by copy, each surge is more than the 22 MiB that messages may take of a site's 128.
MEMORY_MIB = 128
DEVICES, BROADCAST_BYTES = 40, 1 << 20
FLOOD_LINKS, FLOOD_MESSAGES, FLOOD_BYTES = [f"flood-{n}" for n in range(8)], 3, 2_000_000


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
    share: float = 1  # of the run's rate. With 0 it still has about three messages a second.
    has_large: bool = False


def line_settings(name, rate):
    """The slow line has about four times what its paths need, since faults keep it down for most of the time."""
    if name == SLOW_LINE:
        return {"bandwidth": 1600 * max(rate, 5), "delay": 0.15, "cut_every": 10}
    return {"delay": 0 if "webhook" in name else 0.01}


def large_messages(rate):
    """One in about 40 s, which takes several seconds of the slow line, so that cuts often fall within it."""
    return ledger.Large(first=rate, every=20 * max(rate, 5), size=min(max(rate, 5) * (16 << 10), 1 << 20))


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
        "bulk",
        ledger.BETWEEN_SITES,
        False,
        End("edge", "mqtt", clients.Mqtt, "bulk"),
        (End("depot", "amqp", clients.Amqp, "bulk"), _witness("depot", "bulk-log")),
        share=0.5,
        has_large=True,
    ),
    Path(
        "urgent",
        ledger.BETWEEN_SITES,
        False,
        End("edge", "mqtt", clients.Mqtt, "urgent"),
        (End("depot", "amqp", clients.Amqp, "urgent"), _witness("depot", "urgent-log")),
        share=0,
    ),
    Path(
        "fetched",
        ledger.BETWEEN_SITES,
        False,
        End("depot", "amqp", clients.Amqp, "to-fetch"),
        (End("edge", "amqp", clients.Amqp, "fetched"),),
        share=0.5,
        has_large=True,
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
limits: {{memory: {memory}MiB, disk_free: 1MiB, trace: 1MiB}}
"""
_ROUTES = {
    "edge": """
queues:
  barrier: {bind: {topic: barrier}, max_length: 1}
  to-relay:
  relaying:
  fetched: {single_consumer: true}
shovels:
  bulk: {from: {topic: bulk}, to: {remote: far, topic: bulk}, dedup: off, SLOWLY}
  urgent: {from: {topic: urgent}, to: {remote: far, topic: urgent}, priority: 9, dedup: off, SLOWLY}
  fetched: {from: {remote: far, queue: to-fetch}, to: {queue: fetched}, dedup: off, SLOWLY}
  pushed: {from: {topic: pushed}, to: {remote: hub, topic: pushed}, DEDUP, TO_A_SITE}
  within: {from: {queue: to-relay}, to: {queue: relaying}, dedup: off, LINK}
  relayed: {from: {queue: relaying}, to: {remote: depot, topic: relayed}, dedup: off, TO_A_SITE}
  to-webhook: {from: {topic: to-webhook}, to: {remote: webhook}, dedup: off, LINK}
  unconfirmed: {from: {topic: unconfirmed}, to: {remote: hub, topic: unconfirmed}, dedup: off, TO_A_SITE}
federation:
  mesh: {remote: [hub, depot], topic: federated, direction: both, dedup: off, TO_A_SITE}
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
  pushed-log: {bind: {topic: pushed}, SEEN}
  mirror: {KEPT}
shovels:
  mirrored: {from: {remote: depot, stream: mirrored, start: first}, to: {stream: mirror}, dedup: off, TO_A_SITE}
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
  bulk: {bind: {topic: bulk}, single_consumer: true}
  urgent: {bind: {topic: urgent}, single_consumer: true}
  to-fetch:
streams:
  bulk-log: {bind: {topic: bulk}, HALF_SEEN}
  urgent-log: {bind: {topic: urgent}, SEEN}
  mirrored: {bind: {topic: mirrored}, DEDUP, KEPT}
  relayed-log: {bind: {topic: relayed}, SEEN}
  federated-log: {bind: {topic: federated}, SEEN}
  from-rabbit-log: {bind: {topic: from-rabbit}, SEEN}
shovels:
  pulled: {from: {remote: hub, queue: to-pull}, to: {queue: pulled}, dedup: off, TO_A_SITE}
  from-rabbit: {from: {remote: rabbit, queue: from-rabbit}, to: {topic: from-rabbit}, DEDUP, LINK}
FLOOD_SHOVELS
federation:
  mesh: {remote: hub, topic: federated, direction: both, dedup: off, TO_A_SITE}
""",
}
_FLOOD_QUEUE = "  NAME: {max_length: 1, overflow: reject, single_consumer: true}"
_FLOOD_SHOVEL = "  NAME: {from: {topic: flood}, to: {remote: hub, queue: NAME}, dedup: off, TO_A_SITE}"
# The default would go on filling the disk for hours, which could not be told from a leak.
_KEEP_DELIVERED = "keep_delivered: {max_age: 30s, max_bytes: 4MiB}"
_URLS = {"rabbit": "amqp://admin:admin@", "nats": "nats://", "webhook": "http://"}


def routes(site, lines, rate, edition=0):
    """Each edition differs from the last in every link, and every second one in every remote too."""
    kept = max(5000, 150 * rate)  # outlasts any outage, yet fills early, so that later growth is a leak
    seen = max(4000, 80 * rate)  # likewise for a witness, which has only its reader's outages to outlast
    text = _COMMON.format(site=site, memory=MEMORY_MIB) + "remotes:\n"
    for name, line in lines.items():
        dialler, remote = name.split("-")
        if dialler == site:
            url = f"{_URLS.get(remote, 'crossdock://')}127.0.0.1:{line.port}"
            text += f'  {remote}: {{url: "{url}", heartbeat: 1s, timeout: {3 + edition // 2 % 2}s}}\n'
    return text + (
        _ROUTES[site]
        .replace("FLOOD_QUEUES", "\n".join(_FLOOD_QUEUE.replace("NAME", link) for link in FLOOD_LINKS))
        .replace("FLOOD_SHOVELS", "\n".join(_FLOOD_SHOVEL.replace("NAME", link) for link in FLOOD_LINKS))
        .replace("SLOWLY", f"{_KEEP_DELIVERED}, {_link_settings(SLOW_WINDOWS, edition)}")
        .replace("TO_A_SITE", f"{_KEEP_DELIVERED}, LINK")
        .replace("LINK", _link_settings(WINDOWS, edition))
        .replace("DEDUP", f"dedup: {{max_ids: {kept}}}")
        .replace("KEPT", f"max_length: {kept}")
        .replace("HALF_SEEN", f"max_length: {seen // 2}")
        .replace("SEEN", f"max_length: {seen}")
    )


def _link_settings(windows, edition):
    return f"window: {windows[edition % len(windows)]}, retry: {{first: 100ms, max: 1s}}"
