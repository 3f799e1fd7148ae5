"""How many bytes may be on the line, unconfirmed. It is measured, so that nothing needs setting.

What has left this process cannot be overtaken, whether it waits in the kernel, a proxy or a modem. So the window holds
what the line carries in a round trip and a fraction of a second more. The other site reports when each packet arrived.
The shortest delay so far is that of an empty line, and any more is a queue. The two clocks need not agree.
"""

import math
from collections import deque
from typing import Final

from adapters.site.codec import FrameError
from adapters.site.frames import LARGEST_PIECE

FIRST_WINDOW: Final = 4 << 10
IDLE_WINDOW: Final = 16 << 10  # the most that is still trusted after a pause, since a line can change
_SMALLEST: Final = 1 << 10
_NEARLY_EMPTY: Final = 256
_LARGEST: Final = 16 << 20
_SMALLEST_PIECE: Final = 512
_STEP_SECONDS: Final = 0.25  # of the line's time, at most, between two confirmations while it is full
_QUEUE_SECONDS: Final = 0.6
_UNUSED_SECONDS: Final = 2.0
# If the line never seems empty for so long, its route may have changed or a clock drifted. It is emptied to find out.
_DOUBT_SECONDS: Final = 60.0


class CongestionWindow:
    """One direction of a connection. Times are in seconds."""

    def __init__(self, size: int = FIRST_WINDOW) -> None:
        self.size = size
        self.largest_piece = LARGEST_PIECE
        self.in_flight = 0
        # Of each packet in flight: its size, when it left, what was in flight then, when the first of that left,
        # and the window's size then.
        self.packets: deque[tuple[int, float, int, float, int]] = deque()
        self._shortest_trip = math.inf
        self._last_arrival = math.inf
        self._unasked = 0
        self._base = math.inf
        self._doubted_since = math.inf
        self._is_emptying = False
        self._used_at = -math.inf

    @property
    def limit(self) -> int:
        return _NEARLY_EMPTY if self._is_emptying else self.size

    @property
    def _steps(self) -> float:
        """Into which a window is cut. On a long line a large one would leave as a burst, and look like a queue."""
        trip = 0 if self._shortest_trip == math.inf else self._shortest_trip
        return min(max((trip + _QUEUE_SECONDS) / _STEP_SECONDS, 4), 16)

    @property
    def piece(self) -> int:
        """How much one link may send in its turn."""
        return max(min(int(self.limit / self._steps / 1.5), self.largest_piece, LARGEST_PIECE), _SMALLEST_PIECE)

    def next_size(self, overdue_before: float) -> int:
        """For the next connection. If a line has become too slow for a piece to arrive in time, no report says so."""
        size = min(self.size, IDLE_WINDOW)
        is_stuck = self.in_flight >= _SMALLEST_PIECE and self.packets[0][1] < overdue_before
        return max(size // 4, _SMALLEST) if is_stuck else size

    def room(self, now: float) -> int:
        if self.size > IDLE_WINDOW and (unused := now - self._used_at) > _UNUSED_SECONDS:
            self.size, self._used_at = max(self.size >> int(min(2 * unused, 32)), IDLE_WINDOW), now
        return self.limit - self.in_flight

    def should_ask(self, size: int, has_more: bool = True) -> bool:
        """Whether a packet of this size should ask to be confirmed at once. `has_more` says that others wait."""
        limit = self.limit
        return (has_more or self.in_flight + size > limit // 2) and self._unasked + size >= limit / self._steps

    def sent(self, size: int, has_asked: bool, now: float) -> None:
        self.in_flight += size
        self._unasked = 0 if has_asked else self._unasked + size
        self.packets.append((size, now, self.in_flight, self.packets[0][1] if self.packets else now, self.size))
        if self.in_flight > self.size // 8:
            self._used_at = now

    def confirmed(self, count: int, arrived_at: float, now: float) -> None:
        """So many more packets have arrived, the last of them at this time by the other site's clock."""
        packets = self.packets
        if count > len(packets):
            raise FrameError("more packets are confirmed than were sent")
        before = self.in_flight
        for _ in range(count - 1):
            self.in_flight -= packets.popleft()[0]
        size, sent_at, flight, first_sent_at, window = packets.popleft()
        self.in_flight -= size
        self._unasked = min(self._unasked, self.in_flight)
        queue = self._queue_seconds(arrived_at - sent_at, flight - size, now)
        round_trip = max(now - sent_at, 0.001)
        rate = flight / max(round_trip, sent_at - first_sent_at)
        interval, self._last_arrival = arrived_at - self._last_arrival, arrived_at
        if queue > _QUEUE_SECONDS / 4 and interval > _STEP_SECONDS / 4:  # they came at the line's own pace
            rate = max(rate, (before - self.in_flight) / interval)
        self._shortest_trip = min(self._shortest_trip, round_trip)
        fitting = int(rate * (max(round_trip - queue, 0) + _QUEUE_SECONDS))
        if queue > _QUEUE_SECONDS:
            self.size = max(min(self.size, fitting), self.size // 2, _SMALLEST)
        else:
            if queue < _QUEUE_SECONDS / 4 and flight > window * 3 // 4:  # a long line fills sooner so
                fitting = max(fitting, 2 * flight)
            self.size = min(max(self.size, min(fitting, 4 * flight)), _LARGEST)

    def _queue_seconds(self, delay: float, ahead: int, now: float) -> float:
        if delay < self._base or (self._is_emptying and ahead < _NEARLY_EMPTY):
            self._base, self._is_emptying = delay, False
        queue = delay - self._base
        self._doubted_since = math.inf if queue < _QUEUE_SECONDS / 8 else min(self._doubted_since, now)
        self._is_emptying = now - self._doubted_since > _DOUBT_SECONDS
        return queue
