"""Every key of the route file, with its type, default and description. One with an unusable value has its default.

Those under `auth` and `store` are in files of their own, and those of one kind of remote in its descriptor.
"""

from typing import Annotated, Any

from adapters.link.descriptor import RemoteKind
from adapters.link.specs import MAX_WINDOW, USUAL_PRIORITY, Remote
from broker.model.federation import MAX_HOPS
from broker.model.settings import (
    CLASSIC,
    QUORUM,
    Compare,
    Conflict,
    DedupSettings,
    ExchangeType,
    KeepDelivered,
    Limits,
    Overflow,
)
from broker.model.stream_settings import Start
from broker.model.topic_syntax import TopicSyntax
from gateway.routes import units
from gateway.routes.model import (
    DEFAULT_PORTS,
    DEFAULT_SITE,
    DEFAULT_WINDOW,
    Direction,
    Protocol,
    Retry,
    Role,
    Serve,
    Template,
    Unroutable,
)
from gateway.routes.schema import addresses, values
from gateway.routes.schema.addresses import WrittenUrl
from gateway.routes.schema.auth import AuthSection, Hash, ListenerTlsSection, RemoteTlsSection
from gateway.routes.schema.fields import AnyNumberOf, Many, Named, Parsed, Section, describe
from gateway.routes.schema.kind_keys import KindSection
from gateway.routes.schema.store import StoreSection
from gateway.routes.schema.values import (
    Count,
    ExchangeName,
    Headers,
    Milliseconds,
    Name,
    PerSecond,
    Secret,
    Size,
    Switch,
    Text,
    WrittenPattern,
    choice,
    member,
    pattern_in,
    template_in,
)
from gateway.routes.yaml.tree import Scalar, YamlList

_DEDUP = DedupSettings()
_KEPT = KeepDelivered()
_LIMITS = Limits()
_REMOTE = Remote("", ())
_RETRY = Retry()
_NO_BOUND = "No bound"
_ALWAYS_KEPT = dict.fromkeys(
    ("durable", "auto_delete", "exclusive", "expires", "x-expires"),
    "leave it out, since what the file declares is durable and never deletes itself",
)


_Address = Annotated[tuple[str, int], Parsed(addresses.listener_address)]
_DropOrReject = Annotated[Overflow, member(Overflow.DROP_OLDEST, Overflow.REJECT)]
_KeyPattern = Annotated[WrittenPattern, Parsed(pattern_in(TopicSyntax.KEY))]
_BindingKey = Annotated[WrittenPattern, Parsed(pattern_in(TopicSyntax.KEY), may_be_empty=True)]
_TopicPattern = Annotated[WrittenPattern, Parsed(pattern_in(TopicSyntax.TOPIC))]
_SubjectPattern = Annotated[WrittenPattern, Parsed(pattern_in(TopicSyntax.SUBJECT))]
_KEYS = "[Patterns](route-file.md#patterns) with `.` between levels, `*` for one level and `#` for any number."
_TOPICS = "In place of `key`: patterns with `/` between levels, `+` for one level and `#` for the rest."
_SUBJECTS = "In place of `key`: patterns with `.` between levels, `*` for one level and `>` for one or more."
_DROPS_REPEATS = "[Drops repeats](route-file.md#dedup) among all that enters: a window, `on`, `off` or a mapping."
_USER_ID = (
    "keep their [`user_id` and stamps](access.md#senders-across-links). Otherwise the name arrives as `x-user-id`."
)
_A_RATE = "such as `500/s` or `64KiB/s`"


class ListenerSection(Section):
    short_form = "address"

    address: _Address | None = describe(
        "A port (on loopback) or `host:port`.",
        otherwise="[The protocol's port](protocols.md#what-each-supports), plain or TLS, on loopback",
    )
    vhost: Name | None = describe("The vhost of clients that name none.", otherwise="`/`")
    serve: AnyNumberOf[Annotated[Serve, member(*Serve)]] | None = describe(
        "For `http`: any of `clients`, `links` and `admin`.", otherwise="All on loopback, else `clients` and `links`"
    )
    origins: Many[Annotated[str, Parsed(addresses.web_origin, {"type": "string"})]] = describe(
        "For `http`: the web pages that may use it, each as `scheme://host[:port]`. There is no wildcard, since any "
        "page could then act on an open site.",
        [],
        otherwise="Its own origin",
    )
    tls: ListenerTlsSection | None = describe(
        "Serves TLS, with [`cert`, `key`, `ca` and `verify_client`](security.md#tls).", otherwise="None"
    )
    advertise: _Address | None = describe(
        "For `stream`: the `host:port` that clients are [told to dial](stream-protocol.md#the-advertised-address).",
        otherwise="The one that they reached",
    )


def _listeners(protocol: Protocol, served: str) -> Any:
    forms = "a port (on loopback), `host:port`, a mapping or a list"
    return describe(f"Listeners for {served}: {forms}. The usual port is {DEFAULT_PORTS[protocol][0]}.", [])


class ListenSection(Section):
    """Has a field for each `Protocol`."""

    amqp: Many[ListenerSection] = _listeners(Protocol.AMQP, "AMQP")
    mqtt: Many[ListenerSection] = _listeners(Protocol.MQTT, "MQTT")
    stomp: Many[ListenerSection] = _listeners(Protocol.STOMP, "STOMP")
    nats: Many[ListenerSection] = _listeners(Protocol.NATS, "NATS")
    http: Many[ListenerSection] = _listeners(Protocol.HTTP, "HTTP, WebSockets, other sites and the dashboard")
    stream: Many[ListenerSection] = _listeners(Protocol.STREAM, "RabbitMQ's stream protocol, which is off unless named")


class PatternsSection(Section):
    """What a user may publish or subscribe to."""

    key: AnyNumberOf[_KeyPattern] = describe(_KEYS, [])
    topic: AnyNumberOf[_TopicPattern] = describe(_TOPICS, [])
    subject: AnyNumberOf[_SubjectPattern] = describe(_SUBJECTS, [])

    @property
    def patterns(self) -> list[WrittenPattern]:
        return [*self.key, *self.topic, *self.subject]

    @classmethod
    def expand(cls, node: Scalar | YamlList) -> str | None:
        """An empty list needs no syntax."""
        return "key" if isinstance(node, YamlList) and not node.items else None


class UserRateSection(Section):
    short_form = "both"

    both: PerSecond | None = describe("One rate for publishing, and the same for delivery.")
    publish: PerSecond | None = describe(f"The most that it publishes, {_A_RATE}.")
    deliver: PerSecond | None = describe(f"The most that it is given, {_A_RATE}.")


class UserSection(Section):
    may_be_blank = True
    holds_secrets = True

    password: Secret | None = describe(
        "The password, best as `${VARIABLE}`.", otherwise="This or a hash is required, unless `auth` uses the user"
    )
    role: Annotated[Role, member(*Role)] | None = describe(
        "An `admin` operates the site, and a `monitor` may only look.", otherwise="None"
    )
    vhosts: AnyNumberOf[Name] | None = describe(
        "The vhosts that it may use. If given, they also [limit an admin](access.md#admins).", otherwise="`/`"
    )
    sites: AnyNumberOf[Name] = describe(
        "Globs for the sites that may link in as this user, besides the one of its own name.", [], otherwise="None"
    )
    password_hash: Many[Hash] = describe(
        "In place of `password`: a [hash](logins.md#passwords-and-hashes) from `crossdock hash-password`, RabbitMQ or "
        "Mosquitto, or a list while rotating.",
        [],
    )
    configure: AnyNumberOf[ExchangeName] = describe(
        "Globs for the exchanges, queues and streams that it may declare and delete.", []
    )
    write: AnyNumberOf[ExchangeName] = describe(
        "Globs for the exchanges, queues and streams that it may publish to.", []
    )
    read_: AnyNumberOf[ExchangeName] = describe(
        "Globs for the exchanges, queues and streams that it may subscribe to and consume from.", [], alias="read"
    )
    publish: PatternsSection | None = describe(
        "[Patterns](route-file.md#patterns) of the topics that it may publish to. They may hold `{user}` and "
        "`{client}`."
    )
    subscribe: PatternsSection | None = describe(
        "Patterns of the topics that it may subscribe to. They may hold `{user}` and `{client}`."
    )
    rate: UserRateSection | None = describe(
        "Slows the user to one rate for `both` directions, or to `publish` and `deliver`.", otherwise=_NO_BOUND
    )
    stamp: Switch = describe("Marks each message with its verified sender.", False)
    certificate: Switch = describe(
        "Lets a [certificate](logins.md#certificates) stand for this user, although it has a password or a role.", False
    )
    trust_user_id: Switch = describe(f"For a linked site: its messages {_USER_ID}", False)


class LimitsSection(Section):
    message_size: Annotated[int, values.size(most=512 << 20)] | None = describe(
        "The largest message, at most 512MiB.",
        otherwise="16MiB, or [less with little `memory`](memory.md#large-messages)",
    )
    memory: Annotated[int, values.size(least=128 << 20)] = describe(
        "The most [memory](memory.md) that the process takes, at least 128MiB.", _LIMITS.memory
    )
    disk_free: Annotated[int, values.size(least=0)] = describe("The disk space to leave free.", _LIMITS.disk_free)
    buffer: Size | None = describe(
        "The bytes in each buffer held for another site, and in each MQTT session's backlog.", otherwise=_NO_BOUND
    )
    connections: Count | None = describe(
        "The most logged-in connections, linked sites and HTTP requests under way, except admin routes and probes.",
        otherwise=_NO_BOUND,
    )
    mqtt_sessions: Count = describe(
        "The most stored MQTT sessions in each vhost. Further ones are refused.", _LIMITS.mqtt_sessions
    )
    trace: Annotated[int, values.size(least=128 << 10)] | None = describe(
        "The part of `memory` for the [record of recent messages](trace.md).",
        otherwise="A 64th of `memory`, up to 8MiB",
    )


class RemoteSection(KindSection):
    role = "remote"
    short_form = "url"
    holds_secrets = True
    required = ("url",)

    url: Many[Annotated[WrittenUrl, Parsed(addresses.remote_url, {"type": "string"}, reads_unknown=True)]] = describe(
        "`scheme://user:password@host:port/path`, or several with the same protocol and vhost to try in turn.", []
    )
    user: Text | None = describe("The login name, if it is not in the URL.")
    password: Secret | None = describe("The password, if it is not in the URL.")
    heartbeat: Milliseconds = describe("The time between heartbeats.", round(_REMOTE.heartbeat * 1000))
    timeout: Milliseconds = describe("How long to wait for the remote.", round(_REMOTE.timeout * 1000))
    rate: PerSecond | None = describe(
        f"The most that its shovels move together, in both directions, {_A_RATE}. It does not limit what MQTT or core "
        "NATS send to this site.",
        otherwise=_NO_BOUND,
    )
    tls: RemoteTlsSection | None = describe(
        "PEM files: the remote's `ca`, and our own `cert` and `key`.", otherwise="The system's authorities"
    )
    trust_user_id: Switch = describe(f"Messages from it {_USER_ID}", False)


class DedupSection(Section):
    short_form = "window"

    enabled: Switch = describe("The long form of `on` and `off`.", True, otherwise="`on`")
    window: Milliseconds = describe("How long an id is remembered.", _DEDUP.window_ms)
    by: Many[Annotated[str, values.dedup_part]] = describe(
        "What identifies a message: any of `id`, `key`, `site` and `header:NAME`.", list(_DEDUP.by)
    )
    max_ids: Count | None = describe("The most ids remembered. The oldest go first.", otherwise=_NO_BOUND)
    conflict: Annotated[Conflict, member(*Conflict)] = describe(
        "For a known id with other content, or from another site: `park`, `drop` or `pass`.", _DEDUP.conflict
    )
    compare: Annotated[Compare, member(*Compare)] = describe(
        "What must be equal for a known id to be a repeat: the `message`, with its publisher's headers, or only the "
        "`body`.",
        _DEDUP.compare,
    )

    @classmethod
    def expand(cls, node: Scalar | YamlList) -> str:
        return "enabled" if isinstance(node, Scalar) and node.text.strip().lower() in values.SWITCH else "window"


class SelectionSection(Section):
    """Some of an exchange's messages."""

    exchange: ExchangeName | None = describe(
        "The exchange whose messages are taken.", otherwise="With a pattern, `amq.topic`"
    )
    key: Many[_BindingKey] = describe(_KEYS, [], otherwise="Every key")
    topic: Many[_TopicPattern] = describe(_TOPICS, [])
    subject: Many[_SubjectPattern] = describe(_SUBJECTS, [])

    @property
    def patterns(self) -> list[WrittenPattern]:
        return [*self.key, *self.topic, *self.subject]


class BindSection(SelectionSection):
    key: Many[_BindingKey] = describe(_KEYS, [], otherwise="`#` on a topic exchange, the empty key on a direct one")
    headers: Headers = describe("For a headers exchange: names, and the text that each must hold.", {})
    match: Annotated[str, choice({"all": "all", "any": "any"})] = describe(
        "Whether `all` or `any` of `headers` must match.", "all"
    )


class ExchangeSection(Section):
    short_form = "type"
    advice = _ALWAYS_KEPT

    type: Annotated[ExchangeType, member(*ExchangeType)] | None = describe(
        "How its bindings match: `direct`, `topic`, `fanout` or `headers`.", otherwise="Required, unless it is built in"
    )
    alternate: Name | None = describe("The exchange for messages that match no binding.")
    bind: AnyNumberOf[BindSection] = describe(
        "[Bindings](route-file.md#bind) that bring messages from other exchanges.", []
    )
    dedup: DedupSection | None = describe(_DROPS_REPEATS, otherwise="Off")


class DeadLetterSection(Section):
    exchange: ExchangeName | None = describe('Where dead letters are published. With `""`, `key` names a queue.')
    key: Name | None = describe("Their key.", otherwise="Each keeps its own")


class QueueSection(Section):
    may_be_blank = True
    advice = _ALWAYS_KEPT | {
        "x-message-ttl": "did you mean `ttl`?",
        "x-max-length-bytes": "did you mean `max_bytes`?",
        "x-delivery-limit": "did you mean `max_deliveries`?",
        "x-consumer-timeout": "did you mean `ack_timeout`?",
    }

    type: Annotated[str, choice({CLASSIC: CLASSIC, QUORUM: QUORUM})] = describe(
        "`classic`, or `quorum`, which stores transient messages too. It has no delivery limit of its own.", CLASSIC
    )
    bind: AnyNumberOf[BindSection] = describe("[Bindings](route-file.md#bind) that fill the queue.", [])
    dead_letter: DeadLetterSection | None = describe(
        '`{exchange, key}` for rejected and expired messages. With `exchange: ""`, `key` names a queue. A dead letter '
        "whose target is full or missing [waits for it](amqp.md#dead-letters).",
        otherwise="None",
    )
    max_deliveries: Count | None = describe(
        "Deliveries after which a returned message is dead-lettered.", otherwise=_NO_BOUND
    )
    ttl: Annotated[int, values.duration(may_be_zero=True)] | None = describe(
        "How long a message may wait.", otherwise=_NO_BOUND
    )
    max_length: Count | None = describe("The most messages that wait.", otherwise=_NO_BOUND)
    max_bytes: Size | None = describe("The most bytes of bodies that wait.", otherwise=_NO_BOUND)
    overflow: Annotated[Overflow, member(*Overflow)] = describe(
        "What happens at a bound: `drop-oldest`, `reject` or `reject-and-dead-letter`.", Overflow.DROP_OLDEST
    )
    max_priority: Annotated[int, values.whole_number(most=255)] | None = describe(
        "The highest priority, from 1 to 255.", otherwise="No priorities"
    )
    single_consumer: Switch = describe("Delivers to one consumer at a time. Such a queue cannot be federated.", False)
    ack_timeout: Milliseconds | None = describe(
        "How long a consumer may hold a message without acknowledging it.", otherwise="30m over AMQP and STOMP"
    )
    dedup: DedupSection | None = describe(_DROPS_REPEATS, otherwise="Off")


class StreamSection(Section):
    may_be_blank = True
    advice = _ALWAYS_KEPT | {
        "ttl": "did you mean `max_age`?",
        "x-max-age": "did you mean `max_age`?",
        "x-max-length-bytes": "did you mean `max_bytes`?",
        "max_msgs": "did you mean `max_length`?",
        "subjects": "write `bind: {subject: [...]}`",
    }

    bind: AnyNumberOf[BindSection] = describe("[Bindings](route-file.md#bind) that fill the stream.", [])
    max_age: Milliseconds | None = describe("How long a message is kept.", otherwise=_NO_BOUND)
    max_length: Count | None = describe("The most messages kept.", otherwise=_NO_BOUND)
    max_bytes: Size | None = describe("The most bytes kept.", otherwise=_NO_BOUND)
    overflow: _DropOrReject = describe(
        "What happens at `max_length` or `max_bytes`: `drop-oldest` or `reject`.", Overflow.DROP_OLDEST
    )
    dedup: DedupSection | None = describe(_DROPS_REPEATS, otherwise="Off")


class FromSection(SelectionSection, KindSection):
    role = "from"

    remote: Name | None = describe("A name under `remotes`.", otherwise="This site")
    vhost: Name | None = describe("At this site: another vhost.", otherwise="The shovel's")
    queue: Name | None = describe("Moves this queue's messages.")
    stream: Name | None = describe("Copies this stream's messages.")
    start: Annotated[Start, Parsed(values.start)] = describe(
        "[Where in the stream](streams.md#where-a-reader-starts) a new link begins: `first`, `last`, `next`, a "
        "sequence number, a time or a duration.",
        Start(),
        otherwise="`next`",
    )

    @classmethod
    def keys_at(cls, kind: RemoteKind) -> list[str]:
        """Those that it takes at this kind of remote, beside `remote`."""
        return [*kind.source_keys, *kind.source_options.declared()]


class ToSection(KindSection):
    role = "to"

    remote: Many[Name] = describe(
        "A name under `remotes`, or a list of them with `partition_by`.", [], otherwise="This site"
    )
    partition_by: Annotated[str, values.partition_by] | None = describe(
        "[What decides the remote](partitioning.md): `key`, `id`, `header:NAME`, or what a wildcard matched, "
        'as `"{1}"`.'
    )
    vhost: Name | None = describe("At this site: another vhost.", otherwise="The shovel's")
    queue: Name | None = describe("Delivers into this queue.")
    exchange: ExchangeName | None = describe("Publishes to this exchange.", otherwise="With a template, `amq.topic`")
    key: Annotated[Template, Parsed(template_in(TopicSyntax.KEY))] | None = describe(
        "The new key, as a [template](route-file.md#templates). It may hold `{key}`, `{site}`, and `{1}`, `{2}`... for "
        "what the source's wildcards matched.",
        otherwise="`{key}`",
    )
    topic: Annotated[Template, Parsed(template_in(TopicSyntax.TOPIC))] | None = describe(
        "In place of `key`: such a template with `/` between levels."
    )
    subject: Annotated[Template, Parsed(template_in(TopicSyntax.SUBJECT))] | None = describe(
        "In place of `key`: such a template for a NATS subject."
    )
    unroutable: Annotated[Unroutable, member(*Unroutable)] | None = describe(
        "For a message that no binding takes: `park`, `drop` or `wait`. At NATS it needs a `stream`.",
        otherwise="`park`, but `drop` for `amq.topic` and MQTT",
    )
    stream: Name | None = describe("Appends to this stream.")

    @property
    def template(self) -> Template | None:
        return self.key or self.topic or self.subject

    @classmethod
    def keys_at(cls, kind: RemoteKind) -> list[str]:
        """Those that it takes at this kind of remote, beside `remote`. What says where a message goes comes first."""
        keys = [*kind.destination_keys, *kind.destination_options.declared()]
        return sorted(keys, key=lambda name: name == "unroutable")


class RetrySection(Section):
    first: Milliseconds | None = describe(
        "The first pause after a failure.", otherwise=units.duration(round(_RETRY.first * 1000))
    )
    max: Milliseconds | None = describe("The longest pause.", otherwise=units.duration(round(_RETRY.max * 1000)))
    attempts: Count = describe("Tries of a suspect message before it is parked.", _RETRY.attempts)


class BufferSection(Section):
    max_bytes: Size | None = describe("The most bytes of bodies that wait.", otherwise=_NO_BOUND)
    max_length: Count | None = describe("The most messages that wait.", otherwise=_NO_BOUND)
    max_age: Milliseconds | None = describe("How long a message may wait.", otherwise=_NO_BOUND)
    overflow: _DropOrReject = describe("What happens at a bound: `drop-oldest` or `reject`.", Overflow.DROP_OLDEST)


class KeepDeliveredSection(Section):
    enabled: Switch = describe("The long form of `on` and `off`.", True, otherwise="`on`")
    max_age: Milliseconds = describe("How long a delivered message is kept.", _KEPT.max_age_ms)
    max_bytes: Size = describe("The most bytes kept.", _KEPT.max_bytes)

    @classmethod
    def expand(cls, node: Scalar | YamlList) -> str | None:
        return "enabled" if isinstance(node, Scalar) and node.text.strip().lower() in values.SWITCH else None


class LinkSection(Section):
    """What shovels and federation have in common."""

    was: Name | None = describe(
        "The link's [former name](reload.md#renaming-a-link). It takes over what waits under that name, and the ids "
        "and counts."
    )
    retry: RetrySection | None = describe("How the link tries again.")
    dedup: DedupSection | None = describe(
        "[Passes each id once](route-file.md#dedup): a window, `on`, `off` or a mapping.", otherwise="On"
    )
    buffer: BufferSection | None = describe(
        "Bounds on what waits for a link from an exchange, MQTT or core NATS.", otherwise=_NO_BOUND
    )
    window: Annotated[int, values.whole_number(most=MAX_WINDOW)] = describe(
        f"Messages in flight, at most {MAX_WINDOW}.", DEFAULT_WINDOW
    )
    priority: Annotated[int, values.whole_number(least=0, most=9)] = describe(
        "For a link with another site: 0 to 9. On one remote, a higher number goes first.", USUAL_PRIORITY
    )
    keep_delivered: KeepDeliveredSection | None = describe(
        "For a link with another site: what the sender keeps after delivery, to refill a site that was restored. "
        "`{max_age, max_bytes}` or `off`.",
        otherwise=f"{units.duration(_KEPT.max_age_ms)}, {units.exact_size(_KEPT.max_bytes)}",
    )
    paused: Switch = describe("Moves nothing while `true`.", False)
    rate: PerSecond | None = describe(f"The most that it moves, {_A_RATE}.", otherwise=_NO_BOUND)


class ShovelSection(LinkSection):
    required = ("from", "to")

    from_: FromSection | None = describe("[Where messages come from](route-file.md#the-two-ends).", alias="from")
    to: ToSection | None = describe("Where they go.")
    headers: Headers = describe("Headers to set on each message.", {})


class FederationSection(LinkSection, SelectionSection):
    required = ("remote",)
    advice = dict.fromkeys(
        ("from", "to"), "that is for a shovel; write `remote`, `direction`, and `exchange` or `queue`"
    )

    remote: Many[Name] = describe(
        "A [remote that can federate](route-file.md#remotes). With a list, each has a link named `NAME.REMOTE`.", []
    )
    direction: Annotated[Direction, member(*Direction)] = describe(
        "Which way messages cross: `pull`, `push` or `both`.", Direction.PULL
    )
    exchange: ExchangeName | None = describe("The exchange that is federated.", otherwise="With a pattern, `amq.topic`")
    queue: Name | None = describe("In place of `exchange`: the queue whose work is shared.")
    remote_exchange: Name | None = describe("The exchange's name at the remote.", otherwise="The same")
    remote_queue: Name | None = describe("The queue's name at the remote.", otherwise="The same")
    max_hops: Annotated[int, values.whole_number(most=MAX_HOPS)] | None = describe(
        f"For an exchange: only messages that have crossed fewer links cross this one. From 1 to {MAX_HOPS}.",
        otherwise=_NO_BOUND,
    )


class VhostSection(Section):
    may_be_blank = True

    exchanges: Named[ExchangeSection] | None = describe("Exchanges by name: each a type or a mapping.")
    queues: Named[QueueSection] | None = describe("Durable queues by name.")
    streams: Named[StreamSection] | None = describe("Streams by name. Reading one does not remove its messages.")
    shovels: Named[ShovelSection] | None = describe(
        "Links by name that move or copy messages from one place to another."
    )
    federation: Named[FederationSection] | None = describe(
        "Links by name that join an exchange or a queue with its counterpart at a remote."
    )


class FileHeader(Section):
    """What belongs to one file and is not merged with others."""

    version: Count = describe("The file's format.", 1)
    include: AnyNumberOf[Text] = describe(
        "Paths or globs (which skip hidden files) of more files, which are merged section by section. A name may be "
        "declared in only one.",
        [],
    )


class RouteFile(VhostSection, FileHeader):
    may_be_blank = False

    site: Annotated[Scalar, values.site_name] | None = describe(
        "This site's name, of ASCII letters, digits, `-` and `_`. Required with a `crossdock` remote.",
        otherwise=f"`{DEFAULT_SITE}`",
    )
    listen: ListenSection | None = describe(
        "Listeners by protocol: `amqp`, `mqtt`, `stomp`, `nats`, `http` and `stream`. Only those named are served.",
        otherwise="All but `stream`",
    )
    store: StoreSection | None = describe(
        "Where messages are kept: a folder, `memory`, a `postgresql://` URL or [a mapping](route-file.md#store).",
        otherwise="`data/SITE`",
    )
    users: Named[UserSection] | None = describe(
        "Logins by name.", otherwise="Without `auth` too, an open site, which serves loopback only"
    )
    auth: AuthSection | None = describe(
        "[Ways to log in](logins.md) other than by a password in this file: `anonymous`, `certificate`, `ldap` and "
        "`oauth2`.",
        otherwise="None",
    )
    limits: LimitsSection | None = describe("Bounds on the process.")
    remotes: Named[RemoteSection] | None = describe(
        "Other sites, brokers and webhooks by name: each a URL, a list of URLs or a mapping."
    )
    vhosts: Named[VhostSection] | None = describe(
        "Further vhosts by name, each with its own `exchanges`, `queues`, `streams`, `shovels` and `federation`. Those "
        "at the top level belong to `/`."
    )
