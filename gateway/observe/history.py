"""What a site keeps of its figures: the recent past, so that charts are not empty on arrival, and running sums."""

import asyncio
from array import array
from collections import deque
from collections.abc import Callable
from typing import Final

from msgspec import Struct

from broker.api import Broker
from broker.inspect import views
from broker.inspect.turns import VIEWED, gathered, in_turns
from broker.inspect.views import QueueView
from gateway.links.manager import Links
from gateway.routes.model import AppliedRoutes, Serve

SAMPLE_SECONDS: Final = 5
COARSE_SECONDS: Final = 120
POINTS: Final = 720  # an hour of samples, and a day of coarse points
_QUICK_SAMPLES: Final = 5  # a second apart, so that a site which has just started has something to show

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
        self._reading: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._timer = asyncio.get_running_loop().call_soon(self._sample)

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._reading is not None:
            self._reading.cancel()

    def past(self, seconds: int) -> Series:
        clock = self._broker.clock
        return self._timeline.past(seconds, clock.now() / 1000, clock.wall() / 1000)

    def _sample(self) -> None:
        self._samples += 1
        pause = 1 if self._samples <= _QUICK_SAMPLES else SAMPLE_SECONDS
        self._timer = asyncio.get_running_loop().call_later(pause, self._sample)
        is_wanted = any(Serve.ADMIN in listener.serve for listener in self._applied.routes.listeners)
        if is_wanted and (self._reading is None or self._reading.done()):
            self._reading = asyncio.create_task(self._add_reading())

    async def _add_reading(self) -> None:
        reading = await _read(self._broker, self._links)
        self._timeline.add(self._broker.clock.now() / 1000, reading)


async def _read(broker: Broker, links: Links) -> dict[str, float]:
    total, backlogs = await views.totals(broker), links.backlogs()
    reports, sites = await gathered(backlogs.reports(), VIEWED), links.sites()
    ages = [report.oldest_ms / 1000 for report in reports] + [other.oldest_seconds_to for other in sites]
    return {
        "queued": total.published,
        "delivered": total.delivered,
        "moved": links.moved(),
        "dropped": broker.drops.by_cause.total(),
        "visitors_rate": sum(other.rate_to + other.rate_from for other in sites),
        "ready": total.ready,
        "unacknowledged": total.unacknowledged,
        "backlog": sum(report.backlog for report in reports) + sum(other.backlog_to for other in sites),
        "parked": backlogs.parked(),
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
        self._counted: dict[int, tuple[int, int, int]] = {}  # by each queue's number
        self._lock = asyncio.Lock()

    async def read(self, broker: Broker, take: Callable[[list[QueueView]], None]) -> None:
        """Brings `sums` up to date, and passes every queue to `take`, a few at a time."""
        async with self._lock:
            counted, gains = {}, [0, 0, 0]
            async for vhost, queues in views.queues_in_turns(broker):
                async for some in in_turns(
                    (views.queue_view(vhost, each, broker.clock.now()) for each in queues), VIEWED
                ):
                    take(some)
                    for view in some:
                        if any(now := (view.published, view.delivered, view.acknowledged)):
                            counted[view.number], before = now, self._counted.get(view.number, (0, 0, 0))
                            gains = [gain + count - last for gain, count, last in zip(gains, now, before, strict=True)]
            self._counted, self.sums = counted, [sum(pair) for pair in zip(self.sums, gains, strict=True)]
