"""Logins to the dashboard, each known by two secrets.

One is a cookie, which no script can read. A browser sends a cookie to every port of a host, though, and with requests
that other pages make. So the other, the proof, stays with the dashboard's own origin and travels in a header.
"""

import hashlib
import math
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Final

from broker.api import Broker
from broker.model.errors import Refused
from broker.model.identity import Identity

if TYPE_CHECKING:
    from fastapi import Request

PROOF_HEADER: Final = "X-Crossdock-Session"
LIFETIME_SECONDS: Final = 7 * 86_400
IDLE_SECONDS: Final = 12 * 3600
MOST: Final = 1000
MOST_FOR_A_USER: Final = 20


@dataclass(slots=True)
class _Session:
    who: Identity
    ends_ms: float  # by the wall clock, as is the next
    used_ms: int


class DashboardSessions:
    """The open logins to the dashboard. They are in memory only, so a restart ends them."""

    def __init__(self, broker: Broker, review: Callable[[Identity], Identity], most: int = MOST) -> None:
        """`review` gives an earlier login today's rights, or raises Refused."""
        self._broker = broker
        self._review = review
        self._most = most
        self._open: dict[bytes, _Session] = {}

    def cookie_name(self, request: "Request") -> str:
        """Sites on one host share the browser's cookies, so each needs a name of its own."""
        place = f"{self._broker.site} {request.headers.get('host')}"
        return f"crossdock-{hashlib.sha256(place.encode()).hexdigest()[:8]}"

    def open(self, who: Identity) -> tuple[str, str]:
        """The cookie and the proof."""
        self.sweep()
        own = [key for key, session in self._open.items() if session.who.user == who.user]
        if (has_too_many := len(own) >= MOST_FOR_A_USER) or len(self._open) >= self._most:
            del self._open[min(own if has_too_many else self._open, key=lambda key: self._open[key].used_ms)]
        cookie, proof, now = secrets.token_urlsafe(32), secrets.token_urlsafe(32), self._broker.clock.wall()
        ends_ms = min(now + LIFETIME_SECONDS * 1000, who.expires_ms or math.inf)
        self._open[_key(cookie, proof)] = _Session(who, ends_ms, now)
        return cookie, proof

    def find(self, request: "Request") -> Identity | None:
        session = self._open.get(self._key_in(request))
        if session is None or not self._holds(session):
            self.end(request)
            return None
        session.used_ms = self._broker.clock.wall()
        return session.who

    def end(self, request: "Request") -> None:
        self._open.pop(self._key_in(request), None)

    def sweep(self) -> None:
        """Also for each change of users, so that a session does not come back with a user who does."""
        self._open = {key: session for key, session in self._open.items() if self._holds(session)}

    def _key_in(self, request: "Request") -> bytes:
        return _key(request.cookies.get(self.cookie_name(request), ""), request.headers.get(PROOF_HEADER, ""))

    def _holds(self, session: _Session) -> bool:
        now = self._broker.clock.wall()
        if now >= min(session.ends_ms, session.used_ms + IDLE_SECONDS * 1000):
            return False
        try:
            return self._review(session.who) == session.who
        except Refused:
            return False


def _key(cookie: str, proof: str) -> bytes:
    """A digest, so that the time of a look-up tells nothing of the secrets."""
    return hashlib.sha256(f"{cookie} {proof}".encode()).digest()
