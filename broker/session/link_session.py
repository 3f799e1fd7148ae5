"""What a link needs beyond a client's calls: buffers, storing what arrives, federation and parking."""

from collections.abc import Callable, Collection
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from broker.model.effective import is_lasting
from broker.model.errors import Reason, Refused
from broker.model.history import History
from broker.model.identity import Right
from broker.model.message import Hop, Message
from broker.model.names import SITE_BUFFERS
from broker.model.properties import STOMP, may_want_reply, properties_of
from broker.model.settings import Binding, Federating, QueueSettings, Use
from broker.queues.delivered import DeliveredLog
from broker.queues.queue import Queue
from broker.queues.subscription import Subscription
from broker.routing.exchange import Exchange
from broker.routing.publish import PublishResult
from broker.routing.vhost import identity
from broker.session.federation import Arrivals, Departures, RestrictedArrivals, check_federable, federable
from broker.session.merging import absorb
from broker.session.session import Session

_MOST_IN_BATCH: Final = 256  # those behind one that ends a batch are checked again with the next
_MANY_LINKS: Final = 32
_SHARED_MS: Final = 100


class Depth(Struct, frozen=True):
    """How much a queue holds, or how much a link has yet to move from a stream."""

    waiting: int = 0
    unsettled: int = 0
    oldest_ms: int = 0
    dropped: int = 0


class LinkSession(Session):
    """The session of the link ends that run at this site, for a link of its own or for another site's."""

    _next: dict[Queue, dict[Callable[[], None], None]] | None = None
    _stamps: tuple[int, dict[int, int | None]] | None = None  # when they were found, and by queue

    def ensure_queue(self, name: str) -> None:
        """Create it durable, or use it as it is."""
        if self._is_own_buffer(name) and not self.is_operator:
            raise Refused(Reason.DENIED, f"{self.describe('queue', name)} is a link's buffer")
        self._authorizer.check_queue(None, name)
        if name not in self._vhost.queues:
            self._authorizer.check_queue(Right.CONFIGURE, name)
            self._check_name("queue", name)
            self._vhost.ensure_queue(name)
        self._queue(name)

    def set_buffer(self, name: str, settings: QueueSettings, bindings: list[Binding]) -> None:
        """Keep a buffer within `limits.buffer`, with just these bindings, as far as their exchanges exist."""
        queue = self._vhost.queues.get(name)
        if queue is not None and queue.is_from_file:
            raise Refused(Reason.LOCKED, f"{self.describe('queue', name)} cannot serve as a link's buffer")
        for binding in bindings:
            self._authorizer.check_source(binding)
        if self._is_own_buffer(name):
            self.adopt(name, bindings[0].source if bindings else self._authorizer.source_of(name) or "")
        self._authorizer.check_queue(Right.CONFIGURE, name)
        was_a_clients = queue is not None and (queue.owner is not None or queue.settings.declared is not None)
        queue = self._vhost.set_queue(name, settings, Use.BUFFER)
        if was_a_clients:  # its consumers would take what is meant for the other site
            queue.end_subscriptions()
        for binding in bindings:
            if binding.source in self._exchanges:
                self.bind(binding)
        self.unbind_buffer(name, bindings, keep_downstream=not bindings)

    def absorb_buffer(self, former: str, name: str) -> None:
        """In the background, move what a buffer that collects no more holds to the end of another, and delete it."""
        source, target = self._vhost.queues.get(former), self._vhost.queues.get(name)
        if source is not None and target is not None and source is not target and not source.is_from_file:
            self._context.spawn(absorb(self._context, self._vhost, source, target))

    def unbind_buffer(self, name: str, but: Collection[Binding] = (), keep_downstream: bool = False) -> None:
        """It keeps its messages."""
        if not keep_downstream:
            self._vhost.federation.close_downstream(name)
        queue = self._vhost.queues.get(name)
        if queue is not None and not queue.is_from_file:
            kept = {identity(binding) for binding in but}
            for edge in self._vhost.edges_to(queue):
                if identity(edge.binding) not in kept:
                    self._vhost.unbind(edge)

    def queues_named(self, prefix: str) -> list[str]:
        return [name for name in self._vhost.queues if name.startswith(prefix)]

    def publish_inbound(self, message: Message, queue: str | None) -> PublishResult:
        """Publish a link's message: stored whatever its mode, in all its queues or none, and unseen until then."""
        return self.publish_batch([message], range(1), queue, False)[0]

    def publish_batch(
        self, messages: list[Message], which: range, queue: str | None, needs_route: bool
    ) -> list[PublishResult]:
        """Likewise, for messages to one queue or one exchange. What they share is checked once.

        It ends after one that finds no room, or with `needs_route` no route, or fills the turn. It ends before one that
        may not pass, and raises if that is the first.
        """
        target = None
        if queue is not None:
            self._authorizer.check_queue(Right.WRITE, queue)
            target = self._queue(queue)
        batch: list[Message] = []
        for at in range(which.start, min(which.stop, which.start + _MOST_IN_BATCH)):
            try:
                self._check_linked(messages[at], target, "")
            except Refused:
                if not batch:
                    raise
                break
            batch.append(messages[at])
        exchange = self._open_exchange(batch[0].exchange) if target is None else None
        self.login.stamp_all(batch)
        if exchange is not None:
            outcomes = self._pipeline.publish_all(exchange, batch, needs_route)
        else:
            assert target is not None
            if not is_lasting(target.settings):
                self._vhost.make_lasting(target)
            outcomes = self._pipeline.enqueue_all(target, batch)
        self.login.spend_on(batch[: len(outcomes)])
        return outcomes

    def append_inbound(self, message: Message, stream: str) -> PublishResult:
        self._correct_origin(message)
        if self._authorizer.is_restricted:
            _displace_reply_exchange(message)
        return self.streams.append(stream, message, is_sent_again=True).outcome

    def hold(self, queue: str, message: Message) -> int:
        """Keep a message that the link has taken from a remote. Returns its serial in the queue."""
        self.send_to_queue(queue, message)
        return self._context.journal.state.last_serial

    def check_writable(self, queue: str | None, exchange: str | None) -> None:
        """So that a link which could deliver nothing says so before its first message."""
        if queue is not None:
            self._authorizer.check_queue(Right.WRITE, queue)
        else:
            self._authorizer.granted(Right.WRITE, exchange or "")

    def departures(self, buffer: str, exchange: str, options: Federating) -> Departures:
        """From now on, also across restarts, the buffer collects what its receiver asks for, until it is unbound."""
        check_federable(exchange)
        if not options.only_replies:
            options = replace(options, patterns=federable(self._authorizer, Right.READ, exchange, options.patterns))
        if self._is_own_buffer(buffer):
            self.adopt(buffer, exchange)
        downstream = self._vhost.federation.open_downstream(buffer, exchange, options)
        return Departures(self._context, self._vhost, downstream, self.may_hear_key)

    def arrivals(self, exchange: str, reply_buffer: str) -> Arrivals:
        check_federable(exchange)
        if self._authorizer.is_restricted:
            restricted = RestrictedArrivals(self._context, self._vhost, exchange, reply_buffer, self, self._authorizer)
            restricted.note_arriving = self.note_arriving
            return restricted
        return Arrivals(self._context, self._vhost, exchange, reply_buffer, self)

    def note_leaving(self, messages: list[Message], buffer: str) -> None:
        """Replies to these are let in from the link that has this buffer."""
        for message in messages:
            self._vhost.federation.note_leaving(message, buffer)

    def note_arriving(self, message: Message, reply_buffer: str) -> None:
        """Replies to it go into the buffer `reply_buffer`, if the site may hear them: a buffer can outlast its link."""
        if self._authorizer.may_hear_answer(message):
            self._vhost.federation.note_arriving(message, reply_buffer)

    def watch_room(self, name: str, changed: Callable[[], None]) -> Callable[[], None]:
        """`changed` may only take note. Returns what ends the watch."""
        queue = self._queue(name)
        queue.watch(changed)
        return lambda: queue.unwatch(changed)

    def watch_next(self, name: str, changed: Callable[[], None]) -> Callable[[], None]:
        """Likewise, but it is called once. All who wait so for one queue cost it one watcher."""
        if self._next is None:
            self._next = {}
        queue, groups = self._queue(name), self._next
        if (group := groups.get(queue)) is None:
            group = groups[queue] = {}

            def tell() -> None:
                if groups.get(queue) is group:
                    del groups[queue]
                    self._context.soon(end_watch)
                    for each in group or ():
                        each()

            end_watch = self.watch_room(name, tell)
        group[changed] = None
        return lambda: group.pop(changed, None)

    def watch_exchange(self, name: str, made: Callable[[], None]) -> Callable[[], None]:
        """`made` is called soon after an exchange of this name has been made. Returns what ends the watch."""
        watchers = self._vhost.exchange_watchers
        watchers.setdefault(name, {})[made] = None

        def end() -> None:
            del watchers[name][made]
            if not watchers[name]:
                del watchers[name]

        return end

    def free_room(self, name: str) -> int:
        return self._queue(name).free_room()

    def park(self, link: str, message: Message, reason: str) -> None:
        self._pipeline.park(link, message, reason)

    def depth(self, name: str) -> Depth:
        queue = self._vhost.queues.get(name)
        if queue is None:
            return Depth()
        stamp = self._oldest_stamp(queue) if queue.backlog.count or queue.unsettled else None
        age = 0 if stamp is None else max(self._context.clock.now() - stamp, 0)
        return Depth(queue.backlog.count, queue.unsettled, age, queue.dropped.total())

    def _oldest_stamp(self, queue: Queue) -> int | None:
        """Finding it asks each link that reads the queue, so where those are many they share the answer a while."""
        if len(queue.consumers.members) < _MANY_LINKS:
            return queue.oldest_stamp()
        moment = self._context.clock.now() // _SHARED_MS
        if self._stamps is None or self._stamps[0] != moment:
            self._stamps = moment, {}
        if queue.number not in self._stamps[1]:
            self._stamps[1][queue.number] = queue.oldest_stamp()
        return self._stamps[1][queue.number]

    def release_claims(self, is_gone: Callable[[str, str], bool]) -> None:
        """Give back what claimants that will not return still hold. `is_gone` gets the queue and the claimant."""
        for queue in [queue for queue in self._vhost.queues.values() if queue.unsettled]:
            queue.release_claims(is_gone)
        self._vhost.cursors.retire(is_gone)

    def delivered(self, owner: str) -> DeliveredLog:
        """`owner` is the link's name as a claimant."""
        return self._vhost.delivered.of(owner)

    def senders(self) -> Collection[str]:
        """The owners that `delivered` has been asked for, oldest first."""
        return self._vhost.delivered.owners()

    def forget_sender(self, owner: str) -> None:
        """What it has kept goes, and so does its place in a stream."""
        self._vhost.delivered.delete(owner)
        self._vhost.cursors.delete(owner)

    def retire_delivered(self, is_gone: Callable[[str], bool]) -> None:
        self._vhost.delivered.retire(is_gone)

    def history(self, name: str, reader: Subscription) -> History:
        """Of the queue that `reader` reads."""
        queue, runs = self._queue(name), self._context.runs
        floor = queue.floor(reader)
        return History(str(queue.number), runs, [(first, min(last, floor)) for first, last in runs if first <= floor])

    def _is_own_buffer(self, name: str) -> bool:
        return self._authorizer.is_link and name.startswith(f"{SITE_BUFFERS}{self._authorizer.client}.")

    def let_in_linked(self, reply_buffer: str, message: Message) -> Exchange:
        """For the core's `Arrivals`."""
        self._check_linked(message, None, reply_buffer)
        exchange = self._open_exchange(message.exchange)
        self.login.let_in(message)
        return exchange

    def _check_linked(self, message: Message, queue: Queue | None, reply_buffer: str) -> None:
        """For that queue, or else its exchange. An answer to a request that left by `reply_buffer` needs no right."""
        authorizer = self._authorizer
        if authorizer.is_restricted and queue is not None:
            authorizer.check_reply_address(message)
            self._correct_origin(message)
            _displace_reply_exchange(message)
            self._confine_dead_letter(message, queue.name)
        elif authorizer.is_restricted:
            is_asked = reply_buffer in self._vhost.federation.asked.links.get((message.exchange, message.key), ())
            if is_asked and not (message.more_keys or message.retain):
                authorizer.check_reply_address(message)
            else:
                authorizer.check_message(message)
            self._correct_origin(message)
            _displace_reply_exchange(message)
            link = f"{authorizer.client}/"
            if not message.path or not message.path[-1].link.startswith(link):
                message.path += (Hop(authorizer.client, self.vhost_name, message.exchange, link),)
        self._check_size(message)

    def _correct_origin(self, message: Message) -> None:
        authorizer = self._authorizer
        if (
            authorizer.is_restricted
            and message.origin != authorizer.client
            and not authorizer.may_be_site(message.origin)
        ):
            message.origin = authorizer.client

    def _confine_dead_letter(self, message: Message, queue: str) -> None:
        """A dead letter keeps its keys, so a link that may only fill the queue must not choose them."""
        settings = self._queue(queue).settings
        exchange = settings.dead_letter_exchange
        if exchange is None or settings.dead_letter_key is not None:
            return
        if not all(self._authorizer.may_publish(exchange, key) for key in (message.key, *message.more_keys)):
            message.key, message.more_keys = queue.encode(), ()


def _displace_reply_exchange(message: Message) -> None:
    """Only STOMP can name an exchange for the reply, which the authorizer cannot read. It becomes a plain header."""
    if message.format == STOMP and may_want_reply(message):
        address = properties_of(message).headers.get("reply-to")
        if address is not None:
            message.added, message.amended = {**(message.added or {}), "reply-to": address}, True
