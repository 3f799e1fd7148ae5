"""How many messages a sender claims, and how long it lets them wait for company."""

import math
from collections.abc import Callable
from typing import Final

from adapters.link.contract import Delivery
from adapters.link.rate_meter import RateMeter
from adapters.link.specs import USUAL_PRIORITY
from adapters.site import frames
from adapters.site.linked_site import LinkedSite

_SMALLEST_WINDOW: Final = 256
_WINDOW_SECONDS: Final = 3  # the window is twice what was answered in so long
_LINGER_BYTES: Final = 64 << 10  # more company would save nothing


class MessageWindow:
    """What is claimed can neither expire nor be overtaken, so a slow line claims little."""

    def __init__(self, most: int) -> None:
        self.size = 0
        self._most = most
        self._answered = RateMeter()

    def adapt(self, now: int, answered: int) -> bool:
        """True if its size has changed."""
        self._answered.add(now, answered)
        wanted = max(2 * self._answered.count(now, _WINDOW_SECONDS), _SMALLEST_WINDOW)
        before, self.size = self.size, min(1 << math.ceil(math.log2(wanted)), self._most)
        return self.size != before


class Linger:
    """Holds a link's messages back for its remote's `linger`, so that they share packets. `wake` sends them."""

    def __init__(self, peer: LinkedSite, sending: frames.Sending, wake: Callable[[], None]) -> None:
        self.is_allowed = bool(sending.linger_ms) and sending.is_patient and sending.priority <= USUAL_PRIORITY
        self.is_on = False
        self._peer = peer
        self._linger_ms = sending.linger_ms
        self._wake = wake

    def is_pointless(self, added: list[Delivery], waiting_bytes: int) -> bool:
        """Whether enough has gathered, or one of the latest might expire."""
        return waiting_bytes >= _LINGER_BYTES or (self.is_allowed and any(map(self._expires_soon, added)))

    def begin(self, waited_ms: int) -> None:
        self.is_on = True
        self._peer.linger(self.release, max(self._linger_ms - waited_ms, 0) / 1000)

    def release(self) -> None:
        self.is_on = False
        self._wake()

    def _expires_soon(self, delivery: Delivery) -> bool:
        return 0 <= delivery.message.ttl_ms < delivery.age_ms + 2 * self._linger_ms
