"""What the route file says of a link's ends, and of the remote on which one lies."""

from dataclasses import dataclass, field
from typing import Protocol

from adapters.ends.contract import Destination, Source
from broker.definitions import DEFAULT_VHOST, QueueSettings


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

    @property
    def address(self) -> str:
        return join_address(self.host, self.port)

    def __str__(self) -> str:
        """The URL without its login, fit for a log."""
        return f"{self.scheme}://{self.address}{'' if self.vhost == DEFAULT_VHOST else '/' + self.vhost}"


@dataclass(frozen=True, slots=True)
class Rate:
    per_second: float
    counts_bytes: bool = False  # of bodies; else messages


@dataclass(frozen=True, slots=True)
class Remote:
    name: str
    urls: tuple[RemoteUrl, ...]  # at least one, all with the same vhost
    heartbeat: float = 5.0
    timeout: float = 30.0
    rate: Rate | None = None  # shared by its links


@dataclass(frozen=True, slots=True)
class SourceSpec:
    link: str
    queue: str | None = None  # moved from
    exchange: str | None = None  # copied from, through a buffer
    keys: tuple[bytes, ...] = ()  # binding keys; without any, the whole exchange is copied
    buffer: QueueSettings = field(default_factory=QueueSettings)


@dataclass(frozen=True, slots=True)
class DestinationSpec:
    link: str
    queue: str | None = None
    exchange: str | None = None
    waits_for_route: bool = False  # an unroutable message fails the destination, which takes none after it


class Connector(Protocol):
    """Makes the ends on one remote, a new one for each attempt. They may share a connection."""

    def source(self, spec: SourceSpec) -> Source: ...
    def destination(self, spec: DestinationSpec) -> Destination: ...
    async def close(self) -> None:
        """At shutdown, after its ends have closed. It takes at most a second or two."""
