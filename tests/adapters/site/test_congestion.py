"""The congestion window on a model of a line: a bottleneck with a buffer of any depth, and a delay each way."""

import heapq
import random
from dataclasses import dataclass
from typing import NamedTuple

import pytest

from adapters.site.codec import FrameError
from adapters.site.congestion import FIRST_WINDOW, IDLE_WINDOW, CongestionWindow

KBIT = 125
TARGET = 0.6  # seconds of queue
OVERHEAD = 60  # of TCP and the WebSocket, for each packet


class Seen(NamedTuple):
    use: float  # the share of the time in which the line carried something
    usual_queue: float  # in seconds, the median
    longest_queue: float


@dataclass
class Model:
    """A sender that always has more, and asks for confirmations as a connection does."""

    rate: float  # bytes a second
    round_trip: float
    offset: float = 0  # of the receiver's clock
    drift: float = 0
    jitter: float = 0.002
    seed: int = 1

    def __post_init__(self):
        self.window, self.now = CongestionWindow(), 0.0
        self._random, self._confirmations = random.Random(self.seed), []
        self._free_at = self._arrived_at = self._confirmed_at = 0.0
        self._unconfirmed = 0

    def run(self, seconds):
        start, end, crossings = self.now, self.now + seconds, []
        busy = min(max(self._free_at - start, 0), seconds)
        while self.now < end:
            while (has_room := self.window.room(self.now) > 0) or self.window.should_ask(0):
                crossings.append(self._send(self.window.piece if has_room else 8))
            assert self._confirmations, "the sender waits for a confirmation that it has not asked for"
            self.now, count, arrival = heapq.heappop(self._confirmations)
            self.window.confirmed(count, arrival, self.now)
        busy += sum(max(min(until, end) - since, 0) for _, since, until in crossings)
        queues = sorted(since - sent for sent, since, _ in crossings)
        return Seen(busy / seconds, queues[len(queues) // 2], queues[-1])

    def _send(self, size):
        asks, since = self.window.should_ask(size), max(self.now, self._free_at)
        self.window.sent(size, asks, self.now)
        self._free_at = since + (size + OVERHEAD) / self.rate
        self._arrived_at = max(self._arrived_at, self._free_at + self._one_way())
        self._unconfirmed += 1
        if asks:
            self._confirmed_at = max(self._confirmed_at + 1e-9, self._arrived_at + self._one_way())
            by_their_clock = int((self._arrived_at * (1 + self.drift) + self.offset) * 1000) / 1000
            heapq.heappush(self._confirmations, (self._confirmed_at, self._unconfirmed, by_their_clock))
            self._unconfirmed = 0
        return self.now, since, self._free_at

    def _one_way(self):
        return self.round_trip / 2 + self._random.uniform(0, self.jitter)


def is_well_used(seen):
    """The longest queue follows the emptying of the line, after which a whole window leaves at once."""
    return seen.use > 0.95 and TARGET / 2 <= seen.usual_queue <= 1.5 * TARGET and seen.longest_queue < 3 * TARGET


@pytest.mark.parametrize("round_trip", [0.002, 0.05, 0.6])
@pytest.mark.parametrize("kbit", [64, 1000, 10_000, 100_000])
def test_the_line_is_busy_and_its_queue_is_near_the_target(kbit, round_trip):
    line = Model(kbit * KBIT, round_trip, seed=kbit)
    assert line.run(10).longest_queue < 2 * TARGET
    assert is_well_used(line.run(130))


@pytest.mark.parametrize("round_trip", [0.002, 0.6])
def test_the_slowest_line_has_a_few_pieces_in_its_queue(round_trip):
    line = Model(8 * KBIT, round_trip)
    assert line.run(20).longest_queue < 1.5 * FIRST_WINDOW / line.rate
    seen = line.run(300)
    assert seen.use > 0.95 and seen.usual_queue < 2 and seen.longest_queue < 3.5


@pytest.mark.parametrize("round_trip", [0.002, 0.05])
def test_the_fastest_line_is_busy_within_the_largest_window(round_trip):
    line = Model(1_000_000 * KBIT, round_trip)
    line.run(2)
    seen = line.run(5)
    assert seen.use > 0.95 and seen.longest_queue < TARGET
    assert line.window.size == 16 << 20


@pytest.mark.parametrize("kbit", [64, 1000])
def test_a_round_trip_of_seconds_still_uses_most_of_the_line(kbit):
    line = Model(kbit * KBIT, 2)
    line.run(20)
    seen = line.run(200)
    assert seen.use > 0.8 and seen.usual_queue < TARGET


@pytest.mark.parametrize(("before", "after"), [(10_000, 64), (1000, 64), (256, 64), (64, 10_000)])
def test_the_window_follows_a_change_of_speed(before, after):
    line = Model(before * KBIT, 0.1)
    line.run(30)
    line.rate = after * KBIT
    line.run(line.window.in_flight / line.rate + 10)  # what has left cannot be called back
    assert is_well_used(line.run(100))


@pytest.mark.parametrize("kbit", [64, 1000])
@pytest.mark.parametrize(("before", "after"), [(0.05, 0.6), (1.2, 0.05)])
def test_the_window_follows_a_change_of_route(kbit, before, after):
    line = Model(kbit * KBIT, before)
    line.run(30)
    line.round_trip = after
    line.run(70)
    assert is_well_used(line.run(130))


def test_a_longer_route_is_not_taken_for_a_queue_for_long():
    line = Model(1000 * KBIT, 0.05)
    line.run(30)
    line.round_trip = 1.2
    assert line.run(30).use < 0.5
    line.run(40)
    assert line.run(130).use > 0.7


@pytest.mark.parametrize(("offset", "drift"), [(-1e6, 0), (1e9, 0), (0, 0.001), (0, -0.001)])
def test_the_clocks_need_not_agree(offset, drift):
    line = Model(64 * KBIT, 0.6, offset, drift)
    line.run(3000)
    assert is_well_used(line.run(300))


def test_jitter_is_not_taken_for_a_full_line():
    line = Model(1000 * KBIT, 0.6, jitter=0.2)
    line.run(30)
    seen = line.run(200)
    assert seen.use > 0.8 and seen.usual_queue < TARGET


def test_a_large_window_is_not_trusted_after_a_pause():
    line = Model(100_000 * KBIT, 0.05)
    line.run(5)
    window = line.window
    window.confirmed(len(window.packets), line.now, line.now)
    assert window.room(line.now + 1) > 1 << 20
    assert window.room(line.now + 10) == IDLE_WINDOW


def test_whatever_times_are_reported_the_window_stays_within_its_bounds():
    choose, window, now = random.Random(1), CongestionWindow(), 0.0
    for _ in range(5000):
        window.sent(choose.choice([8, window.piece]), choose.random() < 0.5, now)
        now += choose.choice([0, 0.001, 100])
        if choose.random() < 0.2:
            window.confirmed(choose.randint(1, len(window.packets)), choose.choice([0, now, 1e12]), now)
        assert 1 << 10 <= window.size <= 16 << 20
        assert window.in_flight == sum(packet[0] for packet in window.packets)


def test_no_more_can_be_confirmed_than_was_sent():
    window = CongestionWindow()
    window.sent(100, True, 0)
    with pytest.raises(FrameError, match="more packets are confirmed than were sent"):
        window.confirmed(2, 1, 1)
