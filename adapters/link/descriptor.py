"""What the rest of the product knows of a kind of remote.

Each kind subclasses `RemoteKind` in its `remote/descriptor.py`, and is listed in `adapters/kinds.py`. Reading a route
file loads every descriptor, so one only names its connector, and imports neither that nor a client library.
"""

from collections.abc import Iterable, Mapping
from enum import Enum, auto
from functools import cached_property
from importlib.util import find_spec
from typing import Final, NamedTuple, Protocol

from adapters.link.keys import Options
from adapters.link.specs import End, Remote
from broker.model.topic_syntax import TopicSyntax

PATTERN_KEYS: Final = tuple(syntax.value for syntax in TopicSyntax)
TARGET_KEYS: Final = ("queue", "exchange", *PATTERN_KEYS, "stream")


class UrlScheme(NamedTuple):
    """A URL scheme in the clear and its counterpart with TLS, each with its default port."""

    name: str
    port: int
    tls_name: str
    tls_port: int


class UrlPath(Enum):
    """What follows the host in a remote's URL. The values are the manual's words."""

    VHOST = "The vhost, `/` by default"
    NONE = "None"
    RESOURCE = "Its path and query"


class Routing(Enum):
    """How a remote names the places where messages are."""

    EXCHANGES = auto()  # exchanges, queues and streams, as a site has
    TOPICS = auto()  # one space of topics, which counts as `amq.topic`
    ADDRESSES = auto()  # names that mean nothing to us, given under a key of the kind's own


class Extra(NamedTuple):
    """A client library that is installed only on request."""

    module: str
    name: str  # as in `pip install crossdock[NAME]`

    def fault(self, needed_by: str) -> str | None:
        """What to tell the user if it is missing. This does not load it."""
        if find_spec(self.module) is not None:
            return None
        return f"{needed_by} needs a library that is not installed; run `pip install 'crossdock[{self.name}]'`"


class Guarantee(NamedTuple):
    """How often a message arrives from such a remote and at it, as a row of the manual's table."""

    case: str
    as_source: str
    as_destination: str


class Fault(NamedTuple):
    """What a descriptor finds wrong. It is reported at `key`, or without one at the remote or the end as a whole."""

    cause: str
    key: str = ""
    is_warning: bool = False
    at_value: bool = False  # it is reported at the key's value instead
    entry: str = ""  # or at this name in the key's mapping


class Written(Protocol):
    """Which keys the file gives for a remote or an end. One with an unusable value has its default."""

    def has(self, key: str) -> bool: ...
    def lacks(self, *keys: str) -> bool:
        """Whether all these keys are surely absent, so that saying so would not repeat another error."""


class RemoteKind:
    """The descriptor of a kind of remote. The defaults are those of a broker with exchanges and queues."""

    name: str  # in the API, and in messages about the route file
    label: str  # on the dashboard
    noun: str  # in a sentence: "an MQTT remote"
    title: str  # in the manual's tables
    guarantees: tuple[Guarantee, ...] = ()
    extra: Extra | None = None

    schemes: tuple[UrlScheme, ...]
    url_path: UrlPath = UrlPath.VHOST
    has_host_list: bool = False  # one URL may name several hosts, with commas between them

    routing: Routing = Routing.EXCHANGES
    # Of the keys that kinds share, those that its ends take.
    source_keys: tuple[str, ...] = (*TARGET_KEYS, "start")
    destination_keys: tuple[str, ...] = (*TARGET_KEYS, "unroutable")
    # Its own keys. One with the name of a shared key replaces that, though its value must be fit for both.
    remote_options: type[Options] = Options
    source_options: type[Options] = Options
    destination_options: type[Options] = Options

    # The class that makes its ends, as `module:Class`. It is loaded when a link needs it, and made as
    # `Class(remote, local_site)`. Another site has none here, since its connection is built into the gateway.
    connector: str

    why_no_source: str = ""  # the error for a shovel from it, if there can be none
    nameless_end: str = "remote"  # what `explain` and the status call an end whose address cannot be shown
    can_federate: bool = False
    is_site: bool = False  # it runs this product: it knows our name, sends replies back, and tidies up after a link
    shares_session: bool = False  # one session holds all its sources, so a change to one makes the connection anew

    def check_remote(self, remote: Remote, written: Written) -> Iterable[Fault]:
        return ()

    def check_source(self, end: End, written: Written) -> Iterable[Fault]:
        return ()

    def check_destination(self, end: End, written: Written) -> Iterable[Fault]:
        return ()

    def key_fault(self, key: bytes) -> str | None:
        """Why its topic syntax cannot spell this binding key, or this key that a template could give."""
        return None

    def needs_spool(self, source: End) -> bool:
        """Whether the remote cannot hold a backlog for this source, whose buffer is then at this site."""
        return False

    def collects(self, source: End) -> bool:
        """Whether this source makes something at the remote that gathers messages while the link is away."""
        return source.exchange is not None

    def remarks(self, destination: End) -> Iterable[str]:
        """What `explain` adds about a destination that has an address."""
        return ()

    @cached_property
    def ports(self) -> Mapping[str, int]:
        """The default port of each of its schemes."""
        return {name: port for each in self.schemes for name, port in (each[:2], each[2:])}
