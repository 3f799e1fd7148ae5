"""The memory for all that clients have sent and the site has not yet stored. Who has no room is not read.

Room is taken as bytes arrive, so a slow line holds only what it has carried. A connection is read while the rest of its
message would fit. Beyond the room, one connection at a time may finish its message: the one that has waited longest.
"""

import asyncio
from collections.abc import Callable
from typing import Final

from broker.api import Broker

MOST_READ: Final = 256_000
FREE_BYTES: Final = 4 << 10  # so much needs no room, and so acknowledgements, pings and small messages never wait

_SMALL_BYTES: Final = 32 << 10
_MEDIUM_BYTES: Final = 256 << 10
_PROGRESS_BYTES: Final = 1 << 10


class InputRoom:
    """Counts unfinished and postponed input, and keeps the line of those who wait to be read."""

    def __init__(self, broker: Broker) -> None:
        self.used = 0  # without the finisher's
        self.finisher: InputShare | None = None
        self.waiting: dict[InputShare, None] = {}
        self.was_refused = False  # someone who cannot wait found no room, since this was last reset
        self._broker = broker
        self._backpressure = broker.backpressure
        self._is_finishing = False  # the last finisher's message waits for its commit
        self._is_due = False
        broker.backpressure.input_held = self.held

    def size(self) -> int:
        return self._backpressure.input_bytes

    def held(self) -> int:
        return self.used + (0 if self.finisher is None else self.finisher.held)

    def read_bytes(self, share: "InputShare") -> int:
        """How much to read at a time. What a read brings is held, room or not, so reads shrink as the room does."""
        if share is self.finisher:
            return MOST_READ
        left = self._backpressure.input_bytes - self.used
        return max(min(left // (16 + 2 * len(self.waiting)), MOST_READ), FREE_BYTES)

    def has_room_for(self, share: "InputShare") -> bool:
        """Larger messages leave some room for smaller ones."""
        eighths = 8 if share.needed <= _SMALL_BYTES else 7 if share.needed <= _MEDIUM_BYTES else 6
        return share is self.finisher or self.used + share.needed - share.unfinished < self.size() * eighths // 8

    def admits(self, share: "InputShare") -> bool:
        """It may become the finisher by this."""
        if self.has_room_for(share):
            return True
        if self.finisher is not None or self._is_finishing or next(iter(self.waiting), share) is not share:
            return False
        self.finisher = share
        self.give_back(share.counted)
        share.counted = 0
        return True

    def give_back(self, size: int) -> None:
        self.used -= size
        if self.waiting and not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_soon(self.wake)

    def keep_until_stored(self, size: int) -> None:
        """A commit copies what it writes, so large messages must not come in faster than they are stored."""
        self.used += size
        self._broker.after_commit(lambda: self.give_back(size))

    def finish(self, is_large: bool) -> None:
        self.finisher, self._is_finishing = None, is_large
        self._broker.after_commit(self._finished) if is_large else self.give_back(0)

    def wake(self) -> None:
        self._is_due = False
        for share in list(self.waiting):
            if share in self.waiting and self.admits(share):
                del self.waiting[share]
                share.resume()

    def _finished(self) -> None:
        self._is_finishing = False
        self.give_back(0)


class InputShare:
    """One connection's or request's part of that room."""

    def __init__(self, room: InputRoom, resume: Callable[[], None]) -> None:
        self.resume = resume  # called when its wait is over
        self.unfinished = 0
        self.needed = 0  # what `unfinished` will come to, as far as is known
        self.held = 0  # with what is whole, and postponed
        self.counted = 0
        self.stalled_seconds = 0.0  # the connection adds to it
        self._room = room
        self._progress = 0

    def update(self, unfinished: int, needed: int, postponed: int = 0, is_published: bool = False) -> None:
        """`is_published` if what it no longer holds has gone into the next commit."""
        room, held = self._room, unfinished + postponed
        # What it holds also shrinks a little within a message, as frames lose their headers.
        freed, has_finished = self.held - held, 2 * unfinished < self.unfinished
        self._progress += unfinished - self.unfinished
        if has_finished or not self.unfinished or abs(self._progress) >= _PROGRESS_BYTES:
            self._progress, self.stalled_seconds = 0, 0.0
        self.unfinished, self.needed, self.held = unfinished, max(needed, unfinished), held
        is_large = is_published and freed > _MEDIUM_BYTES
        if room.finisher is self:
            if postponed > _MEDIUM_BYTES or not (has_finished or freed > held or self.needed <= FREE_BYTES):
                return
            room.finish(is_large)
        elif is_large:
            room.keep_until_stored(freed)
        counted = max(unfinished - FREE_BYTES, 0) + postponed
        if counted < self.counted:
            room.give_back(self.counted - counted)
        else:
            room.used += counted - self.counted
        self.counted = counted

    def note_progress(self, size: int) -> None:
        """For bytes that have arrived and cannot be seen yet."""
        self._progress += size
        if self._progress >= _PROGRESS_BYTES:
            self._progress, self.stalled_seconds = 0, 0.0

    def may_read(self, joins_line: bool = True) -> bool:
        """If not, `resume` is called when its turn comes. One that could not use a turn now must not join the line."""
        room = self._room
        if self.needed <= FREE_BYTES or (room.admits(self) if joins_line else room.has_room_for(self)):
            self.leave_line()
            return True
        if joins_line:
            room.waiting[self] = None
        else:
            self.leave_line()
        return False

    def is_waiting(self) -> bool:
        return self in self._room.waiting

    def leave_line(self) -> None:
        if self.is_waiting():
            del self._room.waiting[self]
            self._room.give_back(0)

    def close(self) -> None:
        self.leave_line()
        self.update(0, 0)
