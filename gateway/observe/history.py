"""What a site keeps of its figures: the recent past, so that charts are not empty on arrival, and running sums."""

import asyncio
from array import array
from collections import deque
from typing import Final

from msgspec import Struct

from broker.api import Broker
from broker.inspect import views
from broker.inspect.views import QueueView
from gateway.links.manager import Links
from gateway.routes.model import AppliedRoutes, Serve

SAMPLE_SECONDS: Final = 5
COARSE_SECONDS: Final = 120
POINTS: Final = 720  # an hour of samples, and a day of coarse points
_QUICK_SAMPLES: Final = 5  # a second apart, so that a site which has just started has something to show
_QUEUES_IN_A_TURN: Final = 1000

_COUNTS: Final = ("queued", "delivered", "moved", "dropped")  # read as running counts, and kept as rates
_RATES: Final = (*_COUNTS, "visitors_rate")
_LEVELS: Final = ("ready", "unacknowledged", "backlog", "parked", "oldest_seconds", "connections", "consumers")
_NAMES: Final = _RATES + _LEVELS


class Series(Struct):
    """The points of a chart: their times, and a list of values for each figure."""

    step_seconds: int
    times: list[float]  # seconds since 1970
    series: dict[str, list[float]]


class Timeline:
    """Turns readings into points. A coarse point has the mean of its samples' rates, and the peak of their levels."""

    def __init__(self) -> None:
        # Each row is the time, and then a figure for each name.
        self._fine: deque[array[float]] = deque(maxlen=POINTS)
        self._coarse: deque[array[float]] = deque(maxlen=POINTS)
        self._gathered: list[list[float]] = []
        self._before: tuple[float, dict[str, float]] | None = None

    def add(self, now: float, reading: dict[str, float]) -> None:
        """`now` is steady time, in seconds."""
        before, self._before = self._before, (now, reading)
        if before is None or now <= before[0]:
            return
        # A count falls when its queue or link goes.
        rates = [max(reading[name] - before[1][name], 0) / (now - before[0]) for name in _COUNTS]
        row = [now, *rates, *(reading[name] for name in _NAMES[len(_COUNTS) :])]
        self._fine.append(array("d", row))
        self._gathered.append(row)
        if len(self._gathered) * SAMPLE_SECONDS >= COARSE_SECONDS:
            self._coarse.append(array("d", _summary(self._gathered)))
            self._gathered = []

    def past(self, seconds: int, now: float, wall: float) -> Series:
        """Times are told by the wall clock as it stands, so one that was set meanwhile bends no chart."""
        is_fine = seconds <= SAMPLE_SECONDS * POINTS or len(self._fine) < POINTS
        ring, step_seconds = (self._fine, SAMPLE_SECONDS) if is_fine else (self._coarse, COARSE_SECONDS)
        rows = [row for row in ring if row[0] >= now - seconds]
        series = {name: [round(row[column], 2) for row in rows] for column, name in enumerate(_NAMES, 1)}
        return Series(step_seconds, [round(row[0] - now + wall, 1) for row in rows], series)


class Sampler:
    """Samples the site's figures while a listener serves `admin`."""

    def __init__(self, broker: Broker, links: Links, applied: AppliedRoutes) -> None:
        self._broker = broker
        self._links = links
        self._applied = applied
        self._timeline = Timeline()
        self._samples = 0
        self._timer: asyncio.Handle | None = None

    def start(self) -> None:
        self._timer = asyncio.get_running_loop().call_soon(self._sample)

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def past(self, seconds: int) -> Series:
        clock = self._broker.clock
        return self._timeline.past(seconds, clock.now() / 1000, clock.wall() / 1000)

    def _sample(self) -> None:
        self._samples += 1
        pause = 1 if self._samples <= _QUICK_SAMPLES else SAMPLE_SECONDS
        self._timer = asyncio.get_running_loop().call_later(pause, self._sample)
        if any(Serve.ADMIN in listener.serve for listener in self._applied.routes.listeners):
            self._timeline.add(self._broker.clock.now() / 1000, _read(self._broker, self._links))


def _read(broker: Broker, site_links: Links) -> dict[str, float]:
    total, links, sites = views.totals(broker), site_links.statuses(), site_links.sites()
    ages = [link.oldest_seconds for link in links] + [other.oldest_seconds_to for other in sites]
    return {
        "queued": total.published,
        "delivered": total.delivered,
        "moved": sum(link.moved for link in links),
        "dropped": broker.drops.by_cause.total(),
        "visitors_rate": sum(other.rate_to + other.rate_from for other in sites),
        "ready": total.ready,
        "unacknowledged": total.unacknowledged,
        "backlog": sum(link.backlog for link in links) + sum(other.backlog_to for other in sites),
        "parked": sum(link.in_parking for link in links),
        "oldest_seconds": max(ages, default=0),
        "connections": total.connections,
        "consumers": total.consumers,
    }


def _summary(rows: list[list[float]]) -> list[float]:
    times, *columns = zip(*rows, strict=True)
    rates, levels = columns[: len(_RATES)], columns[len(_RATES) :]
    return [times[-1], *(sum(column) / len(rows) for column in rates), *(max(column) for column in levels)]


class QueueCounts:
    """The messages that all queues took, delivered and had acknowledged.

    A sum over the queues would fall when one is deleted, so the sums grow by what each has gained.
    It is not in `metrics.py`, so that a site loads Prometheus's client only when it is scraped.
    """

    def __init__(self) -> None:
        self.sums = [0, 0, 0]
        self._counted: dict[tuple[str, str], tuple[int, int, int]] = {}
        self._lock = asyncio.Lock()

    async def read(self, broker: Broker) -> list[QueueView]:
        """Brings `sums` up to date, and returns every queue."""
        async with self._lock:
            listed, counted = [], {}
            places = [(vhost, name) for vhost in views.vhosts(broker) for name in views.queue_names(broker, vhost)]
            gains = [0, 0, 0]
            for number, place in enumerate(places, 1):
                if (view := views.queue(broker, *place)) is not None:
                    listed.append(view)
                    if any(now := (view.published, view.delivered, view.acknowledged)):
                        counted[place], before = now, self._counted.get(place, (0, 0, 0))
                        for index, count in enumerate(now):
                            gains[index] += count - before[index] if count >= before[index] else count
                if not number % _QUEUES_IN_A_TURN:
                    await asyncio.sleep(0)
            self._counted, self.sums = counted, [sum(pair) for pair in zip(self.sums, gains, strict=True)]
            return listed
