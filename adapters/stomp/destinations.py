"""Destinations, as RabbitMQ spells them, to and from exchanges and keys."""

import re
from enum import Enum
from typing import Final

from msgspec import Struct

from adapters.stomp.codec import StompError, shown
from broker.model.settings import TOPIC_EXCHANGE

_MAX_NAME: Final = 255  # what AMQP can name
# Only what `escape` writes is read back, so any other percent sign stands for itself.
_ESCAPED: Final = re.compile(rb"%(2[5F]|[0189A-F][0-9A-F])")
_TO_ESCAPE: Final = re.compile("[%/\0-\x1f\udc80-\udcff]")


class DestinationType(Enum):
    """What a destination is, for a broker that cannot tell from its name."""

    QUEUE = "queue"
    TOPIC = "topic"


class Kind(Enum):
    TOPIC = "/topic/"
    QUEUE = "/queue/"  # created at first use
    EXCHANGE = "/exchange/"
    EXISTING_QUEUE = "/amq/queue/"
    REPLY_QUEUE = "/reply-queue/"
    TEMP_QUEUE = "/temp-queue/"


TEMP_QUEUE: Final = Kind.TEMP_QUEUE.value


class Destination(Struct, frozen=True):
    kind: Kind
    exchange: str
    key: bytes
    queue: str = ""  # for the kinds that name one


def parse_destination(text: str) -> Destination:
    if text and not text.startswith("/"):
        return _queue(Kind.QUEUE, text)
    kind = next((kind for kind in Kind if text.startswith(kind.value)), None)
    if kind is None:
        raise StompError(f"unknown destination {shown(text)}; start it with one of {', '.join(k.value for k in Kind)}")
    rest = text[len(kind.value) :]
    name, slash, key = rest.partition("/")
    if not name:
        raise StompError(f"the destination {shown(text)} lacks a name")
    if kind in (Kind.REPLY_QUEUE, Kind.TEMP_QUEUE):
        return _queue(kind, rest)
    if "/" in key or (slash and kind is not Kind.EXCHANGE):
        raise StompError(f"the destination {shown(text)} has a slash too many; part words with '.', or write %2F")
    if kind is Kind.EXCHANGE:
        return Destination(kind, _name(name), _unescape(key))
    return Destination(kind, TOPIC_EXCHANGE, _unescape(name)) if kind is Kind.TOPIC else _queue(kind, name)


def type_in_name(text: str) -> DestinationType | None:
    """What another broker's destination is by its prefix. None for a bare name."""
    if text.startswith((Kind.TOPIC.value, Kind.EXCHANGE.value, "topic://")):
        return DestinationType.TOPIC
    is_queue = text.startswith((Kind.QUEUE.value, Kind.EXISTING_QUEUE.value, Kind.REPLY_QUEUE.value, "queue://"))
    return DestinationType.QUEUE if is_queue else None


def format_destination(exchange: str, key: bytes) -> str:
    if not exchange:
        return Kind.QUEUE.value + escape(key)
    if exchange == TOPIC_EXCHANGE and key:
        return Kind.TOPIC.value + escape(key)
    return Kind.EXCHANGE.value + escape(exchange.encode()) + (f"/{escape(key)}" if key else "")


def reply_destination(queue: str) -> str:
    return Kind.REPLY_QUEUE.value + escape(queue.encode())


def escape(name: bytes) -> str:
    return _TO_ESCAPE.sub(lambda found: f"%{ord(found[0]) & 0xFF:02X}", name.decode(errors="surrogateescape"))


def check_queue_name(name: str) -> str:
    if len(name.encode()) > _MAX_NAME:
        raise StompError(f"the queue name {shown(name)} is longer than {_MAX_NAME} bytes")
    return name


def _queue(kind: Kind, text: str) -> Destination:
    name = _name(text)
    # A reply address may stand for a topic, and so be as long as one.
    return Destination(kind, "", name.encode(), name if kind is Kind.REPLY_QUEUE else check_queue_name(name))


def _name(text: str) -> str:
    try:
        return _unescape(text).decode()
    except UnicodeDecodeError:
        raise StompError(f"the name {shown(text)} is not UTF-8 once its percent escapes are read") from None


def _unescape(text: str) -> bytes:
    return _ESCAPED.sub(lambda found: bytes([int(found[1], 16)]), text.encode())
