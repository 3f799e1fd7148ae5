"""The small row of a segment of dedup ids."""

from typing import Final

from msgspec import Struct

PARTS: Final = 256
ARCHIVED: Final = -1


class Segment(Struct, array_like=True, eq=False):
    number: int  # of this row, and of the first of its parts
    owner: str
    tag: int  # its name in its window's index, or ARCHIVED
    end: int  # the ordinal after its last
    count: int
    spans: list[tuple[int, int]] = []  # the first ordinal and the time of each; none unless all its parts are there
    parts: int = PARTS
    has_filter: bool = False
