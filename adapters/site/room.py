"""The memory that the connections to all other sites share, whichever site has dialled."""

import asyncio
from typing import Final

from adapters.link.waiting import is_set_within
from broker.api import Broker

_MIB: Final = 1 << 20
_STREAM_BYTES: Final = 256 << 10  # of a zstd stream that is in use, at either end
_LOOK_SECONDS: Final = 0.25
_SMALL_PIECE: Final = 32 << 10
_FEWEST_STREAMS: Final = 16
_LEAST_UNSENT: Final = 32 * _MIB


class Tally:
    """Bytes by who holds them."""

    def __init__(self) -> None:
        self.total = 0
        self.by_holder: dict[object, int] = {}

    def set(self, holder: object, size: int) -> None:
        self.total += size - self.by_holder.pop(holder, 0)
        if size:
            self.by_holder[holder] = size

    def largest(self) -> object:
        return max(self.by_holder, key=self.by_holder.__getitem__)


class SiteRoom:
    """Counts what is half received or unsent, and lets messages in no faster than the store takes them."""

    def __init__(self, broker: Broker) -> None:
        self.unfinished = Tally()  # frames, by connection
        self.unsent = Tally()  # frames without messages, likewise
        self.for_rate = Tally()  # messages that wait for a user's rate, by site
        self.streams = 0  # of zstd, in both directions
        self.turn = asyncio.Lock()  # of those who wait to bring more in
        self._broker = broker

    @property
    def most_unfinished(self) -> int:
        """Beside one frame."""
        return self._broker.limits.memory // 8

    @property
    def most_unsent(self) -> int:
        return max(self._broker.limits.memory // 4, _LEAST_UNSENT)

    @property
    def most_for_rate(self) -> int:
        return self._broker.limits.memory // 4

    @property
    def most_streams(self) -> int:
        return max((self._broker.limits.memory - 96 * _MIB) // 4 // _STREAM_BYTES, _FEWEST_STREAMS)

    def largest_piece(self, sites: int) -> int:
        """For a new connection, beside so many. Each holds a few packets on their way through its socket."""
        return max(self._broker.limits.memory // 128 // max(sites, 1), _SMALL_PIECE)

    def is_backed_up(self, more: int = 0) -> bool:
        """Whether the store should catch up before so many more bytes come in."""
        uncommitted = self._broker.uncommitted
        return uncommitted > 0 and uncommitted + more > 2 * self._broker.backpressure.commit_bytes

    async def catch_up(self, more: int = 0) -> None:
        """It waits for one commit at most, so that clients who keep the store busy shut no site out.

        On a full disk it does not wait, since only the other sites' answers may free room there.
        """
        if self.is_backed_up(more) and not self._broker.is_disk_full:
            stored = asyncio.Event()
            self._broker.after_commit(stored.set)
            while not (await is_set_within(stored, _LOOK_SECONDS) or self._broker.is_disk_full):
                pass
