"""What clients send. A single PUT and an entry of a definitions file have the same form, but for the names."""

from typing import Any

from msgspec import Struct

from adapters.amqp.errors import AmqpError
from adapters.amqp.tables import MAX_DEPTH, decode_table, encode_table
from adapters.http.errors import invalid
from gateway.admin.rabbitmq_api.calls import Json

# Erlang writes an empty table as an empty list.
FieldTable = dict[str, Any] | list[Any] | None
Tags = str | list[str] | None


class VhostMetadata(Struct):
    description: str | None = None
    tags: Tags = None
    default_queue_type: str | None = None


class VhostForm(VhostMetadata):
    name: str = ""
    metadata: VhostMetadata | None = None
    tracing: bool = False
    protected_from_deletion: bool = False
    limits: FieldTable = None


class UserForm(Struct):
    name: str = ""
    password: str | None = None
    password_hash: str | None = None
    tags: Tags = None
    limits: FieldTable = None


class PermissionForm(Struct):
    configure: str
    write: str
    read: str
    user: str = ""
    vhost: str = ""


class TopicPermissionForm(Struct):
    exchange: str
    write: str
    read: str
    user: str = ""
    vhost: str = ""


class _Declared(Struct):
    name: str = ""
    vhost: str = ""
    durable: bool = False
    auto_delete: bool = False
    arguments: FieldTable = None


class ExchangeForm(_Declared):
    type: str = "direct"
    internal: bool = False


class QueueForm(_Declared):
    type: str | None = None


class BindingForm(Struct):
    vhost: str = ""
    source: str = ""
    destination: str = ""
    destination_type: str = "queue"
    routing_key: str | None = None
    arguments: FieldTable = None


def tags_in(tags: Tags) -> tuple[str, ...]:
    words = tags.split(",") if isinstance(tags, str) else tags or ()
    return tuple(dict.fromkeys(filter(None, (word.strip() for word in words))))


def table_in(given: FieldTable, what: str) -> Json:
    """Only what an AMQP client could have sent too."""
    if not given:
        return {}
    try:
        if isinstance(given, dict) and decode_table(encode_table(given)) == given:
            return given
    except (AmqpError, ValueError):
        pass
    limits = f"names of at most 255 bytes, whole numbers of at most 64 bits, and at most {MAX_DEPTH} levels"
    raise invalid(f"{what} must be an object with {limits}")
