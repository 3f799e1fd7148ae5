"""Delivering under a user's rights and delivery rate, from queues and to a session's live subscriptions."""

import secrets
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Final

from msgspec import Struct

from broker.access.authorizer import Authorizer, UserState
from broker.model.drops import Drops
from broker.model.memory_cost import memory_cost
from broker.model.message import Message
from broker.model.reply_addresses import DIRECT_REPLY
from broker.model.settings import Binding
from broker.routing.exchange import Edge, Exchange, Listener, LiveSubscription
from broker.routing.vhost import Vhost
from broker.runtime.token_bucket import TokenBucket
from broker.session.login import Login
from broker.store.pages import Entry

HELD_BACK_BYTES: Final = 16 << 20


class QueueFilter:
    """Applies a user's rights and delivery rate to one subscription to a queue."""

    def __init__(self, authorizer: Authorizer, bucket: TokenBucket | None, queue: str, drops: Drops) -> None:
        self._authorizer = authorizer
        self._bucket = bucket
        self._source = authorizer.source_of(queue)
        self._drops = drops

    def room(self, most: int, wake: Callable[[], None], since: int) -> int:
        return most if self._bucket is None or most <= 0 else min(self._bucket.share(wake, since), most)

    def spend(self, entries: list[Entry]) -> None:
        if self._bucket is not None:
            self._bucket.spend(len(entries), sum([len(entry.message.body) for entry in entries]))

    def shown(self, entries: list[Entry]) -> list[Entry]:
        """A subscription's own queue may hold what it collected under a right that is now gone."""
        authorizer, source, count = self._authorizer, self._source, len(entries)
        if source is not None:
            entries = [entry for entry in entries if authorizer.may_hear(source, entry.message)]
            if len(entries) < count:
                self._drops.count("not authorized", f"a subscription of user {authorizer.user!r}", count - len(entries))
        for entry in entries:
            authorizer.note_given(entry.message)
        return entries


class LiveFilter:
    """Applies them to all of a session's live subscriptions, and keeps their messages in order while they wait."""

    def __init__(self, authorizer: Authorizer, user_state: UserState, bucket: TokenBucket | None, drops: Drops) -> None:
        self._authorizer = authorizer
        self._user_state = user_state
        self._bucket = bucket
        self._drops = drops
        self._waiting: deque[tuple[Listener, Callable[[], bool], Message]] = deque()

    def hear(self, listener: Listener, is_open: Callable[[], bool], is_in_group: bool, message: Message) -> bool:
        bucket = self._bucket
        if bucket is None or (not self._waiting and bucket.share(self._release)):
            return self._tell(listener, message)
        if self._user_state.held_back >= HELD_BACK_BYTES:
            if not is_in_group:  # the core counts what no member of a group takes
                self._drops.count("slow subscriber", f"the delivery rate of user {self._authorizer.user!r}")
            return False
        self._user_state.held_back += memory_cost(message)
        self._waiting.append((listener, is_open, message))
        return True

    def set_bucket(self, bucket: TokenBucket | None) -> None:
        self._bucket = bucket
        self._release()

    def close(self) -> None:
        if self._waiting:
            self._drops.count("subscriber left", number=len(self._waiting))
            self._user_state.held_back -= sum([memory_cost(message) for _, _, message in self._waiting])
            self._waiting.clear()

    def _tell(self, listener: Listener, message: Message) -> bool:
        if not listener(message):
            return False
        self._authorizer.note_given(message)
        if self._bucket is not None:
            self._bucket.spend(1, len(message.body))
        return True

    def _release(self) -> None:
        bucket = self._bucket
        while self._waiting and (bucket is None or bucket.share(self._release)):
            listener, is_open, message = self._waiting.popleft()
            self._user_state.held_back -= memory_cost(message)
            if is_open():
                self._tell(listener, message)
            else:
                self._drops.count("subscriber left")


class _Opened(Struct):
    listener: Listener
    source: Exchange | None = None  # None for direct replies
    pattern: bytes = b""
    narrow: bool = False
    edges: list[Edge] = []


class LiveSubscriptions:
    """One session's subscriptions without a queue."""

    __slots__ = ("_delivery_filter", "_drops", "_login", "_open", "_vhost")

    def __init__(self, vhost: Vhost, login: Login, drops: Drops) -> None:
        self._vhost = vhost
        self._login = login
        self._drops = drops
        self._open: dict[LiveSubscription, _Opened] = {}
        self._delivery_filter: LiveFilter | None = None

    def open(
        self, source: Exchange, pattern: bytes, listener: Listener, group: bytes, narrow: bool
    ) -> LiveSubscription:
        return self._add(LiveSubscription(listener, group, self._close), _Opened(listener, source, pattern, narrow))

    def open_reply(self, listener: Listener) -> LiveSubscription:
        name = f"{DIRECT_REPLY}.{secrets.token_urlsafe(16)}"
        live = self._add(LiveSubscription(listener, b"", self._close, name), _Opened(listener))
        self._vhost.router.reply_live_subscriptions[name] = live
        self._login._authorizer.reply_queues.add(name)
        return live

    def renew(self) -> None:
        """Raises Refused if one of them is no longer allowed."""
        if self._delivery_filter is not None:
            self._delivery_filter.set_bucket(self._login.delivery)
        for live, opened in self._open.items():
            self._fit(live, opened)

    def close(self) -> None:
        for live in list(self._open):
            self._close(live)
        if self._delivery_filter is not None:
            self._delivery_filter.close()

    def _add(self, live: LiveSubscription, opened: _Opened) -> LiveSubscription:
        self._fit(live, opened)
        self._open[live] = opened
        return live

    def _fit(self, live: LiveSubscription, opened: _Opened) -> None:
        login, source = self._login, opened.source
        if source is not None:
            parts = login._authorizer.readable(source.name, opened.pattern, opened.narrow)
            if parts != [edge.binding.key for edge in opened.edges]:
                old, opened.edges = opened.edges, [Edge(Binding(source.name, "", part), live) for part in parts]
                self._vhost.replace_live_edges(source, old, opened.edges)
        if self._delivery_filter is None and (login._authorizer.is_restricted or login.delivery is not None):
            self._delivery_filter = LiveFilter(login._authorizer, login.user_state, login.delivery, self._drops)
        if self._delivery_filter is not None:
            is_open: Callable[[], bool] = partial(self._open.__contains__, live)
            live.listener = partial(self._delivery_filter.hear, opened.listener, is_open, bool(live.group))

    def _close(self, live: LiveSubscription) -> None:
        opened = self._open.pop(live, None)
        if opened is None:
            return
        if opened.source is None:
            del self._vhost.router.reply_live_subscriptions[live.name]
            self._login._authorizer.reply_queues.discard(live.name)
            self._vhost.router.name_changed(live.name)
        else:
            self._vhost.replace_live_edges(opened.source, opened.edges, [])
