"""A message as the core, the store and the site protocol see it: a neutral envelope around raw bytes."""

from enum import IntEnum
from typing import Annotated, Any, Final

from msgspec import Meta, Struct

MAX_KEY: Final = 65_535
MAX_TTL_MS: Final = 10 * 365 * 86_400_000

Key = Annotated[bytes, Meta(max_length=MAX_KEY)]
Clock = Annotated[int, Meta(ge=0)]


class Hop(Struct, array_like=True, frozen=True, gc=False):
    """A link took the message from this place."""

    site: str
    vhost: str
    exchange: str
    link: str  # SITE/NAME, the site being the one whose route file names the link
    key: bytes = b""  # kept only by a link that leads back to the same exchange


class FederationKind(IntEnum):
    """What a message that crosses a federation link is for."""

    PUBLISH = 0
    REPLY = 1  # it goes back the way that its request came, to the address in its own exchange and key
    SNAPSHOT = 2  # a retained value, for a site that has an older one


class FederationHeader(Struct, array_like=True, frozen=True, gc=False):
    """A message's way through federated exchanges. Its store and serial are the same on every path."""

    store: Annotated[str, Meta(max_length=64)]  # where it set out; "" if that was another kind of broker
    serial: Annotated[int, Meta(ge=0)]
    hops: Annotated[int, Meta(ge=0, le=255)] = 0  # so many of the last in `Message.path` were made by federation
    kind: FederationKind = FederationKind.PUBLISH


class Message(Struct, array_like=True, omit_defaults=True, gc=False):
    """Shared between queues once published, so change a copy (`msgspec.structs.replace`), never the message.

    Stored and sent as an array: new fields go at the end, with a default.
    """

    exchange: str
    key: Key
    body: bytes
    format: int = 0  # which protocol wrote `properties`; see broker.model.properties
    properties: bytes = b""
    id: bytes = b""
    persistent: bool = False
    amended: bool = False  # `id`, `ttl_ms` or `added` now differ from what `properties` says
    origin: str = ""  # the site of first publication, once the message has crossed a link
    path: tuple[Hop, ...] = ()
    sender: str = ""  # the publishing client's id, for subscribers that do not want their own messages
    retain: bool = False
    priority: Annotated[int, Meta(ge=0, le=255)] = 0
    ttl_ms: Annotated[int, Meta(ge=-1, le=MAX_TTL_MS)] = -1  # from when it enters a queue; -1 is for ever
    attempt: Annotated[int, Meta(ge=0)] = 0  # new at each dead-lettering or parking, so dedup lets it pass again
    added: dict[str, Any] | None = None  # headers set on the way; they hide the publisher's of the same name
    more_keys: tuple[Key, ...] = ()  # further routing keys (AMQP's CC and BCC)
    minted: bytes = b""  # an id that its publisher was told of, which becomes `id` at the first link
    federation_header: FederationHeader | None = None
    version: tuple[Clock, str] | None = None  # of a retained value, with its site; the highest wins


Version = tuple[int, str]


def size_of(message: Message) -> int:
    """What it counts toward a stream's bytes."""
    return len(message.body) + len(message.key) + len(message.properties)
