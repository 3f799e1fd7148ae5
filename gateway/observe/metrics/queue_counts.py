"""What lasts from one scrape to the next. It is apart so that a site loads Prometheus's client only when scraped."""

import asyncio
from typing import Final

from broker.api import Broker
from broker.inspect import views
from broker.inspect.views import QueueView

_QUEUES_IN_A_TURN: Final = 1000


class QueueCounts:
    """The messages that all queues took, delivered and had acknowledged.

    A sum over the queues would fall when one is deleted, so the sums grow by what each has gained.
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
