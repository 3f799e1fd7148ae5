"""The memory for all that waits to be sent to clients. A large body counts once, however many wait for it.

A message may take two thirds of the room that is left, so large ones on slow lines always leave some for small ones.
"""

import asyncio
from collections.abc import Callable
from typing import Final

LARGE_BODY: Final = 32 << 10  # from this size on a body is shared, and not copied for each client

_MOST_BATCH: Final = 1 << 20
_MOST_BACKLOG: Final = 8 << 20
_KEY_BYTES: Final = 64

BodyKey = tuple[int, bytes, bytes]
_UNSHARED: Final[BodyKey] = (0, b"", b"")


class SharedBody:
    """A large body that is being sent."""

    def __init__(self, body: bytes, cost: int) -> None:
        self.body = body
        self.cost = cost
        self.holders = 0
        self.is_text: bool | None = None  # for whoever finds out first


class OutputRoom:
    """Counts unsent output, and keeps the line of the deliveries that wait for room."""

    def __init__(self) -> None:
        self.size = 0
        self.used = 0
        self.congested = 0  # the connections whose sockets are full
        self.refused = 0  # the cost of the largest at-most-once message that found no room, until it is reset
        self.waiting: dict[Callable[[], None], tuple[int, BodyKey]] = {}  # whom to call, and for what
        self._bodies: dict[BodyKey, SharedBody] = {}
        self._is_due = False

    def is_tight(self) -> bool:
        """Until it is, a batch needs no check, whatever it ends with."""
        return self.used * 2 > self.size

    def batch(self) -> int:
        """How much one connection may be given at a time. It shrinks with each that does not keep up."""
        return max(min((self.size - self.used) // (8 + 8 * self.congested), _MOST_BATCH), 1)

    def backlog_limit(self) -> int:
        """Past this, a congested connection's at-most-once messages are dropped. They make way for those who wait."""
        return 0 if self.waiting else min((self.size * 3 // 4 - self.used) // 2, _MOST_BACKLOG)

    def fits(self, cost: int) -> bool:
        return cost * 3 < (self.size - self.used) * 2

    def must_wait(self, body: bytes, wake: Callable[[], None]) -> bool:
        """If true, `wake` is called once there may be room for this message."""
        if self._admits(body):
            return False
        self.waiting[wake] = self._cost(body), _key(body) if len(body) >= LARGE_BODY else _UNSHARED
        return True

    def must_wait_for(self, cost: int, wake: Callable[[], None]) -> bool:
        """Likewise, for messages that have yet to be read."""
        if self.fits(cost):
            return False
        self.waiting[wake] = cost, _UNSHARED
        return True

    def wait(self, body: bytes) -> "asyncio.Future[None] | None":
        """As `must_wait`, for a coroutine. It should let go of the message before it awaits this."""
        if self._admits(body):
            return None
        woken: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        def wake() -> None:
            if not woken.done():
                woken.set_result(None)

        self.must_wait(body, wake)
        woken.add_done_callback(lambda _: self.waiting.pop(wake, None))  # it may be cancelled
        return woken

    def refuses(self, body: bytes) -> bool:
        """For a message that cannot wait."""
        if self._admits(body):
            return False
        self.refused = max(self.refused, self._cost(body), 1)
        return True

    def give_back(self, size: int) -> None:
        self.used -= size
        if self.waiting and not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_soon(self.wake)

    def share(self, body: bytes) -> SharedBody:
        """Each reader of a stream or the store has a copy of its own, so equal bodies are shared too."""
        shared = self._find(body)
        if shared is None:
            shared = SharedBody(body, self._cost(body))
            self._bodies.setdefault(_key(body), shared)
            self.used += shared.cost
        shared.holders += 1
        return shared

    def release(self, shared: SharedBody) -> None:
        shared.holders -= 1
        if not shared.holders:
            if self._bodies.get(key := _key(shared.body)) is shared:
                del self._bodies[key]
            shared.body = b""
            self.give_back(shared.cost)

    def wake(self) -> None:
        """In the order in which they came, and no more than can be served."""
        self._is_due, promised = False, 0
        for wake, (cost, key) in list(self.waiting.items()):
            needed = 0 if key in self._bodies else cost
            if self.fits(promised + needed) and self.waiting.pop(wake, None) is not None:
                promised += needed
                wake()

    def _admits(self, body: bytes) -> bool:
        if not self.is_tight() or self.fits(self._cost(body)):
            return True
        return len(body) >= LARGE_BODY and self.fits(0) and self._find(body) is not None

    def _cost(self, body: bytes) -> int:
        """One that is too large for `limits.memory` must still get through."""
        return min(len(body), self.size // 3)

    def _find(self, body: bytes) -> SharedBody | None:
        shared = self._bodies.get(_key(body))
        return shared if shared is not None and (shared.body is body or shared.body == body) else None


def _key(body: bytes) -> BodyKey:
    return len(body), body[:_KEY_BYTES], body[-_KEY_BYTES:]
