"""A link's or a remote's `rate`."""

import asyncio
from typing import Final

from adapters.link.specs import Rate

_BURST_SECONDS: Final = 0.05


class Throttle:
    """A message passes whole and is paid for afterwards, so that none is too large to ever pass."""

    def __init__(self, rate: Rate) -> None:
        self._rate = rate
        self._now = asyncio.get_running_loop().time
        self._paid_at = 0.0

    def delay(self) -> float:
        return self._paid_at - self._now()

    def spend(self, size: int) -> None:
        cost = (size if self._rate.counts_bytes else 1) / self._rate.per_second
        self._paid_at = max(self._paid_at, self._now() - _BURST_SECONDS) + cost
