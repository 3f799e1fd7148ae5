"""The small row of a page, which is all that start-up reads of it."""

from msgspec import Struct


class PageSummary(Struct, array_like=True, gc=False):
    queue_id: int
    priority: int
    count: int = 0
    live: int = 0
    live_bytes: int = 0
    stamp: int = 0  # of the first entry
    expires: int = 0  # the earliest of any entry; 0 is never
    has_durable: bool = False
    has_transient: bool = False
    held: dict[int, int] = {}  # block number to the bytes that live entries hold there
    marks: bytes = b""  # four for each entry, little-endian; empty while all are zero
