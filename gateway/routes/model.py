"""A route file as the rest of the product sees it: checked, with every default and short form applied.

Equal values mean equal behaviour, so two loads can be compared part by part. Plain durations are in seconds.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from ipaddress import ip_address
from pathlib import Path
from typing import Final

from adapters.kinds import kind_of
from adapters.link.specs import USUAL_PRIORITY, End, Remote, RemoteTls, join_address
from adapters.transport.certificates import ListenerTls, NameField
from broker.model.identity import Grants
from broker.model.settings import (
    DEFAULT_VHOST,
    Binding,
    DedupSettings,
    ExchangeSettings,
    Federating,
    KeepDelivered,
    Limits,
    QueueSettings,
    Rate,
)
from broker.model.stream_settings import Start, StreamSettings
from broker.model.topic_syntax import TopicSyntax
from broker.store.encryption.settings import Encryption
from broker.store.postgres.settings import Database
from gateway.routes.password_hashes import PasswordHash
from gateway.routes.problems import Diagnostic

# No HMAC: whoever can check such a token can make one, and a public key must never pass for its secret.
ALGORITHMS: Final = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA")

DEFAULT_SITE: Final = "local"
LOOPBACK: Final = "127.0.0.1"
DEFAULT_WINDOW: Final = 8192
MAX_NAME_BYTES: Final = 255  # of a queue, an exchange or a key: the most that AMQP can carry


class Protocol(Enum):
    AMQP = "amqp"
    MQTT = "mqtt"
    STOMP = "stomp"
    NATS = "nats"
    HTTP = "http"
    STREAM = "stream"


DEFAULT_PORTS: Final[Mapping[Protocol, tuple[int, int]]] = {  # plain, and with TLS
    Protocol.AMQP: (5672, 5671),
    Protocol.MQTT: (1883, 8883),
    Protocol.STOMP: (61613, 61614),
    Protocol.NATS: (4222, 4222),
    Protocol.HTTP: (15672, 15672),
    Protocol.STREAM: (5552, 5551),
}


class Serve(Enum):
    """What an HTTP listener may serve."""

    CLIENTS = "clients"
    LINKS = "links"
    ADMIN = "admin"


class Role(Enum):
    ADMIN = "admin"
    MONITOR = "monitor"


class Unroutable(Enum):
    PARK = "park"
    DROP = "drop"
    WAIT = "wait"


class Direction(Enum):
    PULL = "pull"
    PUSH = "push"
    BOTH = "both"


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True, slots=True)
class Listener:
    protocol: Protocol
    host: str  # an IPv6 address has no brackets
    port: int
    vhost: str = DEFAULT_VHOST
    serve: frozenset[Serve] = frozenset()  # empty unless the protocol is HTTP
    origins: tuple[str, ...] = ()  # as a browser spells them in `Origin`, so they compare as text; never a wildcard
    tls: ListenerTls | None = None
    advertise: tuple[str, int] | None = None  # the host and port that clients of the stream protocol are told

    @property
    def address(self) -> str:
        return join_address(self.host, self.port)

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.host)


@dataclass(frozen=True, slots=True)
class User:
    name: str
    password: str | None = field(repr=False)
    role: Role | None = None
    vhosts: tuple[str, ...] = (DEFAULT_VHOST,)
    sites: tuple[str, ...] = ()  # globs for the names it may link in as, besides its own name
    hashes: tuple[PasswordHash, ...] = field(default=(), repr=False)
    grants: Grants | None = None  # None where the file gives none of the five keys
    publish_rate: Rate | None = None
    delivery_rate: Rate | None = None
    stamp: bool = False
    certificate: bool = False  # a certificate may stand for it, although it has a password or a role
    trust_user_id: bool = False  # as a linked site, its messages keep their `user_id`
    names_vhosts: bool = False  # the file gives `vhosts`, which then limit an admin too


@dataclass(frozen=True, slots=True)
class CertificateAuth:
    name: NameField = NameField.COMMON_NAME
    otherwise: str | None = None  # for a name that is not under `users`


@dataclass(frozen=True, slots=True)
class Directory:
    """An LDAP server."""

    host: str
    port: int
    is_secure: bool


@dataclass(frozen=True, slots=True)
class LdapAuth:
    directories: tuple[Directory, ...]
    starttls: bool
    tls: RemoteTls
    timeout: float
    cache: float
    user_dn: str | None  # a template; without it the user is searched for
    user_base: str | None
    user_attribute: str
    user_filter: str
    bind_dn: str | None
    bind_password: str = field(repr=False)
    groups: Mapping[str, str]  # by the group's DN
    group_filter: str
    otherwise: str | None  # for someone in none of the groups


@dataclass(frozen=True, slots=True)
class OAuth2:
    issuer: str
    audience: str
    audience_claim: str
    jwks_url: str | None = field(repr=False)
    key_files: tuple[Path, ...]
    tls: RemoteTls
    algorithms: tuple[str, ...]
    refresh: float
    user_claim: str
    scope_claims: tuple[str, ...]
    scope_prefix: str
    limits_of: str | None  # gives `rate`, `stamp` and `trust_user_id`, since scopes cannot

    @property
    def addressing(self) -> tuple[str, str, str]:
        """What makes a token one for this site. A login ends when this changes."""
        return self.issuer, self.audience, self.audience_claim


@dataclass(frozen=True, slots=True)
class Auth:
    """The `auth` section. A user that it names is the entry of `users` that gives the rights."""

    anonymous: str | None = None
    certificate: CertificateAuth | None = None
    ldap: LdapAuth | None = None
    oauth2: OAuth2 | None = None

    def lends_rights_of(self, user: str) -> bool:
        """To people in the directory, or to the holders of tokens."""
        by_directory = self.ldap is not None and user in (*self.ldap.groups.values(), self.ldap.otherwise)
        return by_directory or (self.oauth2 is not None and user == self.oauth2.limits_of)

    def against_certificate(self, user: str, has_password: bool, has_role: bool) -> str:
        """Why a certificate stands for this user only if the user says so. Empty if nothing speaks against it."""
        if has_role or has_password:
            return "has a role" if has_role else "has a password"
        is_for_certificates = self.certificate is not None and self.certificate.otherwise == user
        return "lends its rights to other logins" if self.lends_rights_of(user) and not is_for_certificates else ""


@dataclass(frozen=True, slots=True)
class Pattern:
    """A pattern as it is written, and as a binding key."""

    text: str
    syntax: TopicSyntax
    binding_key: bytes


@dataclass(frozen=True, slots=True)
class Template:
    """What gives a message its key at the destination."""

    text: str = "{key}"
    syntax: TopicSyntax = TopicSyntax.KEY


@dataclass(frozen=True, slots=True)
class Partition:
    """How a shovel spreads its messages over several remotes."""

    by: str  # key, id, {N} or header:NAME
    buffers: Mapping[str, str]  # by remote


@dataclass(frozen=True, slots=True)
class Share:
    """One remote's part of a partitioned shovel."""

    shovel: str
    is_copy: bool  # the shovel copies, and does not move


@dataclass(frozen=True)
class _AtBroker:
    remote: Remote | None = None  # None for this site
    vhost: str = DEFAULT_VHOST  # at a remote, the one in its URL


@dataclass(frozen=True)
class ShovelSource(End, _AtBroker):
    """A shovel's `from`. An exchange without patterns is copied whole."""

    patterns: tuple[Pattern, ...] = ()
    start: Start = field(default_factory=Start)
    share: Share | None = None  # then `queue` is its buffer, and the patterns are only there for the template

    @property
    def is_spooled(self) -> bool:
        """Whether its remote cannot hold a backlog, so that its buffer is at this site."""
        return self.remote is not None and kind_of(self.remote).needs_spool(self)


@dataclass(frozen=True)
class ShovelDestination(End, _AtBroker):
    """A shovel's `to`."""

    template: Template = field(default_factory=Template)
    unroutable: Unroutable = Unroutable.PARK
    partition: Partition | None = None  # in place of all the others but `vhost`


@dataclass(frozen=True, slots=True)
class Retry:
    first: float = 0.2
    max: float = 30.0
    attempts: int = 5


@dataclass(frozen=True, slots=True)
class Shovel:
    name: str  # unique in the site
    vhost: str  # where it is declared
    source: ShovelSource
    destination: ShovelDestination
    retry: Retry = field(default_factory=Retry)
    dedup: DedupSettings | None = field(default_factory=DedupSettings)
    buffer: QueueSettings = field(default_factory=lambda: QueueSettings(keep_all=True))
    window: int = DEFAULT_WINDOW
    priority: int = USUAL_PRIORITY
    keep_delivered: KeepDelivered | None = field(default_factory=KeepDelivered)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)  # may carry a token
    paused: bool = False
    rate: Rate | None = None
    federating: Federating | None = None  # never from the file: one direction of a federation runs as such a shovel
    was: str | None = field(default=None, compare=False)  # its former name
    # Never from the file: the store knows these of a link that has been renamed.
    first_name: str = ""
    dedup_name: str = ""  # under which its ids are stored, if that is not its lasting name
    absorbs: tuple[str, ...] = ()  # former names whose buffers at another site join its own

    @property
    def lasting_name(self) -> str:
        return self.first_name or self.name


@dataclass(frozen=True, slots=True)
class Federation:
    """One for each remote of an entry. Exactly one of `exchange` and `queue` is set."""

    name: str  # NAME, or NAME.REMOTE where the entry lists several; unique among the site's links
    vhost: str
    remote: Remote
    direction: Direction
    exchange: str | None
    queue: str | None
    remote_name: str  # of the exchange or the queue there
    patterns: tuple[Pattern, ...] = ()  # matched as on a topic exchange, whatever the exchange's type
    max_hops: int | None = None
    retry: Retry = field(default_factory=Retry)
    dedup: DedupSettings | None = field(default_factory=DedupSettings)
    buffer: QueueSettings = field(default_factory=lambda: QueueSettings(keep_all=True))
    window: int = DEFAULT_WINDOW
    priority: int = USUAL_PRIORITY
    keep_delivered: KeepDelivered | None = field(default_factory=KeepDelivered)
    rate: Rate | None = None
    paused: bool = False
    was: str | None = field(default=None, compare=False)  # its former name


@dataclass(frozen=True, slots=True)
class VhostRoutes:
    exchanges: Mapping[str, ExchangeSettings] = field(default_factory=dict)  # a built-in one only if the file lists it
    queues: Mapping[str, QueueSettings] = field(default_factory=dict)
    bindings: tuple[Binding, ...] = ()
    shovels: Mapping[str, Shovel] = field(default_factory=dict)
    federation: Mapping[str, Federation] = field(default_factory=dict)
    streams: Mapping[str, StreamSettings] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Routes:
    site: str
    listeners: tuple[Listener, ...]
    store: Path | Database | None  # an absolute folder, PostgreSQL, or None for the memory store
    users: Mapping[str, User]
    is_open: bool
    limits: Limits
    remotes: Mapping[str, Remote]
    vhosts: Mapping[str, VhostRoutes]  # always has `/`
    auth: Auth = field(default_factory=Auth)
    encryption: Encryption | None = None
    warnings: tuple[Diagnostic, ...] = field(default=(), compare=False)

    @property
    def shovels(self) -> dict[str, Shovel]:
        """The shovels of every vhost, by name."""
        return {name: shovel for vhost in self.vhosts.values() for name, shovel in vhost.shovels.items()}

    @property
    def federation(self) -> dict[str, Federation]:
        """That of every vhost, by name."""
        return {name: link for vhost in self.vhosts.values() for name, link in vhost.federation.items()}


@dataclass(slots=True)
class RouteFileStatus:
    """The route file of a running site, and how its reloads went."""

    path: Path
    applied_at: float  # seconds since 1970
    errors: tuple[str, ...] = ()  # why the last reload was refused; the routes from `applied_at` still run
    applied: int = 0  # reloads since the start, as is the next
    refused: int = 0


@dataclass(slots=True)
class AppliedRoutes:
    """The routes in force. A reload replaces `routes`, so a part that outlasts one keeps this and not them."""

    routes: Routes
    file: RouteFileStatus
