"""Serving RabbitMQ's federation plugin as its upstream. `broker.model.rabbitmq_federation` keeps its bindings."""

from typing import Any, Final

from msgspec.structs import astuple, replace

from broker.api import LAST_RESORT
from broker.model.message import FederationHeader, Hop, Message

# They ride along through the other broker, so that a site which gets the message from there knows it again.
PATH_HEADER: Final = "x-crossdock-path"
TOUR_HEADER: Final = "x-crossdock-tour"  # a `FederationHeader`

_UPSTREAM_TYPE: Final = "x-federation-upstream"
_BUFFER_PREFIX: Final = "federation: "
_QUEUE_LINK_TAG: Final = b"federation-link-"


def exchange_type(declared: str) -> str:
    """What the plugin's own type holds back, the bindings that lead to it hold back here."""
    return "fanout" if declared == _UPSTREAM_TYPE else declared


def consumer_priority(tag: bytes, asked: int) -> int:
    """Its consumer is a link like ours. Were it taken for a worker, two links could pass work back and forth."""
    return LAST_RESORT if asked < 0 and tag.startswith(_QUEUE_LINK_TAG) else asked


def is_buffer(queue: str) -> bool:
    return queue.startswith(_BUFFER_PREFIX)


def path_value(origin: str, path: tuple[Hop, ...]) -> list[Any]:
    return [origin, [astuple(hop) if hop.key else astuple(hop)[:4] for hop in path]]


def leaving(message: Message, site: str, vhost: str) -> Message:
    """The message as it goes from one of the plugin's buffers."""
    federation_header = message.federation_header or FederationHeader("", 0)
    path = (*message.path, Hop(site, vhost, message.exchange, ""))
    added = {
        **(message.added or {}),
        PATH_HEADER: path_value(message.origin or site, path),
        TOUR_HEADER: [federation_header.store, federation_header.serial, federation_header.hops + 1],
    }
    return replace(message, added=added, amended=True)
