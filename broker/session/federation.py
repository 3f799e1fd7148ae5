"""What a federated link may do at this site. A `LinkSession` hands these out."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Final, Protocol

from msgspec.structs import replace

from broker.access.acl import EVERY_KEY, within
from broker.access.authorizer import Authorizer
from broker.federation.interest import Audience
from broker.federation.outbound import Downstream, FederatedExchange
from broker.model.errors import Reason, Refused
from broker.model.federation import MAX_PATHS, TOPIC, Changes, has_passed
from broker.model.identity import Right
from broker.model.message import FederationHeader, FederationKind, Message
from broker.model.settings import TOPIC_EXCHANGE
from broker.model.topic_syntax import REST
from broker.routing import retained_comparison
from broker.routing.exchange import Exchange
from broker.routing.federate import Arrival
from broker.routing.publish import ROUTED, PublishResult
from broker.routing.retained_comparison import Offer, Receiver
from broker.routing.retained_copies import wait_for_room
from broker.routing.retained_search import KeyCheck
from broker.routing.vhost import Vhost
from broker.runtime import trace_log
from broker.runtime.context import Context

MAX_CLOCK: Final = 1 << 62  # a stored version has 64 bits, and each later value adds to it
UNKNOWN_REASON: Final = "it is older than what this site remembers of those that came by other paths"


class Departures:
    """The sending end of a federated link: what the other site has interest in, and the retained values it lacks."""

    def __init__(self, context: Context, vhost: Vhost, downstream: Downstream, may_hear: KeyCheck) -> None:
        self._context = context
        self._vhost = vhost
        self._downstream = downstream
        self._may_hear = may_hear

    @property
    def has_retained(self) -> bool:
        downstream = self._downstream.record
        return (
            downstream.exchange == TOPIC_EXCHANGE
            and not downstream.options.only_replies
            and self._vhost.retained.has_any()
        )

    def set_peer(self, site: str) -> None:
        if site != self._downstream.record.peer:
            self._downstream.record.peer = site
            self._downstream.federated.save(self._downstream)

    def set_interest(self, changes: Changes) -> None:
        self._downstream.federated.set_interest(self._downstream, changes)

    def wanted(self) -> Changes:
        return dict(self._downstream.selectors)

    def has_missed_retained(self) -> bool:
        """Since this was last asked."""
        missed, self._downstream.lacks_retained = self._downstream.lacks_retained, False
        return missed

    def send_newer_retained(self, receiver: Receiver) -> "asyncio.Task[None]":
        """Cancel the task when the receiver will not answer."""
        return self._context.spawn(self._compare(receiver))

    async def _compare(self, receiver: Receiver) -> None:
        if self.has_retained:
            patterns = self._downstream.record.options.patterns or (REST,)
            await retained_comparison.compare(self._vhost.retained, patterns, self._may_hear, receiver, self._send)

    async def _send(self, values: list[Message]) -> None:
        vhost, downstream, state = self._vhost, self._downstream, self._context.journal.state
        buffer, options = vhost.queues.get(downstream.name), downstream.record.options
        if buffer is None or buffer.settings.max_length == 0:
            return
        max_bytes = buffer.settings.max_bytes
        for message in values:
            federation_header = replace(
                message.federation_header or FederationHeader(state.store_id, state.last_serial + 1),
                kind=FederationKind.SNAPSHOT,
            )
            # These are the hops by which it first arrived, so it may not reach as far as a shorter path would take it.
            if options.max_hops is not None and federation_header.hops >= options.max_hops:
                continue
            if max_bytes is not None and len(message.body) > max_bytes:  # it would be dropped and tried for ever
                continue
            # A new attempt, or the link's dedup would keep it from a site that has lost it.
            copy = replace(message, federation_header=federation_header, attempt=state.last_serial + 1)
            if vhost.pipeline.enqueue(buffer, copy, True, True, 0) is PublishResult.REFUSED:
                downstream.lacks_retained = True
        await wait_for_room(self._context, buffer)


class Gate(Protocol):
    """The link's session, which checks what arrives."""

    def let_in_linked(self, reply_buffer: str, message: Message) -> Exchange: ...
    def publish_batch(
        self, messages: list[Message], which: range, queue: str | None, needs_route: bool
    ) -> list[PublishResult]: ...


class Arrivals:
    """The receiving end of a federated link. `reply_buffer` is the buffer of the same link's other direction."""

    def __init__(self, context: Context, vhost: Vhost, exchange: str, reply_buffer: str, gate: Gate) -> None:
        self.note_arriving: Callable[[Message, str], None] = vhost.federation.note_arriving
        self._context = context
        self._vhost = vhost
        self._federation = vhost.federation
        self._exchange = exchange
        self._federated = vhost.federation.federated(exchange)
        self._reply_buffer = reply_buffer
        self._gate = gate
        self._audience: Audience | None = None

    def watch(self, site: str, patterns: Sequence[bytes], tell: Callable[[Changes], None]) -> Changes:
        """Returns what that site should send now. `tell` gets each change."""
        self.close()
        self._audience = Audience(site, patterns, tell)
        self._federated.interest.add_audience(self._audience)
        return dict(self._audience.told)

    def retained_differs(self, patterns: Sequence[bytes], first: bytes, last: bytes, digest: int) -> bool:
        patterns = self._compared(patterns)
        return bool(patterns) and retained_comparison.differs(self._vhost.retained, patterns, first, last, digest)

    def retained_lacking(self, patterns: Sequence[bytes], offer: Offer) -> list[int]:
        return retained_comparison.lacking(self._vhost.retained, self._compared(patterns), offer)

    def _compared(self, patterns: Sequence[bytes]) -> Sequence[bytes]:
        """The patterns of the retained values about which the other site may ask."""
        return (patterns or (REST,)) if self._exchange == TOPIC_EXCHANGE else ()

    def take_batch(self, messages: list[Message], which: range, needs_route: bool) -> list[PublishResult]:
        """Like `LinkSession.publish_batch`. What is new from one origin goes together, and any other alone."""
        first = messages[which.start]
        end = self._federation.end_of_news(self._federated, messages, which)
        if end <= which.start + 1:
            return [self.take(first)]
        batch = messages[which.start : end]
        for message in batch:
            message.exchange = self._exchange
        try:
            outcomes = self._gate.publish_batch(batch, range(len(batch)), None, needs_route)
        except Refused:
            return [self.take(first)]
        for at, outcome in enumerate(outcomes):
            self._taken(self._federated, batch[at], outcome)
        return outcomes

    def take(self, message: Message) -> PublishResult:
        """The message is the link's own copy."""
        federation, federation_header, federated = self._federation, message.federation_header, self._federated
        if federation_header is None or federation_header.kind is not FederationKind.REPLY:
            message.exchange = self._exchange
        elif self._reply_buffer in federation.asked.links.get((message.exchange, message.key), ()):
            # A copy, since one that must wait for dedup is taken again, and must then still be a reply.
            as_published = replace(federation_header, kind=FederationKind.PUBLISH)
            message = replace(message, federation_header=as_published, retain=False)
            federated = federation.federated_exchanges.get(message.exchange, federated)
        else:  # or the other site could write to any queue here
            return PublishResult.UNROUTABLE
        exchange = self._gate.let_in_linked(self._reply_buffer, message)
        if (
            federation_header is not None
            and federation_header.kind is not FederationKind.SNAPSHOT
            and has_passed(message, self._context.site)
        ):
            self._note_repeat(message, "it has passed this site before")
            return PublishResult.DUPLICATE
        if message.version is not None and message.version[0] > MAX_CLOCK:
            raise Refused(Reason.UNPLACEABLE, "its retained version is so high that no value could replace it")
        arrival = federation.judge(federated, message)
        if arrival is Arrival.REPEAT or arrival is Arrival.SHORTER:
            self._note_repeat(message, "it has already come by another way")
        if arrival is Arrival.REPEAT:
            return PublishResult.DUPLICATE
        if arrival is Arrival.UNKNOWN:
            raise Refused(Reason.UNPLACEABLE, UNKNOWN_REASON)
        if arrival is Arrival.NEW:
            outcome = self._vhost.pipeline.publish(exchange, message, True, True)
        else:
            outcome = self._vhost.pipeline.forward_again(federated, message)
        self._taken(federated, message, outcome)
        return outcome

    def _taken(self, federated: FederatedExchange, message: Message, outcome: PublishResult) -> None:
        if outcome is not PublishResult.REFUSED:
            # An unroutable one too: sent again after a cut, it could find a new binding, behind later messages.
            self._federation.remember(federated, message)
        if outcome is ROUTED or outcome is PublishResult.DUPLICATE:
            self.note_arriving(message, self._reply_buffer)

    def close(self) -> None:
        if self._audience is not None:
            self._federated.interest.remove_audience(self._audience)
            self._audience = None

    def _note_repeat(self, message: Message, reason: str) -> None:
        trace = self._context.trace
        trace.note_message(trace_log.DUPLICATE, self._vhost.name, message, exchange=message.exchange, reason=reason)


def check_federable(exchange: str) -> None:
    if not exchange:
        raise Refused(Reason.DENIED, "the default exchange cannot be federated")


def federable(authorizer: Authorizer, right: Right, exchange: str, patterns: Sequence[bytes]) -> tuple[bytes, ...]:
    """The granted part of a federation's patterns. As there, none means everything."""
    granted = authorizer.granted(right, exchange)
    if EVERY_KEY in granted:
        return tuple(patterns)
    parts = tuple(dict.fromkeys(part for pattern in patterns or (REST,) for part in within(pattern, granted)))
    if not parts:
        raise authorizer.pattern_denial(right, exchange, patterns or (REST,))
    return parts


class RestrictedArrivals(Arrivals):
    """For a site whose user has grants. It learns only of the interest and the retained values that it could serve."""

    def __init__(
        self,
        context: Context,
        vhost: Vhost,
        exchange: str,
        reply_buffer: str,
        gate: Gate,
        authorizer: Authorizer,
    ) -> None:
        super().__init__(context, vhost, exchange, reply_buffer, gate)
        self._authorizer = authorizer
        self._is_watching = False
        self._behind: dict[bytes, Changes] = {}  # by the selector that is told, the interest that it stands for

    def watch(self, site: str, patterns: Sequence[bytes], tell: Callable[[Changes], None]) -> Changes:
        patterns = federable(self._authorizer, Right.WRITE, self._exchange, patterns)
        self._is_watching, self._behind = True, {}
        return self._narrowed(super().watch(site, patterns, lambda changes: tell(self._narrowed(changes))))

    def _compared(self, patterns: Sequence[bytes]) -> Sequence[bytes]:
        if not self._is_watching:
            return ()
        return super()._compared(federable(self._authorizer, Right.WRITE, self._exchange, patterns))

    def take(self, message: Message) -> PublishResult:
        try:
            return super().take(message)
        except Refused as refusal:
            # Retained values cross unasked, and one outside `publish` must not hold up the rest for ever.
            if refusal.reason is not Reason.DENIED or not self._is_watching or not message.retain:
                raise
        self._context.drops.count("not authorized", f"the link from site {self._authorizer.client}")
        return PublishResult.UNROUTABLE

    def _narrowed(self, changes: Changes) -> Changes:
        granted = self._authorizer.granted(Right.WRITE, self._exchange)
        if EVERY_KEY in granted:
            return changes
        told: Changes = {}
        for selector, paths in changes.items():
            for part in within(selector[1:] if selector.startswith(TOPIC) else REST, granted):
                interest = self._behind.setdefault(TOPIC + part, {})
                interest[selector] = paths
                if not paths:
                    del interest[selector]
                if not interest:
                    del self._behind[TOPIC + part]
                every_path = dict.fromkeys(path for each in interest.values() for path in each)
                best = sorted(every_path, key=lambda path: (-path.reach, len(path.sites)))
                told[TOPIC + part] = tuple(best[:MAX_PATHS])
        return told
