"""Every key of the route file and the type of its value. A key that is absent or unusable has its default here."""

# ruff: noqa: RUF012  # pydantic copies a mutable default

from typing import Annotated, ClassVar

from pydantic import Field

from adapters.link.specs import DestinationType, Start
from broker.model.federation import MAX_HOPS
from broker.model.settings import CLASSIC, QUORUM, Compare, Conflict, DedupSettings, ExchangeType, Limits, Overflow
from broker.model.topic_syntax import TopicSyntax
from gateway.routes.model import (
    DEFAULT_WINDOW,
    MAX_PARALLEL,
    MAX_WINDOW,
    Address,
    Direction,
    Retry,
    Role,
    Serve,
    Template,
    Unroutable,
)
from gateway.routes.password_hashes import PasswordHash
from gateway.routes.patterns import WrittenPattern, address_template, pattern_in, template_in
from gateway.routes.resolve import partitions
from gateway.routes.resolve.stores import StoreSection
from gateway.routes.schema import addresses, login_values, values
from gateway.routes.schema.addresses import WrittenUrl
from gateway.routes.schema.auth import AuthSection, ListenerTlsSection, RemoteTlsSection
from gateway.routes.schema.fields import Parsed, Section
from gateway.routes.schema.value_types import (
    AnyNumberOf,
    Count,
    ExchangeName,
    Headers,
    Many,
    Milliseconds,
    Name,
    Named,
    PerSecond,
    Qos,
    Secret,
    Size,
    Switch,
    Text,
    choice,
    member,
)
from gateway.routes.yaml.tree import Items, Scalar

_DEDUP = DedupSettings()
_LIMITS = Limits()
_DestinationType = Annotated[DestinationType, member(*DestinationType)]
_ALWAYS_KEPT = dict.fromkeys(
    ("durable", "auto_delete", "exclusive", "expires", "x-expires"),
    "leave it out, since what the file declares is durable and never deletes itself",
)


class ListenerSection(Section):
    short_form = "address"

    address: Annotated[tuple[str, int], Parsed(addresses.listener_address)] | None = None
    vhost: Name | None = None
    serve: AnyNumberOf[Annotated[Serve, member(*Serve)]] | None = None
    origins: Many[Annotated[str, Parsed(addresses.web_origin, {"type": "string"})]] = []
    tls: ListenerTlsSection | None = None
    advertise: Annotated[tuple[str, int], Parsed(addresses.listener_address)] | None = None


class ListenSection(Section):
    """Has a field for each `Protocol`."""

    amqp: Many[ListenerSection] = []
    mqtt: Many[ListenerSection] = []
    stomp: Many[ListenerSection] = []
    nats: Many[ListenerSection] = []
    http: Many[ListenerSection] = []
    stream: Many[ListenerSection] = []


class Patterns(Section):
    """What a user may publish or subscribe to."""

    key: AnyNumberOf[Annotated[WrittenPattern, Parsed(pattern_in(TopicSyntax.KEY))]] = []
    topic: AnyNumberOf[Annotated[WrittenPattern, Parsed(pattern_in(TopicSyntax.TOPIC))]] = []
    subject: AnyNumberOf[Annotated[WrittenPattern, Parsed(pattern_in(TopicSyntax.SUBJECT))]] = []

    @property
    def patterns(self) -> list[WrittenPattern]:
        return [*self.key, *self.topic, *self.subject]

    @classmethod
    def expand(cls, node: Scalar | Items) -> str | None:
        """An empty list needs no spelling."""
        return "key" if isinstance(node, Items) and not node.items else None


class UserRateSection(Section):
    short_form = "both"

    both: PerSecond | None = None
    publish: PerSecond | None = None
    deliver: PerSecond | None = None


class UserSection(Section):
    may_be_blank = True
    holds_secrets = True

    password: Secret | None = None
    role: Annotated[Role, member(*Role)] | None = None
    vhosts: AnyNumberOf[Name] | None = None
    sites: AnyNumberOf[Name] = []
    password_hash: Many[Annotated[PasswordHash, Parsed(login_values.password_hash, {"type": "string"})]] = []
    configure: AnyNumberOf[ExchangeName] = []
    write: AnyNumberOf[ExchangeName] = []
    read_: AnyNumberOf[ExchangeName] = Field(default=[], alias="read")
    publish: Patterns | None = None
    subscribe: Patterns | None = None
    rate: UserRateSection | None = None
    stamp: Switch = False
    certificate: Switch = False
    trust_user_id: Switch = False


class LimitsSection(Section):
    message_size: Annotated[int, Parsed(values.size(most=512 << 20))] = _LIMITS.message_size
    memory: Annotated[int, Parsed(values.size(least=128 << 20))] = _LIMITS.memory
    disk_free: Annotated[int, Parsed(values.size(least=0))] = _LIMITS.disk_free
    buffer: Size | None = _LIMITS.buffer
    connections: Count | None = None
    mqtt_sessions: Count = _LIMITS.mqtt_sessions
    trace: Annotated[int, Parsed(values.size(least=128 << 10))] = _LIMITS.trace


class RemoteSection(Section):
    short_form = "url"
    holds_secrets = True

    url: Many[Annotated[WrittenUrl, Parsed(addresses.remote_url, {"type": "string"}, reads_unknown=True)]] = []
    user: Text | None = None
    password: Secret | None = None
    heartbeat: Milliseconds | None = None
    timeout: Milliseconds | None = None
    rate: PerSecond | None = None
    tls: RemoteTlsSection | None = None
    headers: Headers = {}
    version: Text | None = None
    client_id: Name | None = None
    trust_user_id: Switch = False


class DedupSection(Section):
    short_form = "window"

    enabled: Switch = True
    window: Milliseconds = _DEDUP.window_ms
    by: Many[Annotated[str, Parsed(values.dedup_part)]] = list(_DEDUP.by)
    max_ids: Count = _DEDUP.max_ids
    conflict: Annotated[Conflict, member(*Conflict)] = _DEDUP.conflict
    compare: Annotated[Compare, member(*Compare)] = _DEDUP.compare

    @classmethod
    def expand(cls, node: Scalar | Items) -> str:
        return "enabled" if isinstance(node, Scalar) and node.text.strip().lower() in values.SWITCH else "window"


class Selection(Section):
    """Some of an exchange's messages."""

    exchange: ExchangeName | None = None
    key: Many[Annotated[WrittenPattern, Parsed(pattern_in(TopicSyntax.KEY), may_be_empty=True)]] = []
    topic: Many[Annotated[WrittenPattern, Parsed(pattern_in(TopicSyntax.TOPIC))]] = []
    subject: Many[Annotated[WrittenPattern, Parsed(pattern_in(TopicSyntax.SUBJECT))]] = []

    @property
    def patterns(self) -> list[WrittenPattern]:
        return [*self.key, *self.topic, *self.subject]


class BindSection(Selection):
    headers: Headers = {}
    match: Annotated[str, choice({"all": "all", "any": "any"})] = "all"


class ExchangeSection(Section):
    short_form = "type"
    advice = _ALWAYS_KEPT

    type: Annotated[ExchangeType, member(*ExchangeType)] | None = None
    alternate: Name | None = None
    bind: AnyNumberOf[BindSection] = []
    dedup: DedupSection | None = None


class DeadLetterSection(Section):
    exchange: ExchangeName | None = None
    key: Name | None = None


class QueueSection(Section):
    may_be_blank = True
    advice = _ALWAYS_KEPT | {
        "x-message-ttl": "did you mean `ttl`?",
        "x-max-length-bytes": "did you mean `max_bytes`?",
        "x-delivery-limit": "did you mean `max_deliveries`?",
        "x-consumer-timeout": "did you mean `ack_timeout`?",
    }

    type: Annotated[str, choice({CLASSIC: CLASSIC, QUORUM: QUORUM})] = CLASSIC
    bind: AnyNumberOf[BindSection] = []
    dead_letter: DeadLetterSection | None = None
    max_deliveries: Count | None = None
    ttl: Annotated[int, Parsed(values.duration(may_be_zero=True), {"type": "string"})] | None = None
    max_length: Count | None = None
    max_bytes: Size | None = None
    overflow: Annotated[Overflow, member(*Overflow)] = Overflow.DROP_OLDEST
    max_priority: Annotated[int, Parsed(values.whole_number(most=255))] | None = None
    single_consumer: Switch = False
    ack_timeout: Milliseconds | None = None
    dedup: DedupSection | None = None


class StreamSection(Section):
    may_be_blank = True
    advice = _ALWAYS_KEPT | {
        "ttl": "did you mean `max_age`?",
        "x-max-age": "did you mean `max_age`?",
        "x-max-length-bytes": "did you mean `max_bytes`?",
        "max_msgs": "did you mean `max_length`?",
        "subjects": "write `bind: {subject: [...]}`",
    }

    bind: AnyNumberOf[BindSection] = []
    max_age: Milliseconds | None = None
    max_length: Count | None = None
    max_bytes: Size | None = None
    overflow: Annotated[Overflow, member(Overflow.DROP_OLDEST, Overflow.REJECT)] = Overflow.DROP_OLDEST
    dedup: DedupSection | None = None


class FromSection(Selection):
    kind: ClassVar[str] = "from"

    remote: Name | None = None
    vhost: Name | None = None
    queue: Name | None = None
    stream: Name | None = None
    start: Annotated[Start, Parsed(values.start)] = Start()
    qos: Qos = 1
    destination: Text | None = None
    destination_type: _DestinationType | None = None


class ToSection(Section):
    kind: ClassVar[str] = "to"

    remote: Many[Name] = []
    partition_by: Annotated[str, Parsed(partitions.partition_by)] | None = None
    vhost: Name | None = None
    queue: Name | None = None
    exchange: ExchangeName | None = None
    key: Annotated[Template, Parsed(template_in(TopicSyntax.KEY))] | None = None
    topic: Annotated[Template, Parsed(template_in(TopicSyntax.TOPIC))] | None = None
    subject: Annotated[Template, Parsed(template_in(TopicSyntax.SUBJECT))] | None = None
    unroutable: Annotated[Unroutable, member(*Unroutable)] | None = None
    stream: Name | None = None
    qos: Qos = 1
    destination: Annotated[Address, Parsed(address_template(is_path=False))] | None = None
    destination_type: _DestinationType | None = None
    path: Annotated[Address, Parsed(address_template(is_path=True))] | None = None
    parallel: Annotated[int, Parsed(values.whole_number(most=MAX_PARALLEL))] = 1

    @property
    def template(self) -> Template | None:
        return self.key or self.topic or self.subject


class RetrySection(Section):
    first: Milliseconds | None = None
    max: Milliseconds | None = None
    attempts: Count = Retry().attempts


class BufferSection(Section):
    max_bytes: Size | None = None
    max_length: Count | None = None
    max_age: Milliseconds | None = None
    overflow: Annotated[Overflow, member(Overflow.DROP_OLDEST, Overflow.REJECT)] = Overflow.DROP_OLDEST


class LinkSection(Section):
    was: Name | None = None
    retry: RetrySection | None = None
    dedup: DedupSection | None = None
    buffer: BufferSection | None = None
    window: Annotated[int, Parsed(values.whole_number(most=MAX_WINDOW))] = DEFAULT_WINDOW
    paused: Switch = False
    rate: PerSecond | None = None


class ShovelSection(LinkSection):
    from_: FromSection | None = Field(default=None, alias="from")
    to: ToSection | None = None
    headers: Headers = {}


class FederationSection(LinkSection, Selection):
    advice = dict.fromkeys(
        ("from", "to"), "that is for a shovel; write `remote`, `direction`, and `exchange` or `queue`"
    )

    remote: Many[Name] = []
    direction: Annotated[Direction, member(*Direction)] = Direction.PULL
    queue: Name | None = None
    remote_exchange: Name | None = None
    remote_queue: Name | None = None
    max_hops: Annotated[int, Parsed(values.whole_number(most=MAX_HOPS))] | None = None


class VhostSection(Section):
    may_be_blank = True

    exchanges: Named[ExchangeSection] | None = None
    queues: Named[QueueSection] | None = None
    streams: Named[StreamSection] | None = None
    shovels: Named[ShovelSection] | None = None
    federation: Named[FederationSection] | None = None


class FileHeader(Section):
    """What belongs to one file and is not merged with others."""

    version: Count = 1
    include: AnyNumberOf[Text] = []


class RouteFile(VhostSection, FileHeader):
    may_be_blank = False

    site: Annotated[Scalar, Parsed(values.site_name)] | None = None
    listen: ListenSection | None = None
    store: StoreSection | None = None
    users: Named[UserSection] | None = None
    auth: AuthSection | None = None
    limits: LimitsSection | None = None
    remotes: Named[RemoteSection] | None = None
    vhosts: Named[VhostSection] | None = None
