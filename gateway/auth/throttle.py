"""Slows the guessing of passwords, without a way to lock a user out from somewhere else."""

import asyncio
import time
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from ipaddress import IPv6Address
from typing import Final, TypeVar

from adapters.transport.log_limit import host_of
from gateway.auth.errors import Rejected

K = TypeVar("K")
V = TypeVar("V")

_LONGEST_WAIT_SECONDS: Final = 5.0
_MOST_WAITING: Final = 1024
_MOST_WAITING_EACH: Final = 64
_MOST_KEPT: Final = 20_000
_RECENT_MISTAKES: Final = 4
_TOO_MANY: Final = "too many failed logins from this address; try again later"


def origin_of(address: str) -> str:
    """The host, or for IPv6 its network, in which anyone can pick any address."""
    host = host_of(address)
    try:
        full = IPv6Address(host) if ":" in host else None
    except ValueError:
        full = None
    return host if full is None else str(full.ipv4_mapped or f"{int(full) >> 64:x}/64")


@dataclass(slots=True)
class _Record:
    free: int
    seconds_each: float
    paid_off_at: float = 0.0
    waiting: int = 0
    mistakes: deque[bytes] = field(default_factory=lambda: deque(maxlen=_RECENT_MISTAKES))

    def wait(self, now: float) -> float:
        return self.paid_off_at - now - (self.free - 1) * self.seconds_each

    def charge(self, now: float) -> None:
        self.paid_off_at = max(self.paid_off_at, now) + self.seconds_each


class LoginThrottle:
    """Makes an address wait after too many wrong passwords.

    The wait comes before the check. After it, a guesser would take a late answer for a no and not stay for it.
    """

    def __init__(self, at_one_user: tuple[int, float] = (10, 2.0), at_any_user: tuple[int, float] = (100, 0.2)) -> None:
        """Each limit says how many wrong guesses are free, and the seconds in which one more is earned."""
        self._at_one_user = at_one_user
        self._at_any_user = at_any_user
        self._by_user: OrderedDict[tuple[str, str], _Record] = OrderedDict()
        self._by_origin: OrderedDict[str, _Record] = OrderedDict()
        self._regulars: OrderedDict[tuple[str, str], None] = OrderedDict()  # who has logged in from where
        self._under_way: dict[tuple[str, str], set[bytes]] = {}
        self._waiting = 0

    async def wait_for_turn(self, origin: str, user: str) -> None:
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        while record := self._obstacle(origin, user):
            now = time.monotonic()
            is_crowded = self._waiting >= _MOST_WAITING or record.waiting >= _MOST_WAITING_EACH
            if is_crowded or now + record.wait(now) > deadline:
                raise Rejected(_TOO_MANY)
            self._waiting += 1
            record.waiting += 1
            try:
                await asyncio.sleep(max(record.wait(now), 0.01))
            finally:
                self._waiting -= 1
                record.waiting -= 1

    @contextmanager
    def under_way(self, origin: str, user: str, login: bytes) -> Iterator[None]:
        """Guesses that are sent all at once would otherwise be in the queue before the first has failed."""
        logins = self._under_way.setdefault((origin, user), set())
        if login in logins:
            yield
            return
        if len(logins) >= self._at_one_user[0]:
            raise Rejected(_TOO_MANY)
        logins.add(login)
        try:
            yield
        finally:
            logins.discard(login)
            if not logins:
                del self._under_way[origin, user]

    def passed(self, origin: str, user: str) -> None:
        _keep(self._regulars, (origin, user), None)

    def failed(self, origin: str, user: str, login: bytes) -> bool:
        """False for the same mistake again. That is no guess: a device with an old password must not slow its fleet."""
        record = _keep(self._by_user, (origin, user), _Record(*self._at_one_user))
        if login in record.mistakes:
            return False
        record.mistakes.append(login)
        record.charge(time.monotonic())
        _keep(self._by_origin, origin, _Record(*self._at_any_user)).charge(time.monotonic())
        return True

    def _obstacle(self, origin: str, user: str) -> _Record | None:
        shared = None if (origin, user) in self._regulars else self._by_origin.get(origin)
        records = (self._by_user.get((origin, user)), shared)
        return next((record for record in records if record and record.wait(time.monotonic()) > 0), None)


def _keep(table: OrderedDict[K, V], key: K, new: V) -> V:
    value = table.setdefault(key, new)
    table.move_to_end(key)
    if len(table) > _MOST_KEPT:
        table.popitem(last=False)
    return value
