"""The types of AMQP 1.0 that Python lacks."""

from typing import Any

from msgspec import Struct


class Symbol(Struct, frozen=True):
    name: str


class Timestamp(Struct, frozen=True):
    ms: int


class Encoded(Struct, frozen=True):
    """A value as it is on the wire. Decimals are read as this."""

    raw: bytes


class Described(Struct, frozen=True):
    descriptor: Any
    value: Any
