"""One session's login: how long it lasts, how fast it may publish, and what it stamps on messages."""

import asyncio
from collections.abc import Callable
from typing import Final

from broker.access import Identity
from broker.accounts import Account
from broker.clock import Clock
from broker.errors import Reason, Refused
from broker.guard import Guard
from broker.message import Message
from broker.stamps import clear_forgery, set_stamp
from broker.vhost import Vhost

EXPIRED: Final = "the login has expired"
# The wall clock is read again this often, in case it was set.
_LONGEST_SLEEP_MS: Final = 60_000


class Tenure:
    _close: Callable[[], None]

    def __init__(
        self,
        clock: Clock,
        vhost: Vhost,
        account: Account,
        who: Identity,
        client: str,
        is_link: bool,
        connected: set["Tenure"],
    ) -> None:
        self.guard = Guard(vhost, account, who, client, is_link)
        self.account = account
        self.has_expired = False
        # The adapter sets these two. The session closes right after `on_expiry`.
        self.on_expiry: Callable[[], None] | None = None
        self.on_excess: Callable[[float], None] | None = None  # it should publish nothing for so many seconds
        self._clock = clock
        self._vhost_name = vhost.name
        self._connected = connected
        self._timer: asyncio.TimerHandle | None = None
        self._assume(who)

    def begin(self, close: Callable[[], None]) -> None:
        self._close = close
        self._connected.add(self)
        self.account.sessions += 1
        self._set_timer()

    def renew(self, who: Identity) -> None:
        self.check_current()
        if who.user != self.identity.user:
            raise Refused(Reason.DENIED, f"the new secret is for user {who.user!r}, not {self.identity.user!r}")
        check_vhost(who, self._vhost_name)
        self._assume(who)
        self.guard.assume(who)
        self._set_timer()

    def detach(self) -> None:
        """The client has gone, and the session only holds what it was given. It takes no place, and never expires."""
        self._connected.discard(self)
        self.on_expiry = self.on_excess = None
        if self._timer is not None:
            self._timer.cancel()

    def end(self) -> None:
        self.detach()
        self.account.sessions -= 1
        del self._close

    def check_current(self) -> None:
        if self.has_expired:
            raise Refused(Reason.LOGIN, EXPIRED)

    def let_in(self, message: Message) -> None:
        """For each message that the guard has passed."""
        self.check_current()
        if message.properties or message.added or self.identity.stamp:
            self.stamp(message)
        if self.publishing is not None:
            self.publishing.spend(1, len(message.body))
            if (seconds := self.publishing.wait()) and self.on_excess is not None:
                self.on_excess(seconds)

    def stamp(self, message: Message) -> None:
        if self.identity.stamp:
            set_stamp(message, self.identity.user, self.guard.client)
        else:
            clear_forgery(message, self.guard.is_operator)

    def _assume(self, who: Identity) -> None:
        if who.expires_ms is not None and who.expires_ms <= self._clock.wall():
            raise Refused(Reason.LOGIN, EXPIRED)
        self.identity = who
        self.publishing = self.account.bucket(True, who.publish_rate)
        self.delivery = self.account.bucket(False, who.delivery_rate)
        self.is_plain = who.grants is None and who.publish_rate is None and not who.stamp

    def _set_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self.identity.expires_ms is not None:
            left = min(self.identity.expires_ms - self._clock.wall(), _LONGEST_SLEEP_MS)
            self._timer = self._clock.call_at(self._clock.now() + left, self._expire_if_due)

    def _expire_if_due(self) -> None:
        if self._clock.wall() < (self.identity.expires_ms or 0):
            self._set_timer()
            return
        self.has_expired, close = True, self._close
        try:
            if self.on_expiry is not None:
                self.on_expiry()
        finally:
            close()


def check_vhost(who: Identity, vhost: str) -> None:
    if who.vhosts is not None and vhost not in who.vhosts:
        raise Refused(Reason.DENIED, f"access to vhost {vhost!r} refused for user {who.user!r}")
