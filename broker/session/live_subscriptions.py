"""One session's taps, which follow its user's rights and delivery rate."""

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
    __slots__ = ("_drops", "_open", "_outlet", "_tenure", "_vhost")

    def __init__(self, vhost: Vhost, tenure: Login, drops: Drops) -> None:
        self._vhost = vhost
        self._tenure = tenure
        self._drops = drops
        self._open: dict[LiveSubscription, _Opened] = {}
        self._outlet: LiveFilter | None = None

    def open(
        self, source: Exchange, pattern: bytes, listener: Listener, group: bytes, narrow: bool
    ) -> LiveSubscription:
        tap, opened = LiveSubscription(listener, group, self._close), _Opened(listener, source, pattern, narrow)
        self._fit(tap, opened)
        self._open[tap] = opened
        return tap

    def open_reply(self, listener: Listener) -> LiveSubscription:
        tap, opened = (
            LiveSubscription(listener, b"", self._close, f"{DIRECT_REPLY}.{secrets.token_urlsafe(16)}"),
            _Opened(listener),
        )
        self._fit(tap, opened)
        self._open[tap] = opened
        self._vhost.router.reply_taps[tap.name] = tap
        self._tenure.guard.reply_queues.add(tap.name)
        return tap

    def renew(self) -> None:
        """Raises Refused if one of them is no longer allowed."""
        if self._outlet is not None:
            self._outlet.set_bucket(self._tenure.delivery)
        for tap, opened in self._open.items():
            self._fit(tap, opened)

    def close(self) -> None:
        for tap in list(self._open):
            self._close(tap)
        if self._outlet is not None:
            self._outlet.close()

    def _fit(self, tap: LiveSubscription, opened: _Opened) -> None:
        tenure, source = self._tenure, opened.source
        if source is not None:
            parts = tenure.guard.readable(source.name, opened.pattern, opened.narrow)
            if parts != [edge.binding.key for edge in opened.edges]:
                for edge in opened.edges:
                    self._vhost.remove_tap(source, edge)
                opened.edges = [self._vhost.add_tap(source, part, tap) for part in parts]
        if self._outlet is None and (tenure.guard.is_restricted or tenure.delivery is not None):
            self._outlet = LiveFilter(tenure.guard, tenure.account, tenure.delivery, self._drops)
        if self._outlet is not None:
            is_open: Callable[[], bool] = partial(self._open.__contains__, tap)
            tap.listener = partial(self._outlet.hear, opened.listener, is_open, bool(tap.group))

    def _close(self, tap: LiveSubscription) -> None:
        opened = self._open.pop(tap, None)
        if opened is None:
            return
        if opened.source is None:
            del self._vhost.router.reply_taps[tap.name]
            self._tenure.guard.reply_queues.discard(tap.name)
            self._vhost.router.changed()
        else:
            for edge in opened.edges:
                self._vhost.remove_tap(opened.source, edge)
