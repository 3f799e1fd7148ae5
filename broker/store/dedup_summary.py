"""The small row of a segment of dedup ids."""

from msgspec import Struct


class Segment(Struct, array_like=True):
    number: int  # of this row, and of the first of its parts
    owner: str
    tag: int
    end: int  # the ordinal after its last
    count: int
    spans: list[tuple[int, int]] = []  # the first ordinal and the time of each; none until all its parts are written
