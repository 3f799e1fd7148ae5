"""One session's live subscriptions, which follow its user's rights and delivery rate."""

import secrets
from collections.abc import Callable
from functools import partial

from msgspec import Struct

from broker.model.drops import Drops
from broker.model.reply_addresses import DIRECT_REPLY
from broker.routing.exchange import Edge, Exchange, Listener, LiveSubscription
from broker.routing.vhost import Vhost
from broker.session.delivery_filter import LiveFilter
from broker.session.login import Login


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
                for edge in opened.edges:
                    self._vhost.remove_live_subscription(source, edge)
                opened.edges = [self._vhost.add_live_subscription(source, part, live) for part in parts]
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
            self._vhost.router.changed()
        else:
            for edge in opened.edges:
                self._vhost.remove_live_subscription(opened.source, edge)
