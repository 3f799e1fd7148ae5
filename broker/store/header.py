"""The store's first row."""

import secrets
from typing import Final

from msgspec import Struct

_SERIAL_JUMP_BITS: Final = 36


class StoreHeader(Struct):
    """The one row that every commit rewrites: the store's id, its site, its counters and its clock."""

    store_id: str
    site: str
    now: int  # site time at the last commit
    wall: int  # the wall clock at that moment
    dedup_seed: int
    commits: int = 0
    last_serial: int = 0
    last_row: int = 0
    stopped_cleanly: bool = True
    crashed_at_serial: int = 0  # messages up to here may have been delivered without a stored trace

    def begin_run(self) -> None:
        """Jump ahead at random, so that not even a restored copy of this store hands out a serial twice."""
        if not self.stopped_cleanly:
            self.crashed_at_serial = self.last_serial
        self.stopped_cleanly = False
        self.last_serial += (1 << 32) + secrets.randbits(_SERIAL_JUMP_BITS)
