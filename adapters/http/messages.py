"""Messages as JSON: those that a client publishes in a batch, and those that it gets."""

from datetime import datetime
from typing import Annotated, Any

from msgspec import Meta, Raw, Struct, field

from broker.model.message import MAX_TTL_MS


class Draft(Struct, forbid_unknown_fields=True):
    """A message to publish. What it leaves out comes from the request's URL and headers."""

    body: Raw = field(default_factory=Raw)
    body_base64: bytes | None = None
    id: str = ""
    topic: str | None = None
    key: str | None = None
    content_type: str = ""
    content_encoding: str = ""
    headers: dict[str, Any] = {}
    reply_to: str = ""
    correlation_id: str = ""
    expiration: Annotated[int, Meta(ge=0, le=MAX_TTL_MS)] | None = None
    priority: Annotated[int, Meta(ge=0, le=255)] | None = None
    retain: bool | None = None


class Delivery(Struct, omit_defaults=True):
    """A message as a subscriber gets it. It has `body` if that is UTF-8, and else `body_base64`."""

    exchange: str
    key: str
    topic: str | None = None
    id: str | None = None
    content_type: str = ""
    content_encoding: str = ""
    headers: dict[str, str] = {}
    reply_to: str = ""
    correlation_id: str = ""
    expiration: int | None = None
    priority: int = 0
    timestamp: int | None = None
    type: str = ""
    app_id: str = ""
    user_id: str = ""
    retained: bool = False
    redelivered: bool | None = None
    deliveries: int | None = None
    receipt: str = ""
    sequence: int | None = None
    time: datetime | None = None
    body: str | None = None
    body_base64: bytes | None = None
