"""The subscriptions of one NATS connection, and the delivery to them."""

import asyncio
from functools import partial
from typing import Final, Protocol

from adapters.nats import codec
from adapters.nats.convert import from_message
from adapters.nats.subjects import is_plain, to_key, to_subject
from adapters.transport.connection import Connection
from adapters.transport.outbox import Sliced
from broker.api import LARGE_BODY, LiveSubscription, Session
from broker.model.drops import Drops
from broker.model.message import Message
from broker.model.properties import NATS
from broker.model.settings import TOPIC_EXCHANGE
from broker.model.topics import TopicTrie

MAX_SUBSCRIPTIONS: Final = 100_000
MAX_PATTERN_BYTES: Final = 1 << 20  # of all of one connection's together
STUCK_SECONDS: Final = 10.0

_DOT: Final = 46
_NO_RESPONDERS: Final = codec.HEADER_VERSION + b" 503\r\n\r\n"
# Keeps a queue group apart from another protocol's group of the same name.
_GROUP_PREFIX: Final = b"\0nats "


class ServerContext:
    """What the connections of one server share."""

    def __init__(self, drops: Drops) -> None:
        self.drops = drops
        # The last message converted, since it goes to all of its subscribers in a row.
        self.message: Message | None = None
        self.converted = codec.Publish(b"", b"", b"", b"")
        self.spent: list[LiveSubscription] = []

    def close_later(self, live_subscription: LiveSubscription) -> None:
        """A listener may not call into the core."""
        if not self.spent:
            asyncio.get_running_loop().call_soon(self.close_spent)
        self.spent.append(live_subscription)

    def close_spent(self) -> None:
        while self.spent:
            self.spent.pop().close()


class Subscription:
    """One SUB: its subject as a pattern, its queue group, and how many messages it may still get."""

    __slots__ = ("count", "group", "head", "key", "limit", "live_subscription", "pattern", "sid")
    live_subscription: LiveSubscription

    def __init__(self, sid: bytes, pattern: bytes, group: bytes) -> None:
        self.sid = sid
        self.group = group
        self.pattern = pattern
        self.count = 0
        self.limit = -1
        # Of the last message that had only a body: its key, and its line up to the size.
        self.key = self.head = b""


class SubscriptionWatcher(Protocol):
    """Is told of each SUB and of its end. JetStream's push consumers start and stop by this."""

    def subscribed(self, subscription: Subscription) -> None: ...
    def unsubscribed(self, subscription: Subscription) -> None: ...


class Subscriptions:
    """A connection's subscriptions, by id and by subject."""

    watcher: SubscriptionWatcher

    def __init__(self, context: ServerContext, connection: Connection, session: Session) -> None:
        self.takes_headers = False
        self.muted_sender = ""  # this connection's own, if it wants no echo
        self._context = context
        self._connection = connection
        self._session = session
        self._by_sid: dict[bytes, Subscription] = {}
        self._by_pattern: TopicTrie[Subscription] = TopicTrie()
        self._stem = b""  # whatever token follows it, the same subscriptions match
        self._at_stem: list[Subscription] = []
        self._pattern_bytes = 0
        self._stuck_check: asyncio.TimerHandle | None = None
        self._has_had_room = True

    def subscribe(self, sid: bytes, pattern: bytes, group: bytes) -> bool:
        """False if there are too many. An id that is in use keeps its meaning."""
        if sid in self._by_sid:
            return True
        if len(self._by_sid) >= MAX_SUBSCRIPTIONS or self._pattern_bytes + len(pattern) > MAX_PATTERN_BYTES:
            return False
        subscription = Subscription(sid, pattern, group)
        group = group and _GROUP_PREFIX + group
        subscription.live_subscription = self._session.subscribe_live(
            TOPIC_EXCHANGE, pattern, partial(self.deliver, subscription), group
        )
        self._by_sid[sid] = subscription
        self._pattern_bytes += len(pattern)
        self._by_pattern.add(pattern, subscription)
        self._stem = b""
        self.watcher.subscribed(subscription)
        return True

    def unsubscribe(self, sid: bytes, after: int) -> None:
        subscription = self._by_sid.get(sid)
        if subscription is None:
            return
        subscription.limit = after
        if after <= subscription.count:
            self._forget(subscription)
            subscription.live_subscription.close()

    def deliver(self, subscription: Subscription, message: Message) -> bool:
        if subscription.count == subscription.limit or (self.muted_sender and message.sender == self.muted_sender):
            return False
        if self._connection.is_overflowing(message.body):
            self._drop_for(subscription)
            return False
        context = self._context
        if len(message.body) >= LARGE_BODY:
            out = from_message(message)
            self._connection.send_sliced(self._sliced(subscription, out.subject, out.reply, out.headers, out.body))
        elif message.format == NATS and not message.properties and not message.amended:
            key, body = message.key, message.body
            if key != subscription.key or not subscription.head:
                subscription.key, subscription.head = key, b"MSG %b %b " % (to_subject(key), subscription.sid)
            self._connection.send(b"%b%b\r\n%b\r\n" % (subscription.head, codec.digits_of(len(body)), body))
        else:
            if context.message is not message:
                context.converted = from_message(message)
                context.message = message
            out = context.converted
            block = out.headers if self.takes_headers else b""
            self._connection.send(codec.encode_message(out.subject, subscription.sid, out.reply, block, out.body))
        self._has_had_room = True
        subscription.count += 1
        if subscription.count == subscription.limit:
            self._forget(subscription)
            context.close_later(subscription.live_subscription)
        return True

    def matching(self, subject: bytes) -> list[Subscription]:
        """A client's requests tend to be answered on subjects that differ only in their last token."""
        stem = self._stem
        if stem and subject[: len(stem)] == stem and _is_token(subject, len(stem)):
            return self._at_stem
        key = to_key(subject)
        found = self._by_pattern.match(key)
        stem = subject[: subject.rfind(b".") + 1]
        if stem and is_plain(subject) and self._by_pattern.ignores_last_word(key):
            self._stem, self._at_stem = stem, found
        return found

    def encode_for(self, to: Subscription, subject: bytes, reply: bytes, headers: bytes, body: bytes) -> bytes:
        """For a message that comes by no exchange. It is counted as delivered; b"" if the subscription has ended."""
        if to.count == to.limit:
            return b""
        to.count += 1
        if to.count == to.limit:
            self.unsubscribe(to.sid, 0)
        return codec.encode_message(subject, to.sid, reply, headers if self.takes_headers else b"", body)

    def slice_for(self, to: Subscription, subject: bytes, reply: bytes, headers: bytes, body: bytes) -> Sliced | None:
        """Likewise, for a large body."""
        return self._sliced(to, subject, reply, headers, body) if self.encode_for(to, b"", b"", b"", b"") else None

    def tell_no_responders(self, reply: bytes) -> None:
        for subscription in self.matching(reply)[:1]:
            self._connection.send(self.encode_for(subscription, reply, b"", _NO_RESPONDERS, b""))

    def close(self) -> None:
        if self._stuck_check is not None:
            self._stuck_check.cancel()
        for subscription in self._by_sid.values():
            subscription.limit = subscription.count
            self.watcher.unsubscribed(subscription)
        self._by_sid.clear()
        self._by_pattern, self._stem = TopicTrie(), b""

    def _sliced(self, to: Subscription, subject: bytes, reply: bytes, headers: bytes, body: bytes) -> Sliced:
        block, line = headers if self.takes_headers else b"", b" ".join(filter(None, (subject, to.sid, reply)))
        size = len(block) + len(body)
        head = b"HMSG %b %d %d\r\n%b" % (line, len(block), size, block) if block else b"MSG %b %d\r\n" % (line, size)
        return Sliced(self._connection.output_room, head, body, b"\r\n")

    def _forget(self, subscription: Subscription) -> None:
        subscription.limit = subscription.count
        del self._by_sid[subscription.sid]
        self._pattern_bytes -= len(subscription.pattern)
        self._by_pattern.remove(subscription.pattern, subscription)
        self._stem = b""
        self.watcher.unsubscribed(subscription)

    def _drop_for(self, subscription: Subscription) -> None:
        if not subscription.live_subscription.group:  # the core counts what no member of a group takes
            cause = "subscriber left" if self._connection.is_closed else "slow subscriber"
            self._context.drops.count(cause, f"the NATS client at {self._connection.address}")
        if self._stuck_check is None:
            self._has_had_room = False
            self._stuck_check = asyncio.get_running_loop().call_later(STUCK_SECONDS, self._close_if_stuck)

    def _close_if_stuck(self) -> None:
        self._stuck_check = None
        if not self._has_had_room and self._connection.is_congested and self._connection.is_overflowing():
            self._connection.send(codec.encode_error("Slow Consumer"))
            self._connection.close(f"it is a slow consumer, and had no room for a message in {STUCK_SECONDS:g} s")


def _is_token(subject: bytes, start: int) -> bool:
    at = start
    while at < len(subject) and subject[at] != _DOT:
        at += 1
    return start < at == len(subject)
