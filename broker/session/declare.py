"""The part of a session that declares, inspects and deletes exchanges, bindings and queues."""

import secrets
from contextlib import suppress
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from broker.access.authorizer import GENERATED, Authorizer
from broker.model.effective import check_equivalent
from broker.model.errors import Inequivalent, Reason, Refused
from broker.model.header_match import MATCH_MODES
from broker.model.identity import Right
from broker.model.names import RESERVED
from broker.model.settings import (
    BUILT_IN_EXCHANGES,
    TOPIC_EXCHANGE,
    Binding,
    ExchangeSettings,
    ExchangeType,
    QueueSettings,
)
from broker.model.stream_settings import STREAM
from broker.queues.queue import Queue
from broker.routing.exchange import Exchange, Place
from broker.routing.vhost import Vhost, identity
from broker.runtime.context import Context

_ASKED: Final = "x-narrowed-from"  # the argument by which a partial binding remembers the pattern that was asked for


class QueueInfo(Struct, frozen=True):
    """What a client is told of a queue that it declares."""

    name: str
    messages: int  # waiting
    consumers: int
    settings: QueueSettings


class TopologySession:
    """The calls on exchanges, bindings and queues that every kind of session has."""

    def __init__(self, context: Context, vhost: Vhost, authorizer: Authorizer) -> None:
        self.vhost_name = vhost.name
        self._context = context
        self._vhost = vhost
        self._exchanges = vhost.exchanges
        self._authorizer = authorizer
        self._exclusive: list[Queue] = []
        self._exclusive_room = 0  # past this length, the deleted ones are cleared out

    # Exchanges and bindings

    def declare_exchange(self, name: str, settings: ExchangeSettings) -> None:
        Binding(name, "").check_not_default()
        self._authorizer.check_exchange(Right.CONFIGURE, name)
        exchange = self._exchanges.get(name)
        if exchange is None:
            self._check_name("exchange", name)
            self._authorizer.check_alternate(name, settings)
            self._vhost.set_exchange(name, settings)
        else:
            check_equivalent(self.describe("exchange", name), settings, exchange.given, exchange.is_from_file)

    def inspect_exchange(self, name: str) -> ExchangeSettings:
        if name not in BUILT_IN_EXCHANGES:
            self._authorizer.check_exchange(None, name)
        return self._exchange(name).settings

    def delete_exchange(self, name: str, if_unused: bool = False) -> None:
        """Deleting what does not exist succeeds, here and for queues and bindings."""
        if name in BUILT_IN_EXCHANGES or name.startswith(RESERVED):
            raise Refused(Reason.DENIED, f"deletion of system {self.describe('exchange', name)} not allowed")
        self._authorizer.check_exchange(Right.CONFIGURE, name)
        exchange = self._exchanges.get(name)
        if exchange is not None:
            self._check_deletable("exchange", exchange, if_unused and bool(exchange.bindings), False)
            self._vhost.delete_exchange(exchange)

    def bind(self, binding: Binding) -> None:
        binding.check_not_default()
        self._authorizer.check_destination(binding)
        self._authorizer.check_source(binding)
        source = self._exchange(binding.source)
        source.settings.check_depth(binding.key)
        if binding.to_exchange:
            self._exchange(binding.destination)
        else:
            self._place(binding.destination)
        mode = binding.arguments.get("x-match", "all")
        if source.settings.type is ExchangeType.HEADERS and mode not in MATCH_MODES:
            raise Refused(Reason.PRECONDITION, f"invalid x-match {mode!r}; expected one of {', '.join(MATCH_MODES)}")
        self._vhost.bind(binding)

    def unbind(self, binding: Binding) -> None:
        binding.check_not_default()
        self._authorizer.check_destination(binding)
        if binding.to_exchange or not self._authorizer.owns(binding.destination):
            self._authorizer.check_source(binding)
        if not binding.to_exchange and binding.destination in self._vhost.queues:
            self._queue(binding.destination)
        source = self._exchanges.get(binding.source)
        edge = None if source is None else source.bindings.get(identity(binding))
        if edge is None:
            return
        if edge.is_from_file:
            raise Refused(Reason.DENIED, "the binding is declared in the route file")
        self._vhost.unbind(edge)

    def bindings_to(self, queue: str) -> list[Binding]:
        self._authorizer.check_queue(None, queue)
        return [edge.binding for edge in self._vhost.edges_to(self._place(queue))]

    # Partial bindings: for just the granted part of a pattern, where a protocol's users expect that and not a refusal

    def bind_granted(self, binding: Binding) -> None:
        for part in self._granted_parts(binding):
            self.bind(part)

    def unbind_granted(self, binding: Binding) -> None:
        for part in self._granted_parts(binding):
            self.unbind(part)

    def regrant(self, queue: str) -> None:
        """Fit what an earlier session bound to the rights of this one, which may be fewer or more."""
        for binding in self.bindings_to(queue):
            if binding.source != TOPIC_EXCHANGE:
                continue
            asked = binding.arguments.get(_ASKED)
            whole = Binding(binding.source, queue, asked) if isinstance(asked, bytes) else binding
            parts: list[Binding] = []
            with suppress(Refused):
                parts = self._granted_parts(whole)
            if parts != [binding]:
                for part in parts:
                    self.bind(part)
                if binding not in parts:
                    self.unbind(binding)

    def _granted_parts(self, binding: Binding) -> list[Binding]:
        parts = self._authorizer.readable(binding.source, binding.key, True)
        if parts == [binding.key]:
            return [binding]
        return [replace(binding, key=part, arguments={_ASKED: binding.key}) for part in parts]

    # Queues

    def declare_queue(self, name: str, settings: QueueSettings) -> QueueInfo:
        """An empty name asks for a new one. If that is exclusive too, it is the session's own and needs no right."""
        given, name = name, name or GENERATED + secrets.token_urlsafe(16)
        if not given and settings.exclusive:
            self._authorizer.adopt(name, None)
        self._authorizer.check_queue(Right.CONFIGURE, name)
        if name in self._vhost.queues:
            queue = self._queue(name)
            declared = queue.settings.declared
            if settings.exclusive != queue.settings.exclusive and not (declared is not None and declared.exclusive):
                raise self._locked(name)
            check_equivalent(self.describe("queue", name), settings, queue.given, queue.is_from_file, queue.use)
            self._vhost.redeclare_queue(queue, settings)
            return self.inspect_queue(name)
        if name in self._vhost.streams:
            raise Inequivalent(self.describe("queue", name), "kind", settings.kind, STREAM)
        self._check_name("queue", given)
        self._authorizer.check_dead_letters(name, settings)
        queue = self._vhost.set_queue(name, settings)
        if settings.exclusive:
            queue.owner = self._authorizer
            if len(self._exclusive) > self._exclusive_room:
                self._exclusive = [owned for owned in self._exclusive if not owned.is_deleted]
                self._exclusive_room = 2 * len(self._exclusive)
            self._exclusive.append(queue)
        return QueueInfo(queue.name, 0, 0, settings)

    def inspect_queue(self, name: str) -> QueueInfo:
        """This counts as using the queue."""
        self._authorizer.check_queue(None, name)
        queue = self._queue(name)
        queue.last_used = self._context.clock.now()
        queue.run()
        return QueueInfo(name, queue.backlog.count, len(queue.consumers.members), queue.settings)

    def has_queue(self, name: str) -> bool:
        """Streams and direct reply addresses count too."""
        return (
            name in self._vhost.queues
            or name in self._vhost.streams
            or name in self._vhost.router.reply_live_subscriptions
        )

    def leads_to_another_site(self, queue: bytes) -> bool:
        """Whether a request from there named it for the reply."""
        return ("", queue) in self._vhost.router.return_addresses

    def purge_queue(self, name: str) -> int:
        self._authorizer.check_queue(Right.READ, name)
        queue = self._queue(name)
        queue.run()
        return queue.purge()

    def delete_queue(self, name: str, if_unused: bool = False, if_empty: bool = False) -> int:
        self._authorizer.check_queue(Right.CONFIGURE, name)
        if (stream := self._vhost.streams.get(name)) is not None:
            self._check_deletable("stream", stream, if_unused and bool(stream.readers), if_empty and stream.count > 0)
            return self._vhost.delete_stream(stream)
        if name not in self._vhost.queues:
            return 0
        queue = self._queue(name)
        queue.finish_settling()
        queue.run()
        dead_letters = self._vhost.dead_letters.held_for(name)
        waiting = queue.backlog.count + (0 if dead_letters is None else dead_letters.backlog.count)
        self._check_deletable("queue", queue, if_unused and bool(queue.consumers.members), if_empty and waiting > 0)
        if dead_letters is not None:
            self._vhost.delete_queue(dead_letters)
        return 0 if queue.is_deleted else self._vhost.delete_queue(queue)

    def describe(self, kind: str, name: str) -> str:
        return f"{kind} {name!r} in vhost {self.vhost_name!r}"

    def _check_deletable(self, kind: str, found: Exchange | Place, is_in_use: bool, has_messages: bool) -> None:
        what = self.describe(kind, found.name)
        if found.is_from_file:
            raise Refused(Reason.DENIED, f"{what} is declared in the route file")
        if is_in_use:
            raise Refused(Reason.PRECONDITION, f"{what} in use")
        if has_messages:
            raise Refused(Reason.PRECONDITION, f"{what} not empty")

    def _check_name(self, kind: str, name: str) -> None:
        if name.startswith(RESERVED):
            raise Refused(Reason.DENIED, f"{kind} name {name!r} contains reserved prefix 'amq.*'")

    def _exchange(self, name: str) -> Exchange:
        exchange = self._exchanges.get(name)
        if exchange is None:
            raise Refused(Reason.NOT_FOUND, f"no {self.describe('exchange', name)}")
        return exchange

    def _place(self, name: str) -> Place:
        return self._vhost.streams.get(name) or self._queue(name)

    def _queue(self, name: str) -> Queue:
        queue = self._vhost.queues.get(name)
        if queue is None and name in self._vhost.streams:
            raise Refused(Reason.PRECONDITION, f"{name!r} in vhost {self.vhost_name!r} is a stream, not a queue")
        if queue is None:
            raise Refused(Reason.NOT_FOUND, f"no {self.describe('queue', name)}")
        if queue.owner is not None and queue.owner is not self._authorizer:
            raise self._locked(name)
        return queue

    def _locked(self, name: str) -> Refused:
        return Refused(Reason.LOCKED, f"cannot obtain exclusive access to locked {self.describe('queue', name)}")
