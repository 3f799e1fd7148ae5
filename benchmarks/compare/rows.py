"""The kinds of work that are compared, and the clients that make each."""

from contextlib import ExitStack
from dataclasses import dataclass, replace

from benchmarks.load import amqp, amqp10, bodies, http, jetstream, mqtt, nats, rabbit_stream, stomp
from benchmarks.load.driving import Pair
from tests.support.peers import NatsServer, RabbitMQ

LINK_WINDOW = 8192  # in flight on a link, for both: crossdock's default, and eight times RabbitMQ's
LEAF_NODE = "NATS leaf node"
LEAF_DOMAIN = "edge"
_BYTES_UNDER_WAY = 4 << 20


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    peer: str  # empty if none does such work
    work: str  # a key of SETTINGS
    target: float | None = None  # for our rate over the peer's
    link: str | None = None  # a key of ROUND_TRIPS
    size: int = 256
    pairs: int = 1
    fixed_rate: int = 2000

    @property
    def is_timed_alone(self) -> bool:
        """Whether it is also run one message at a time."""
        return self.pairs < 100 and self.link in (None, "shovel")


ROUND_TRIPS = {"shovel": 0.0, "distant": 0.05, "federation": 0.0, "many": 0.0}

SETTINGS = {
    "link": "Links: persistent messages with ids, confirmed and acknowledged, and 8,192 in flight on the link. "
    "crossdock has dedup on. RabbitMQ has classic queues and `on-confirm`, and drops no repeats.",
    "leaf": "Leaf node: crossdock as for links. NATS has acknowledged publishes with ids to a stream on disk at the "
    "leaf node, a stream at the hub that sources it, and a durable push consumer. It does not sync before it answers.",
    "durable": "AMQP durable: persistent, confirmed and acknowledged, on a durable queue. crossdock syncs to disk "
    "before it confirms. RabbitMQ has a classic queue, which may confirm what it has not synced.",
    "transient": "AMQP transient: delivery mode 1 on a durable classic queue, without confirms or acknowledgements.",
    "quorum": "Quorum: as AMQP durable, but RabbitMQ has a quorum queue of one member, so both sync before a confirm.",
    "mqtt0": "MQTT QoS 0: version 3.1.1 and clean sessions. Mosquitto has no queue limit.",
    "mqtt1": "MQTT QoS 1: clean sessions, so neither stores messages. Both keep up to 1,024 in flight to a client.",
    "stomp": "STOMP: persistent, a receipt for each message, and cumulative acknowledgements, on a durable queue "
    "(classic at RabbitMQ).",
    "nats": "NATS: core publish and subscribe, which neither stores.",
    "amqp10": "AMQP 1.0: as AMQP durable, with an id, a content type and two application properties.",
    "mqtt5": "MQTT 5 to AMQP: QoS 1 with a content type, correlation data and two user properties, into a durable "
    "queue (classic at RabbitMQ) whose AMQP 0-9-1 consumer acknowledges.",
    "websocket": "STOMP over a WebSocket: as STOMP, with each frame in a WebSocket message of its own.",
    "jetstream": "JetStream: acknowledged publishes with ids to a stream on disk, and a durable pull consumer that "
    "acknowledges each message. crossdock syncs before it answers or delivers, and nats-server does not.",
    "stream": "RabbitMQ stream: confirmed batches of up to 100, and one reader. crossdock syncs before it confirms, "
    "and RabbitMQ does not.",
    "http": "HTTP: eight clients each post one message after another to a durable queue, whose AMQP consumer "
    "acknowledges. RabbitMQ gets them through its management API.",
    "pull": "HTTP batches: up to 1,000 messages in a request, into a durable queue, which another client pulls "
    "from and acknowledges. No peer offers that.",
    "events": "HTTP events: such batches to a topic, which another client listens to. No peer offers that.",
}


def _with_large_bodies(row: Row, target: float | None = None) -> Row:
    return replace(row, name=f"{row.name}-16k", title=f"{row.title}, 16 KiB", target=target, size=16384, fixed_rate=500)


_SHOVEL = Row("shovel", "Site to site", "RabbitMQ", "link", 10, "shovel")
_AT_ONE_BROKER = [
    Row("amqp-durable", "AMQP durable", "RabbitMQ", "durable", 2),
    Row("amqp-transient", "AMQP transient", "RabbitMQ", "transient", 2),
    Row("mqtt0", "MQTT QoS 0", "Mosquitto", "mqtt0", 1.2),
    Row("mqtt1", "MQTT QoS 1", "Mosquitto", "mqtt1", 1.2),
    Row("stomp", "STOMP", "RabbitMQ", "stomp", 3),
    Row("nats", "NATS core", "nats-server", "nats", 0.7),
]
_OTHER_INTERFACES = [
    Row("amqp10", "AMQP 1.0", "RabbitMQ", "amqp10", 3),
    Row("mqtt5", "MQTT 5 to AMQP", "RabbitMQ", "mqtt5", 3),
    Row("websocket", "STOMP over a WebSocket", "RabbitMQ", "websocket", 2),
    Row("jetstream", "JetStream", "nats-server", "jetstream", 1),
    Row("stream", "RabbitMQ stream", "RabbitMQ", "stream", 2),
    Row("http", "HTTP", "RabbitMQ", "http", 2, pairs=8, fixed_rate=500),
    Row("pull", "HTTP batches, pulled", "", "pull", fixed_rate=500),
    Row("events", "HTTP batches, as events", "", "events", fixed_rate=500),
]
ROWS = [
    _SHOVEL,
    Row("distant", "Site to site, 50 ms, JSON", "RabbitMQ", "link", 10, "distant"),
    Row("leaf", "Site to site, beside NATS", LEAF_NODE, "leaf", 2, "shovel"),
    Row("federation", "Federated exchange", "RabbitMQ", "link", 4, "federation"),
    *_AT_ONE_BROKER,
    *_OTHER_INTERFACES,
    Row("quorum", "AMQP durable, quorum queue", "RabbitMQ", "quorum", fixed_rate=5000),
    *(
        replace(row, name=f"{row.name}-100", title=f"{row.title}, 100 publishers", target=None, pairs=100)
        for row in (replace(_SHOVEL, link="many"), *_AT_ONE_BROKER)
    ),
    _with_large_bodies(_SHOVEL, target=2.5),
    *map(_with_large_bodies, _AT_ONE_BROKER + _OTHER_INTERFACES),
]


def connect(row: Row, near, far, cleanup: ExitStack) -> list[Pair]:
    """Publishers at the broker `near`, each with a queue or topic of its own and a consumer at `far`."""
    under_way = 2 * LINK_WINDOW if row.link else 8000 if row.work in ("transient", "mqtt0", "nats") else 2000
    window = max(min(under_way, _BYTES_UNDER_WAY // row.size) // row.pairs, 100 if row.size <= 256 else 4)
    return [_pair(row, f"{row.name}-{number:03}", near, far, window, cleanup) for number in range(row.pairs)]


def _pair(row: Row, name: str, near, far, window: int, cleanup: ExitStack) -> Pair:
    keep, unsettled = cleanup.enter_context, min(window, 1000)
    sending = {"size": row.size, "window": unsettled}
    if row.link and isinstance(near, NatsServer):
        publisher = jetstream.Publisher(near.port("nats"), name, **sending)  # first, as it creates the source
        consumer = keep(jetstream.Consumer(far.port("nats"), name, window=unsettled, domain=LEAF_DOMAIN))
    elif row.link == "many":  # one link carries them all, and each key names a queue at the far end
        consumer = keep(amqp.Consumer(far.port("amqp"), name, window=unsettled))
        publisher = amqp.Publisher(near.port("amqp"), name, exchange="many", **sending)
    elif row.link:
        consumer = keep(amqp.Consumer(far.port("amqp"), f"{row.link}.in", window=unsettled))
        exchange, key = ("federated", "load") if row.link == "federation" else ("", f"{row.link}.out")
        fillers = bodies.readings if row.link == "distant" else bodies.noise
        publisher = amqp.Publisher(near.port("amqp"), key, exchange=exchange, fillers=fillers, **sending)
    elif row.work in ("mqtt0", "mqtt1"):
        qos = int(row.work == "mqtt1")
        consumer = keep(mqtt.Consumer(far.port("mqtt"), name, qos=qos, size=row.size))
        publisher = mqtt.Publisher(near.port("mqtt"), name, qos=qos, **sending)
    elif row.work == "mqtt5":
        consumer = keep(amqp.Consumer(far.port("amqp"), name, window=unsettled, topic=name))
        publisher = mqtt.PublisherWithProperties(near.port("mqtt"), name, **sending)
    elif row.work in ("stomp", "websocket"):
        websocket = row.work == "websocket"
        port = near.port("web_stomp" if isinstance(near, RabbitMQ) else "http") if websocket else near.port("stomp")
        consumer = keep(stomp.Consumer(port, name, window=unsettled, websocket=websocket))
        publisher = stomp.Publisher(port, name, websocket=websocket, **sending)
    elif row.work == "amqp10":
        amqp.declare(near.port("amqp"), name)
        consumer = keep(amqp10.Consumer(far.port("amqp"), name, window=unsettled))
        publisher = amqp10.Publisher(near.port("amqp"), name, **sending)
    elif row.work == "jetstream":
        publisher = jetstream.Publisher(near.port("nats"), name, **sending)
        consumer = keep(jetstream.PullConsumer(far.port("nats"), name, window=unsettled))
    elif row.work == "stream":
        consumer = keep(rabbit_stream.Consumer(far.port("stream"), name))
        publisher = rabbit_stream.Publisher(near.port("stream"), name, **sending)
    elif row.work == "http":
        consumer = keep(amqp.Consumer(far.port("amqp"), name, window=unsettled))
        publisher = http.Publisher(near.port("http"), name, size=row.size, by_management=isinstance(near, RabbitMQ))
    elif row.work == "pull":
        amqp.declare(near.port("amqp"), name)
        consumer = keep(http.Puller(far.port("http"), name, window=unsettled))
        publisher = http.BatchPublisher(near.port("http"), f"/v1/queues/{name}", **sending)
    elif row.work == "events":
        consumer = keep(http.Listener(far.port("http"), name))
        publisher = http.BatchPublisher(near.port("http"), f"/v1/topics/{name}", **sending)
    elif row.work == "nats":
        consumer = keep(nats.Consumer(far.port("nats"), name))
        publisher = nats.Publisher(near.port("nats"), name, **sending)
    else:
        kind = {"durable": row.work != "transient", "quorum": row.work == "quorum"}
        consumer = keep(amqp.Consumer(far.port("amqp"), name, window=unsettled, **kind))
        publisher = amqp.Publisher(near.port("amqp"), name, ids=False, **kind, **sending)
    return Pair(keep(publisher), consumer, window)
