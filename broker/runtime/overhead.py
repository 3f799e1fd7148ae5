"""What the process takes beside messages: code, caches, connections, queues, and the index of what is on disk.

None of that is counted piece by piece. It is what remains of the process's resident size.
"""

import sys
from typing import Final

_WINDOW_MS: Final = 1000


class Overhead:
    def __init__(self) -> None:
        self.latest = 0  # 0 where the process cannot be measured
        self.lasting = 0  # the least of the last second or two, and so without the copies that a commit makes
        self._least = self._least_before = 0
        self._window_began = 0
        self._objects_when_full = 0

    def note(self, size: int, now: int) -> None:
        self.latest = size
        if now - self._window_began >= _WINDOW_MS:
            self._least_before, self._least, self._window_began = self._least or size, size, now
        self._least = min(self._least or size, size)
        self.lasting = min(self._least_before or size, self._least)

    def room_for_messages(self, limit: int) -> int:
        """Five sixteenths are for connections' input and output and for commits, as far as that leaves an eighth."""
        return max(limit * 11 // 16 - self.latest, min(limit // 8, limit * 7 // 8 - self.lasting), limit // 32)

    def is_crowding(self, limit: int) -> bool:
        """It leaves messages and connections no more than they need."""
        return self.latest > limit * 13 // 16

    def is_full(self, limit: int) -> bool:
        """It must not grow. Python may keep the memory of objects that have gone, so their number counts too."""
        if self.lasting <= limit * 13 // 16 or self.latest <= limit * 7 // 8:
            self._objects_when_full = 0
            return False
        objects = sys.getallocatedblocks()
        self._objects_when_full = self._objects_when_full or objects
        return objects * 10 >= self._objects_when_full * 9
