"""One session's login: how long it lasts, how fast it may publish, and what it stamps on messages."""

import asyncio
from collections.abc import Callable
from itertools import count
from typing import Any, Final

from msgspec import Struct

from broker.access.authorizer import Authorizer, UserState
from broker.model.clock import Clock
from broker.model.errors import Reason, Refused
from broker.model.identity import Identity
from broker.model.message import Message
from broker.model.sender_headers import clear_forgery, demote_user_id, may_be_forged, set_stamp
from broker.routing.vhost import Vhost
from broker.runtime.token_bucket import TokenBucket

_EXPIRED: Final = "the login has expired"
_numbers: Final = count(1)


class Peer(Struct, frozen=True):
    """The far end of a lasting connection, as an operator is shown it."""

    protocol: str
    address: str
    is_tls: bool
    client: str = ""  # what it calls itself
    is_websocket: bool = False
    properties: dict[str, Any] | None = None


class Login:
    """Who a session is logged in as, and for how long."""

    __deletable__ = ("_close",)  # for mypyc
    _close: Callable[[], None]

    def __init__(
        self,
        clock: Clock,
        vhost: Vhost,
        user_state: UserState,
        who: Identity,
        client: str,
        is_link: bool,
        connected: set["Login"],
    ) -> None:
        self._authorizer = Authorizer(vhost, user_state, who, client, is_link)  # the parts of its session share it
        self.user_state = user_state
        self.is_link = is_link
        self.has_expired = False  # or it was dismissed
        self.ending = _EXPIRED  # why, for the client
        self.is_revoked = False  # the login would not be accepted again
        self.peer: Peer | None = None
        self.number = 0  # of the connection, as is the next
        self.since_ms = 0
        # The adapter sets these three. The session closes right after `on_expiry`.
        self.on_expiry: Callable[[], None] | None = None
        self.on_new_rights: Callable[[], None] | None = None  # after the site, not the client, has renewed the login
        self.on_excess: Callable[[float], None] | None = None  # it should publish nothing for so many seconds
        self._clock = clock
        self._vhost_name = vhost.name
        self._connected = connected
        self._timer: asyncio.TimerHandle | None = None
        self._assume(who)

    @property
    def is_dismissed(self) -> bool:
        """It was ended by an operator or by a change of users, and not by its time."""
        return self.ending != _EXPIRED

    def begin(self, close: Callable[[], None]) -> None:
        self._close = close
        self._connected.add(self)
        self.user_state.sessions += 1
        self._set_timer()

    def introduce(self, peer: Peer) -> None:
        """From now on it is listed among the site's connections."""
        self.peer, self.number, self.since_ms = peer, next(_numbers), self._clock.wall()

    def dismiss(self, why: str, is_revoked: bool = False) -> None:
        """Tell the client in its protocol's way, and close the session, which must be open."""
        self.has_expired, self.ending, self.is_revoked, close = True, why, is_revoked, self._close
        try:
            if self.on_expiry is not None:
                self.on_expiry()
        finally:
            close()

    def renew(self, who: Identity) -> None:
        self.check_current()
        if who.user != self.identity.user:
            raise Refused(Reason.DENIED, f"the new secret is for user {who.user!r}, not {self.identity.user!r}")
        who.check_vhost(self._vhost_name)
        self._assume(who)
        self._authorizer.assume(who)
        self._set_timer()

    def follow_clock(self) -> None:
        """After the wall clock, by which a login expires, has been set."""
        if self in self._connected:
            self._set_timer()

    def detach(self) -> None:
        """The client has gone, and the session only holds what it was given. It takes no place, and never expires."""
        self._connected.discard(self)
        self.on_expiry = self.on_excess = self.on_new_rights = None
        if self._timer is not None:
            self._timer.cancel()

    def end(self) -> None:
        self.detach()
        self.user_state.sessions -= 1
        del self._close

    def check_current(self) -> None:
        if self.has_expired:
            raise Refused(Reason.LOGIN, self.ending)

    def let_in(self, message: Message) -> None:
        """For each message that the authorizer has passed."""
        self.check_current()
        if message.properties or message.added or self.identity.stamp:
            self.stamp(message)
        if self.publishing is not None:
            self._spend(self.publishing, 1, len(message.body))

    def stamp_all(self, messages: list[Message]) -> None:
        """With `spend_on`, that is `let_in` for a batch. Their properties are searched for a forged stamp at once."""
        self.check_current()
        is_honest = not may_be_forged(b"".join([message.properties for message in messages]))
        for message in messages:
            self.stamp(message, is_honest)

    def spend_on(self, messages: list[Message]) -> None:
        if self.publishing is not None:
            self._spend(self.publishing, len(messages), sum([len(message.body) for message in messages]))

    def _spend(self, bucket: TokenBucket, count: int, size: int) -> None:
        bucket.spend(count, size)
        if (seconds := bucket.wait()) and self.on_excess is not None:
            self.on_excess(seconds)

    def stamp(self, message: Message, is_honest: bool = False) -> None:
        """`is_honest` says that its properties are known to hold no stamp."""
        who, authorizer = self.identity, self._authorizer
        # A client's `user_id` is checked by its protocol's server, but a site brings properties of any protocol.
        if authorizer.is_link and not who.trust_user_id:
            message.origin = message.origin or authorizer.client  # so that no server passes its properties on unread
            demote_user_id(message)
        if who.stamp:
            set_stamp(message, who.user, authorizer.client)
        elif not is_honest or message.added:
            clear_forgery(message, authorizer.is_operator or (authorizer.is_link and who.trust_user_id))

    def _assume(self, who: Identity) -> None:
        if who.expires_ms is not None and who.expires_ms <= self._clock.wall():
            raise Refused(Reason.LOGIN, _EXPIRED)
        self.identity = who
        self.publishing = self.user_state.bucket(True, who.publish_rate)
        self.delivery = self.user_state.bucket(False, who.delivery_rate)
        self.is_plain = who.grants is None and who.publish_rate is None and not who.stamp

    def _set_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self.identity.expires_ms is not None:
            left = self.identity.expires_ms - self._clock.wall()
            self._timer = self._clock.call_at(self._clock.now() + left, self._expire_if_due)

    def _expire_if_due(self) -> None:
        if self._clock.wall() < (self.identity.expires_ms or 0):
            self._set_timer()
        else:
            self.dismiss(_EXPIRED)
