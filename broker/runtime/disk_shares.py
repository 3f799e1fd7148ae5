"""Who gets the last of the store's room.

Once room is short, each queue and stream may grow by a quarter of what is left. That share shrinks as the room does, so
the room never runs out, and a queue whose consumers keep up is never held back.
"""

from collections.abc import Callable, Iterable
from typing import Final, Protocol

STORED_OVERHEAD: Final = 150  # what a message takes in the store beside its body, roughly
_SHARES: Final = 4


class Holder(Protocol):
    """A queue or a stream."""

    place: str

    def stored_bytes(self) -> int: ...
    def is_bounded(self) -> bool: ...


class DiskShares:
    """Shares the last of the store's room among the queues and streams."""

    def __init__(self) -> None:
        self.holders: Callable[[], Iterable[Holder]] = tuple
        self.cause = ""  # "" while there is room for all
        self._sizes: dict[Holder, int] = {}  # when room became short
        self._largest: set[Holder] = set()  # those that took the room, and so have had their share from publishers
        self._publisher_share = self._link_share = 0

    def begin(self, cause: str, for_publishers: int, for_links: int) -> None:
        """Or go on, with so many bytes left."""
        if not self.cause:
            self._sizes = {holder: size for holder in self.holders() if (size := holder.stored_bytes())}
            most = max(self._sizes.values(), default=0)
            self._largest = {each for each, size in self._sizes.items() if size * 2 >= most and not each.is_bounded()}
        self.cause = cause
        self._publisher_share, self._link_share = max(for_publishers, 0) // _SHARES, max(for_links, 0) // _SHARES

    def end(self) -> None:
        self.cause, self._sizes, self._largest = "", {}, set()

    def obstacle(self, holders: Iterable[Holder], is_link: bool, onward: Iterable[Holder] = ()) -> str:
        """Why a message for all of these must wait, or "". A publisher is not told of others' queues.

        `onward` are those where it would go if it died. Few may, so only their growth since the shortage began counts.
        """
        full = next((holder for holder in holders if self._has_had_its_share(holder, is_link)), None)
        full = full or next((holder for holder in onward if self._has_grown_by_its_share(holder, is_link)), None)
        if full is None:
            return ""
        return f"{self.cause}, and {full.place} has taken its share of the room" if is_link else self.cause

    def held_back(self) -> list[Holder]:
        """Those whose publishers wait."""
        return [holder for holder in self.holders() if self._has_had_its_share(holder, False)]

    def _has_had_its_share(self, holder: Holder, is_link: bool) -> bool:
        if not self.cause:
            return False
        if holder in self._largest and not is_link:
            return holder.stored_bytes() > self._publisher_share
        return self._has_grown_by_its_share(holder, is_link)

    def _has_grown_by_its_share(self, holder: Holder, is_link: bool) -> bool:
        growth = holder.stored_bytes() - self._sizes.get(holder, 0)
        return growth > (self._link_share if is_link else self._publisher_share)
