"""How the core's message holds the sections of an AMQP 1.0 message."""

from msgspec import Struct


class Sections(Struct, array_like=True, gc=False):
    """All of a message but its body, as it was encoded. In MessagePack, it is the properties of the core's message."""

    header: bytes = b""
    annotations: bytes = b""
    properties: bytes = b""
    application: bytes = b""
    lead: bytes = b""  # what goes before the body; empty if the body is whole sections
    footer: bytes = b""
    size: int = 0  # of the body that these came with
    delivery: bytes = b""  # the delivery annotations, which only the stream protocol gives back


class Released(Struct):
    """The form of release 0.1.0, whose stores and sites may hold it: sections among neutral properties.

    The core and the other protocols read it as any neutral message, so no start has to rewrite it.
    """

    sections: Sections | None = None
    verbatim_part: tuple[int, bytes] = (0, b"")  # the delivery annotations, after their position
    reply_queue: str = ""
    reply_key: bytes = b""
    user_id: str = ""
