"""The ends of a federated exchange at another AMQP broker, which needs no plugin for them."""

import asyncio
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, Final

from msgspec.structs import replace

from adapters.amqp.remote import topology
from adapters.amqp.remote.connection import Closed
from adapters.amqp.remote.convert import read_federation_header, received_entry, with_federation_header
from adapters.amqp.remote.destination import AmqpDestination
from adapters.amqp.remote.source import QueueSource
from adapters.amqp.remote.topology import BufferBinding
from adapters.amqp.tables import MAX_SHORT, encode_table
from adapters.link.contract import Delivery, Nack, NackReason, SourceReport
from adapters.link.control import Control, Greeting, InterestChange, InterestComplete
from broker.model.federation import (
    EVERYTHING,
    MAX_HOPS,
    TOPIC,
    InterestPath,
    InterestPaths,
    arguments_in,
    has_passed,
    narrowed,
)
from broker.model.message import FederationKind, Message
from broker.model.rabbitmq_federation import BOUND_FROM, CLUSTER
from broker.model.settings import DEFAULT_VHOST, Federating
from broker.model.topic_syntax import LITERAL, ONE, REST
from broker.model.topics import TopicTrie, covers, steps_of

# Each costs the broker a request at every connection. Past this, a few wide ones take their place.
MAX_BINDINGS: Final = 10_000
_MOST_RESTS: Final = 2  # more make RabbitMQ's matching slow
_SNAPSHOT_REASON: Final = "unroutable: the broker keeps no retained values to bring up to date"


class BindingMirror:
    """This site's interest in an exchange, as the AMQP bindings that say it.

    `inherited` are the bindings from before. They hold until they are told of again, or all has been told.
    """

    def __init__(
        self, site: str, exchange: str, options: Federating, is_direct: bool, inherited: set[BufferBinding]
    ) -> None:
        self._exchange = exchange
        self._options = options
        self._is_direct = is_direct
        self._inherited = inherited
        self._told: dict[bytes, set[BufferBinding]] = {}
        self._unbindable: set[bytes] = set()
        self._everything = self._bindings(EVERYTHING, (InterestPath((site,)),))

    @property
    def warning(self) -> str:
        if not self._unbindable:
            return ""
        return (
            f"{self._exchange!r} is a direct exchange, where a wildcard, fanout or headers binding cannot be mirrored:"
            " list its keys under `key`"
        )

    def bindings(self) -> set[BufferBinding]:
        bindings = self._inherited.union(*self._told.values())
        return self._everything if len(bindings) > MAX_BINDINGS and not self._is_direct else bindings

    def take(self, interest: InterestChange) -> None:
        if interest.is_first:
            self._inherited, self._told, self._unbindable = set(self.bindings()), {}, set()
        for selector, paths in interest.changes.items():
            self._told.pop(selector, None)
            self._unbindable.discard(selector)
            if not paths:
                continue
            self._told[selector] = self._bindings(selector, paths)
            self._inherited -= self._told[selector]
            if self._is_direct and any(map(_has_wildcard, self._patterns(selector))):
                self._unbindable.add(selector)

    def end_grace(self) -> None:
        self._inherited = set()

    def _bindings(self, selector: bytes, paths: InterestPaths) -> set[BufferBinding]:
        by_headers = EVERYTHING if selector.startswith(TOPIC) else selector
        tables = [_table(by_headers, path, self._options.max_hops or MAX_HOPS) for path in paths]
        patterns = [part for part in self._patterns(selector) if not (self._is_direct and _has_wildcard(part))]
        return {BufferBinding(self._exchange, _as_key(pattern), table) for pattern in patterns for table in tables}

    def _patterns(self, selector: bytes) -> Iterator[bytes]:
        """A headers exchange ignores the key, and the other types ignore the arguments."""
        wanted = selector if selector.startswith(TOPIC) else EVERYTHING
        yield from (part[1:] for part in narrowed(wanted, self._options.patterns))
        if self._is_direct:
            yield from (key for key in self._options.patterns if covers(steps_of(wanted[1:]), steps_of(key)))


@lru_cache(maxsize=256)
def _table(selector: bytes, path: InterestPath, max_hops: int) -> bytes:
    """By `x-bound-from`, the plugin there passes a binding on to its own upstreams, but not back along its path."""
    hops = min(path.reach, max_hops)
    bound_from = [{CLUSTER: site, "vhost": DEFAULT_VHOST, "hops": hops} for site in path.sites]
    return encode_table({**_without_x(arguments_in(selector) or {}), BOUND_FROM: bound_from})


def _has_wildcard(pattern: bytes) -> bool:
    return not {ONE, REST}.isdisjoint(steps_of(pattern))


def _as_key(pattern: bytes) -> bytes:
    """AMQP cannot make a wildcard stand for itself. That, and what else is not fit to send, is widened."""
    steps = steps_of(pattern)
    if steps.count(REST) > _MOST_RESTS:
        steps = steps[: steps.index(REST) + 1]
    key = b".".join([step[1:] if step in (LITERAL + ONE, LITERAL + REST) else step for step in steps])
    return key if len(key) <= MAX_SHORT and key.decode(errors="ignore").encode() == key else REST


def _without_x(arguments: dict[str, Any]) -> dict[str, Any]:
    """A mode that compares `x-` headers would also compare our `x-bound-from`, so those conditions are left out."""
    kept = {name: value for name, value in arguments.items() if not name.startswith("x-")}
    mode = arguments.get("x-match", "all")
    if mode == "any-with-x" and len(kept) + 1 < len(arguments):
        return {}
    return {**kept, "x-match": "any" if mode in ("any", "any-with-x") else "all"} if kept else {}


class FederatedExchangeSource(QueueSource):
    """Takes from an exchange there, and keeps this site's interest as the bindings of its buffer."""

    _options: Federating
    _mirror: BindingMirror
    _patterns: TopicTrie[bytes]
    _changed: asyncio.Event
    _entry: bytes

    def receive_control(self, control: Control) -> None:
        if isinstance(control, InterestChange):
            self._mirror.take(control)
        elif isinstance(control, InterestComplete):
            self._mirror.end_grace()
        self._changed.set()

    def report(self) -> SourceReport:
        report = super().report()
        return replace(report, trouble=report.trouble or self._mirror.warning)

    async def _bind(self, buffer: topology.Buffer, exchange: str) -> str:
        connection, url = self.connection, self.connection.url
        self._options = self._spec.federating or Federating()
        self._patterns, self._changed = TopicTrie(), asyncio.Event()
        for pattern in self._options.patterns:
            self._patterns.add(pattern, pattern)
        self._entry = received_entry(str(url), connection.cluster, url.vhost, exchange)
        is_direct = await topology.is_direct(connection, exchange)
        self._mirror = BindingMirror(self._state.local_site.site, exchange, self._options, is_direct, buffer.known())
        buffer.wanted = set(self._mirror.bindings())
        self.in_background(self._follow_interest(buffer))
        return ""

    async def _follow_interest(self, buffer: topology.Buffer) -> None:
        while await self._changed.wait():
            self._changed.clear()
            try:
                await buffer.set_bindings(self._mirror.bindings())
            except Closed as refusal:  # the poll tries again
                self._trouble = str(refusal)

    def _hand_over(self, deliveries: list[Delivery]) -> None:
        passing: list[Delivery] = []
        stopped: list[int] = []
        for delivery in deliveries:
            message = delivery.message
            read_federation_header(message, self._entry)
            if cause := self._reason_to_drop(message):
                self._state.local_site.drops.count(cause)
                stopped.append(delivery.serial)
                continue
            header = message.federation_header
            if not message.id and header is not None and not header.store:  # no serial names it
                message.minted = b"%b-%x" % (self._state.local_site.site.encode(), delivery.serial)
            passing.append(delivery)
        if passing:
            super()._hand_over(passing)
        self.settle(stopped)

    def _reason_to_drop(self, message: Message) -> str:
        options, header = self._options, message.federation_header
        if has_passed(message, self._state.local_site.site):
            return "echo"
        if header is not None and options.max_hops is not None and header.hops >= options.max_hops:
            return "max_hops"
        if options.patterns and not any(map(self._patterns.match, (message.key, *message.more_keys))):
            return "outside the pattern"
        return ""


class FederatedExchangeDestination(AmqpDestination):
    """Publishes to an exchange there. Its bindings cannot be seen, so it asks for all that the link lets through."""

    def receive_control(self, control: Control) -> None:
        if isinstance(control, Greeting) and self.is_open:
            only_replies = (self._spec.federating or Federating()).only_replies
            paths = (InterestPath((self.connection.site,)),)
            self._listener.send_control(InterestChange({} if only_replies else {EVERYTHING: paths}, True))
            self._listener.send_control(InterestComplete())

    def send(self, deliveries: list[Delivery]) -> None:
        snapshots = [delivery.serial for delivery in deliveries if _kind(delivery.message) is FederationKind.SNAPSHOT]
        super().send([delivery for delivery in deliveries if _kind(delivery.message) is not FederationKind.SNAPSHOT])
        self._answer([], [Nack(serial, NackReason.UNROUTABLE, _SNAPSHOT_REASON) for serial in snapshots])

    def _outgoing(self, message: Message) -> tuple[bytes, bytes, bytes]:
        key, message_id, properties = super()._outgoing(message)
        if _kind(message) is not FederationKind.REPLY:
            properties = with_federation_header(message, properties)
        return key, message_id, properties


def _kind(message: Message) -> FederationKind:
    return FederationKind.PUBLISH if message.federation_header is None else message.federation_header.kind
