"""When a site collects garbage. A collection pauses the loop for as long as it takes to look at each object.

So what has lasted is frozen, a part at a time, and is not looked at again until there is a sign of garbage among it.
"""

import asyncio
import gc
import sys
from typing import Any, Final

from broker.api import Broker, Session

# Messages in flight are many and short-lived, and hold no cycles.
# The middle generation is collected often: after thousands of connections it would otherwise pause the loop for long.
_THRESHOLDS: Final = (10_000, 1, 100)
_LOOK_SECONDS: Final = 10
# Memory is counted in the allocator's blocks, of which there are about two for each object that is looked at.
_GROWTH: Final = 1.1
_MOST_GARBAGE: Final = 0.2
_MOST_UNFROZEN: Final = 40_000
_BLOCKS_OF_A_CONNECTION: Final = 150
_BYTES_OF_A_BLOCK: Final = 100


class Collector:
    """For a site that has started. A closed connection is a cycle, and an old one, which the thresholds would miss."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._loop = asyncio.get_running_loop()
        self._is_closed = False
        self._frozen_sessions: set[Session] = set()
        self._closed_frozen = 0  # sessions that have closed since they were frozen
        self._at_freeze = self._fewest = self._at_thaw = self._at_look = sys.getallocatedblocks()
        gc.freeze()
        gc.set_threshold(*_THRESHOLDS)
        gc.callbacks.append(self._collected)
        gc.enable()

    def close(self) -> None:
        self._is_closed = True
        gc.callbacks.remove(self._collected)
        gc.unfreeze()  # a node that stands by again must be able to let go of this site

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            self.look()

    def look(self) -> None:
        """There is no collection while the number of objects is steady, or while a reload reads the file."""
        blocks = sys.getallocatedblocks()
        self._at_freeze, self._fewest = min(self._at_freeze, blocks), min(self._fewest, blocks)
        lasting, self._at_look = min(self._at_look, blocks), blocks
        self._count_closed()
        if not gc.isenabled():
            return
        has_closed = self._closed_frozen * _BLOCKS_OF_A_CONNECTION > blocks * _MOST_GARBAGE
        # For garbage of which there is no other sign.
        room = self._broker.limits.memory * 3 // 4
        is_large = lasting > self._at_thaw * _GROWTH and lasting * _BYTES_OF_A_BLOCK > room
        if has_closed or is_large:
            gc.unfreeze()
            gc.collect()
            self._freeze()
            self._closed_frozen, self._at_thaw = 0, self._at_freeze
        elif blocks > self._fewest * _GROWTH:
            self._collect()

    def _collected(self, phase: str, info: dict[str, Any]) -> None:
        """On any thread. Objects have just reached the old generation."""
        if phase == "stop" and info["generation"] == 1 and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._collect_if_grown)

    def _collect_if_grown(self) -> None:
        if not self._is_closed and gc.isenabled() and sys.getallocatedblocks() > self._at_freeze + _MOST_UNFROZEN:
            self._collect()

    def _collect(self) -> None:
        gc.collect()
        self._fewest = sys.getallocatedblocks()
        if self._fewest > self._at_freeze + _MOST_UNFROZEN:
            self._freeze()

    def _freeze(self) -> None:
        gc.freeze()
        self._count_closed()
        self._frozen_sessions = set(self._broker.sessions)
        self._at_freeze = self._fewest = sys.getallocatedblocks()

    def _count_closed(self) -> None:
        before = len(self._frozen_sessions)
        self._frozen_sessions &= self._broker.sessions
        self._closed_frozen += before - len(self._frozen_sessions)
