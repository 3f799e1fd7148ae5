"""The store: numbered rows of bytes, changed in atomic batches. Everything above it is the same for every kind."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Final, Protocol

FORMAT_VERSION: Final = 2


class StoreError(Exception):
    """The store cannot be opened, or can no longer be trusted."""


class StoreFull(StoreError):
    """A commit failed for lack of space and changed nothing, so it may be tried again."""


class StoreInUse(StoreError):
    """Another process holds the store."""


class Deposed(StoreError):
    """This node must serve no longer. The store is sound, so the node may wait for it again and load it anew."""


def check_format(version: int, where: object) -> None:
    if version > FORMAT_VERSION:
        raise StoreError(
            f"the store {where} has format {version}, newer than format {FORMAT_VERSION} that this crossdock reads; "
            "upgrade crossdock"
        )


@dataclass(frozen=True, slots=True)
class StoreStatus:
    """What a store is, and what its commit means."""

    kind: str  # memory, sqlite or postgres
    text: str  # a sentence on what a confirm means
    location: str = ""  # without a login
    copies: int = 1  # how many machines have a commit when it returns
    problem: str = ""
    encrypted: bool = False
    # The rest is for PostgreSQL.
    node: str = ""
    epoch: int = 0  # rises each time a node takes the store
    standby_nodes: tuple[str, ...] = ()
    replicas: int = 0  # servers that follow the database now, synchronous or not
    reconnects: int = 0
    went_back_at: float | None = None  # in seconds since 1970

    @property
    def is_replicated(self) -> bool:
        return self.copies > 1


class Store(Protocol):
    """`check`, `status`, `tail_room`, `memory_bytes` and `free_bytes` never wait, and are called on the event loop.
    The others are called from one thread at a time.
    """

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
        return False

    def tail_room(self) -> int:
        """How many bytes its tail rows may take. With 0, each commit changes the rows themselves."""
        return 0

    def free_bytes(self) -> int | None:
        """The room left to grow, if that is known. At 0 there may still be room to settle messages."""
        return None

    def memory_bytes(self) -> int:
        """How much of this process's memory the rows take."""
        return 0

    def check(self) -> None:
        """Raise `Deposed` if another node may have the store. It also shows the store that the event loop runs."""
        return

    def status(self) -> StoreStatus: ...

    def close(self) -> None: ...
