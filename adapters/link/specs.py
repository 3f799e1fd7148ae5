"""What the route file says of a link's ends, and of the remote on which one lies."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Final, Protocol

from adapters.link.contract import Destination, Source
from broker.model.message import Message
from broker.model.settings import DEFAULT_VHOST, Federating, QueueSettings, Rate

# Each with the scheme of the same protocol in the clear.
SECURE_SCHEMES: Final = {
    "crossdocks": "crossdock",
    "amqps": "amqp",
    "mqtts": "mqtt",
    "stomps": "stomp",
    "tls": "nats",
    "https": "http",
}


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@dataclass(frozen=True, slots=True)
class RemoteUrl:
    scheme: str
    host: str  # an IPv6 address has no brackets
    port: int
    vhost: str = DEFAULT_VHOST
    user: str | None = None
    password: str | None = field(default=None, repr=False)
    path: str = field(default="", repr=False)  # of a webhook, with its query; it may hold a token

    @property
    def is_secure(self) -> bool:
        return self.scheme in SECURE_SCHEMES

    @property
    def address(self) -> str:
        return join_address(self.host, self.port)

    def __str__(self) -> str:
        """The URL without its login, fit for a log."""
        return f"{self.scheme}://{self.address}{'' if self.vhost == DEFAULT_VHOST else '/' + self.vhost}"


@dataclass(frozen=True, slots=True)
class RemoteTls:
    ca: Path | None = None  # by default, the system's authorities
    cert: Path | None = None
    key: Path | None = None


@dataclass(frozen=True, slots=True)
class Remote:
    name: str
    urls: tuple[RemoteUrl, ...]  # at least one, all with the same vhost
    heartbeat: float = 5.0
    timeout: float = 30.0
    rate: Rate | None = None  # shared by its links
    tls: RemoteTls = RemoteTls()
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)  # of each HTTP request
    version: str | None = None  # of MQTT or STOMP; by default the newest that the remote takes
    client_id: str | None = None  # for MQTT
    trust_user_id: bool = False  # the messages that come from it keep their `user_id` and stamps

    @property
    def kind(self) -> str:
        """The scheme, in the clear."""
        return SECURE_SCHEMES.get(self.urls[0].scheme, self.urls[0].scheme)


class DestinationType(Enum):
    """What a STOMP destination is, for a broker that cannot tell from its name."""

    QUEUE = "queue"
    TOPIC = "topic"


class StartAt(Enum):
    FIRST = "first"
    LAST = "last"
    NEXT = "next"
    SEQUENCE = "sequence"
    TIME = "time"  # milliseconds since 1970
    AGO = "ago"  # milliseconds before the link first reaches the stream


@dataclass(frozen=True, slots=True)
class Start:
    at: StartAt = StartAt.NEXT
    value: int = 0


@dataclass(frozen=True, slots=True)
class _EndSpec:
    link: str
    first_name: str = field(default="", kw_only=True)  # of a link that has been renamed

    @property
    def lasting_name(self) -> str:
        """What the link keeps at a remote, and its checkpoints, go by this name, which a rename does not change."""
        return self.first_name or self.link


@dataclass(frozen=True, slots=True)
class SourceSpec(_EndSpec):
    queue: str | None = None  # moved from
    exchange: str | None = None  # copied from, through a buffer
    keys: tuple[bytes, ...] = ()  # binding keys; without any, the whole exchange is copied
    buffer: QueueSettings = field(default_factory=QueueSettings)
    window: int = 1  # the most that `set_credit` will ask for
    qos: int = 1
    destination: str | None = None  # STOMP's
    stream: str | None = None
    start: Start = Start()
    federating: Federating | None = None
    destination_type: DestinationType | None = None
    absorbs: tuple[str, ...] = ()  # at another site: links that have gone, whose buffers join this one's


@dataclass(frozen=True, slots=True)
class DestinationSpec(_EndSpec):
    queue: str | None = None
    exchange: str | None = None
    waits_for_route: bool = False  # an unroutable message fails the destination, which takes none after it
    qos: int = 1
    stream: str | None = None
    parallel: int = 1  # requests to a webhook at a time
    address: str = field(default="", repr=False)  # the `path` or STOMP `destination` template, as written
    address_varies: bool = False  # it has a placeholder
    choose_queue: Callable[[Message], str] | None = None  # at this site, in place of `queue`
    federating: Federating | None = None
    destination_type: DestinationType | None = None


class Connector(Protocol):
    """Makes the ends on one remote, a new one for each attempt. They may share a connection.

    For another kind of broker it is made as `XConnector(remote, local_site)`, and does nothing until then.
    """

    def source(self, spec: SourceSpec) -> Source: ...
    def destination(self, spec: DestinationSpec) -> Destination: ...
    async def close(self) -> None:
        """At shutdown, after its ends have closed. It takes at most a second or two."""
