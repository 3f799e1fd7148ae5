"""What the route file says of a link's ends, and of the remote on which one lies."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Final, Protocol

from adapters.link.contract import Destination, Source
from adapters.link.keys import Address, Options, ValueType
from broker.model.message import Message
from broker.model.settings import DEFAULT_VHOST, Federating, KeepDelivered, QueueSettings, Rate
from broker.model.stream_settings import Start

MAX_WINDOW: Final = 65_536  # of messages that a link has sent and that are not settled
# Added to a serial of this store, it gives one that no source uses, so a receiver's receipts serve for replays too.
REPLAY_SERIALS: Final = 3 << 61
USUAL_PRIORITY: Final = 5  # a link above it does not linger


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@dataclass(frozen=True, slots=True)
class RemoteUrl:
    """One address of a remote, with the login for it."""

    scheme: str
    host: str  # an IPv6 address has no brackets
    port: int
    vhost: str = DEFAULT_VHOST
    user: str | None = None
    password: str | None = field(default=None, repr=False)
    path: str = field(default="", repr=False)  # where it names a resource, with its query; it may hold a token
    is_secure: bool = False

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
    """Another site, a broker or a service. `adapters.kinds.kind_of` gives the descriptor of its kind."""

    name: str
    urls: tuple[RemoteUrl, ...]  # at least one, all with the same vhost
    heartbeat: float = 5.0
    timeout: float = 30.0
    rate: Rate | None = None  # shared by its links
    tls: RemoteTls = RemoteTls()
    options: Options = field(default_factory=Options)
    trust_user_id: bool = False  # the messages that come from it keep their `user_id` and stamps


@dataclass(frozen=True)
class End:
    """Where in its broker one end of a link is. The route file's model and the specs below both extend it.

    At most one of `queue`, `exchange`, `stream` and `address` is set, except that the topics of a remote without
    exchanges count as `amq.topic`, also beside a stream.
    """

    queue: str | None = None  # moved from, or delivered into
    exchange: str | None = None  # copied from through a buffer, or published to
    stream: str | None = field(default=None, kw_only=True)
    options: Options = field(default_factory=Options, kw_only=True)

    @property
    def address(self) -> Address | None:
        if found := self.options.written_as(ValueType.ADDRESS, ValueType.ADDRESS_TEMPLATE, ValueType.PATH_TEMPLATE):
            name, text = found
            return Address(text, self.options.declared()[name].type is ValueType.PATH_TEMPLATE, name)
        return None

    def end_fields(self) -> dict[str, Any]:
        """The fields above, as the arguments for another subclass."""
        return {each.name: getattr(self, each.name) for each in fields(End)}


@dataclass(frozen=True)
class _OfLink:
    link: str
    first_name: str = field(default="", kw_only=True)  # of a link that has been renamed
    federating: Federating | None = field(default=None, kw_only=True)
    # These three count between sites.
    priority: int = field(default=USUAL_PRIORITY, kw_only=True)
    keep_delivered: KeepDelivered | None = field(default=None, kw_only=True)
    is_patient: bool = field(default=False, kw_only=True)  # answers may wait, since its source is at a site

    @property
    def lasting_name(self) -> str:
        """What the link keeps at a remote, and its checkpoints, go by this name, which a rename does not change."""
        return self.first_name or self.link


@dataclass(frozen=True)
class SourceSpec(End, _OfLink):
    """All that a connector, or this site, needs to make a link's source."""

    keys: tuple[bytes, ...] = ()  # binding keys; without any, the whole exchange is copied
    buffer: QueueSettings = field(default_factory=QueueSettings)
    window: int = 1  # the most that `set_credit` will ask for
    start: Start = field(default_factory=Start)
    absorbs: tuple[str, ...] = ()  # at another site: links that have gone, whose buffers join this one's


@dataclass(frozen=True)
class DestinationSpec(End, _OfLink):
    """All that a connector, or this site, needs to make a link's destination."""

    waits_for_route: bool = False  # an unroutable message fails the destination, which takes none after it
    vhost: str = DEFAULT_VHOST  # the link's own, at this site
    window: int = MAX_WINDOW
    address_varies: bool = False  # its address has a placeholder
    choose_queue: Callable[[Message], str] | None = None  # at this site, in place of `queue`


class Connector(Protocol):
    """Makes the ends on one remote, a new one for each attempt. They may share a connection.

    The descriptor of the remote's kind makes it, and it does nothing until an end is opened.
    """

    def source(self, spec: SourceSpec) -> Source: ...
    def destination(self, spec: DestinationSpec) -> Destination: ...
    async def close(self) -> None:
        """At shutdown, after its ends have closed. It takes at most a second or two."""
