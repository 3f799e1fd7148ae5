"""The store: numbered rows of bytes, changed in atomic batches. Everything above it is the same for every kind."""

from collections.abc import Callable, Iterator
from typing import Final, Protocol

FORMAT_VERSION: Final = 1


class StoreError(Exception):
    """The store cannot be opened, or can no longer be trusted."""


class StoreFull(StoreError):
    """A commit failed for lack of space and changed nothing, so it may be tried again."""


class Store(Protocol):
    """All but `memory_bytes` and `free_bytes` are called from one thread at a time."""

    waits_for_disk: bool

    def scan(self, first: int, last: int) -> Iterator[tuple[int, bytes]]:
        """The rows numbered first to last, in order."""

    def read(self, rows: list[int]) -> dict[int, bytes]:
        """The rows that exist and can be read."""

    def commit(self, changes: dict[int, bytes | None]) -> None:
        """Write every row (None deletes it) or none, durably."""

    def rewrite(self, convert: Callable[[int, bytes], bytes]) -> None:
        """Replace every row with what `convert` makes of it, all or none, and keep nothing of the old ones."""

    def shrink(self, spare_bytes: int) -> bool:
        """Give some of the freed space beyond `spare_bytes` back to the system. True if there is more to give."""

    def free_bytes(self) -> int | None:
        """The room left to grow, if that is known. At 0 there may still be room to settle messages."""

    def memory_bytes(self) -> int:
        """How much of this process's memory the rows take."""

    def close(self) -> None: ...
