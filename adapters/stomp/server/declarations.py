"""The queue behind a destination, declared as a frame's headers describe it."""

import base64
import hashlib
import secrets
from typing import Any, Final

from msgspec import structs

from adapters.stomp.codec import StompError, shown, signed_number
from adapters.stomp.destinations import Destination, Kind, check_queue_name
from broker.api import Session
from broker.model.names import STOMP_SUBSCRIPTIONS
from broker.model.settings import Binding, QueueSettings
from broker.model.x_arguments import QUEUE_ARGUMENTS, STREAM_ARGUMENTS, is_stream, queue_settings, stream_settings

_QUEUE_HEADERS: Final = frozenset({"durable", "auto-delete", "exclusive", *QUEUE_ARGUMENTS})
# What may wait for a passing subscriber that acknowledges nothing. Unbounded, one stuck tab would fill the disk.
_LIVE_MESSAGES: Final = 250_000
_LIVE_BYTES: Final = 64 << 20


def flag(headers: dict[str, str], name: str, default: bool) -> bool:
    text = headers.get(name)
    if text is None:
        return default
    if text.lower() not in ("true", "false"):
        raise StompError(f"the header {name!r} must be true or false, not {shown(text)}")
    return text.lower() == "true"


def declare_named_queue(session: Session, name: str, headers: dict[str, str]) -> None:
    """A frame that says nothing about the queue takes it as it is."""
    if is_stream(headers):
        _declare_stream(session, name, headers, flag(headers, "durable", True))
    elif not session.has_queue(name) or not _QUEUE_HEADERS.isdisjoint(headers):
        durable = flag(headers, "durable", True)
        session.declare_queue(name, _settings(session.describe("queue", name), headers, durable, False, False))


def queue_to_consume(session: Session, destination: Destination, headers: dict[str, str], is_auto: bool) -> str:
    """Declares and binds what a SUBSCRIBE needs."""
    if destination.kind is Kind.QUEUE:
        declare_named_queue(session, destination.queue, headers)
    if destination.queue:
        return destination.queue
    # Before there is a queue to leave behind.
    session.check_subscribe(destination.exchange, destination.key)
    session.inspect_exchange(destination.exchange)
    if is_stream(headers):
        if not (name := check_queue_name(headers.get("x-queue-name", ""))):
            raise StompError("a stream for a topic or an exchange needs the header 'x-queue-name'")
        _declare_stream(session, name, headers, is_durable(headers))
        session.bind(Binding(destination.exchange, name, destination.key))
        return name
    lasting, durable = lasting_queue(session, destination, headers), is_durable(headers)
    name = lasting or STOMP_SUBSCRIPTIONS + secrets.token_urlsafe(16)
    if not lasting:
        session.adopt(name, destination.exchange)
    settings = _settings(session.describe("queue", name), headers, durable, not lasting, not durable)
    if is_auto and not lasting and settings.max_length is None and settings.max_bytes is None:
        settings = structs.replace(settings, max_length=_LIVE_MESSAGES, max_bytes=_LIVE_BYTES)
    session.declare_queue(name, settings)
    session.bind(Binding(destination.exchange, name, destination.key))
    return name


def is_durable(headers: dict[str, str]) -> bool:
    return flag(headers, "durable", flag(headers, "persistent", False))


def lasting_queue(session: Session, destination: Destination, headers: dict[str, str]) -> str:
    """The name by which a later connection finds a subscription to an exchange again, or "" if it cannot."""
    if name := headers.get("x-queue-name"):
        return check_queue_name(name)
    if not is_durable(headers):
        return ""
    if "id" not in headers:
        raise StompError("a durable subscription needs the header 'id'")
    # Stored queues bear this name, so the recipe must never change.
    name = STOMP_SUBSCRIPTIONS + _digest(destination.exchange.encode(), destination.key, headers["id"].encode())
    if not session.is_operator:  # each such user has ids of its own
        name += "." + _digest(session.identity.user.encode())
    session.adopt(name, destination.exchange)
    return name


def _digest(*parts: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(b"\0".join(parts)).digest()[:18]).decode()


def _declare_stream(session: Session, name: str, headers: dict[str, str], durable: bool) -> None:
    exclusive, auto_delete = flag(headers, "exclusive", False), flag(headers, "auto-delete", False)
    settings = stream_settings(session.describe("queue", name), durable, exclusive, auto_delete, _arguments(headers))
    session.streams.declare(name, settings)


def _settings(what: str, headers: dict[str, str], durable: bool, exclusive: bool, auto_delete: bool) -> QueueSettings:
    exclusive, auto_delete = flag(headers, "exclusive", exclusive), flag(headers, "auto-delete", auto_delete)
    return queue_settings(what, durable, exclusive, auto_delete, _arguments(headers))


def _arguments(headers: dict[str, str]) -> dict[str, Any]:
    """Headers are text, so each is read as the type that its argument has."""
    arguments: dict[str, Any] = {}
    for name, argument in (QUEUE_ARGUMENTS | STREAM_ARGUMENTS).items():
        if (text := headers.get(name)) is None:
            continue
        if argument.type is bool:
            arguments[name] = flag(headers, name, False)
        else:
            arguments[name] = signed_number(name, text) if argument.type is int else text
    return arguments
