"""How many messages have passed lately."""

from collections import deque
from typing import Final

_SECONDS: Final = 10


class RateMeter:
    """Counts batches over the last ten seconds, without a timer. Times are the broker's, in milliseconds."""

    def __init__(self) -> None:
        self._seconds: deque[list[int]] = deque(maxlen=_SECONDS + 1)  # each a second, and its count

    def add(self, now: int, count: int) -> None:
        if self._seconds and self._seconds[-1][0] == now // 1000:
            self._seconds[-1][1] += count
        elif count:
            self._seconds.append([now // 1000, count])

    def count(self, now: int, seconds: int) -> int:
        """In this second and so many before it, which are at most ten."""
        first = now // 1000 - seconds
        return sum(count for second, count in self._seconds if second >= first)

    def per_second(self, now: int) -> float:
        return self.count(now, _SECONDS) / (_SECONDS + now % 1000 / 1000)
