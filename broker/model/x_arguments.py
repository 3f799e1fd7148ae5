"""RabbitMQ's `x-` arguments, which AMQP and STOMP share, as settings. Unknown ones are ignored, as they are there.

`what` names the queue or exchange in an error: see `Session.describe`.
"""

from collections.abc import Collection
from enum import Enum
from typing import Any, Final

from broker.model.errors import Inequivalent, Reason, Refused
from broker.model.message import MAX_TTL_MS
from broker.model.settings import (
    CLASSIC,
    NO_DELIVERY_LIMIT,
    QUORUM,
    Declaration,
    ExchangeSettings,
    ExchangeType,
    Overflow,
    QueueSettings,
)
from broker.model.stream_settings import STREAM, StreamSettings, parse_span

STREAM_OFFSET: Final = "x-stream-offset"
DEAD_LETTER_STRATEGY: Final = "x-dead-letter-strategy"
# They change nothing here, but RabbitMQ refuses a declaration that gives one of them another value.
ONLY_COMPARED: Final = (
    "x-queue-mode",
    "x-queue-version",
    "x-queue-leader-locator",
    "x-queue-master-locator",
    "x-quorum-initial-group-size",
    "x-max-in-memory-length",
    "x-max-in-memory-bytes",
    "x-initial-cluster-size",
    "x-stream-max-segment-size-bytes",
)

_LARGEST: Final = (1 << 63) - 1
_LONGEST_DEAD_LETTER_KEY: Final = 255
_AT_MOST_ONCE: Final = "at-most-once"
_AT_LEAST_ONCE: Final = "at-least-once"
_OVERFLOWS: Final = {
    "drop-head": Overflow.DROP_OLDEST,
    "reject-publish": Overflow.REJECT,
    "reject-publish-dlx": Overflow.REJECT_AND_DEAD_LETTER,
}
_ARGUMENT_OF_SETTING: Final = {
    "alternate": "alternate-exchange",
    "kind": "x-queue-type",
    "keep_all": "x-queue-type",
    "ttl_ms": "x-message-ttl",
    "unused_ms": "x-expires",
    "max_age_ms": "x-max-age",
    "discard_new": "x-overflow",
    "max_length": "x-max-length",
    "max_bytes": "x-max-length-bytes",
    "overflow": "x-overflow",
    "max_priority": "x-max-priority",
    "single_consumer": "x-single-active-consumer",
    "max_deliveries": "x-delivery-limit",
    "dead_letter_exchange": "x-dead-letter-exchange",
    "dead_letter_key": "x-dead-letter-routing-key",
    "at_least_once": DEAD_LETTER_STRATEGY,
}

_NOT_FOR_STREAMS: Final = (
    "x-message-ttl",
    "x-expires",
    "x-overflow",
    "x-max-priority",
    "x-queue-mode",
    "x-single-active-consumer",
    "x-delivery-limit",
    "x-dead-letter-exchange",
    "x-dead-letter-routing-key",
)


class Arguments:
    def __init__(self, table: dict[str, Any], what: str) -> None:
        self._table = table
        self._what = what

    def number(self, name: str, least: int = 0, most: int = _LARGEST) -> int | None:
        if name not in self._table:
            return None
        value = self._table[name]
        if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
            raise self.invalid(name, f"expected a whole number from {least} to {most}, not {value!r:.100}")
        return value

    def text(self, name: str, choices: Collection[str] = ()) -> str | None:
        if name not in self._table:
            return None
        value = self._table[name]
        if not isinstance(value, str) or (choices and value not in choices):
            raise self.invalid(name, f"expected {' or '.join(choices) or 'text'}, not {value!r:.100}")
        return value

    def flag(self, name: str) -> bool:
        value = self._table.get(name, False)
        if not isinstance(value, bool):
            raise self.invalid(name, f"expected true or false, not {value!r:.100}")
        return value

    def invalid(self, name: str, cause: str) -> Refused:
        return Refused(Reason.PRECONDITION, f"invalid arg {name!r} for {self._what}: {cause}")


def exchange_settings(
    what: str, kind: str, durable: bool, auto_delete: bool, internal: bool, table: dict[str, Any]
) -> ExchangeSettings:
    try:
        exchange_type = ExchangeType(kind)
    except ValueError:
        raise Refused(Reason.PRECONDITION, f"unknown exchange type {kind!r}") from None
    alternate = Arguments(table, what).text("alternate-exchange")
    return ExchangeSettings(exchange_type, durable, auto_delete, internal, alternate, declared=Declaration(table))


def queue_settings(
    what: str, durable: bool, exclusive: bool, auto_delete: bool, table: dict[str, Any]
) -> QueueSettings:
    arguments = Arguments(table, what)
    # RabbitMQ's own tools write "undefined" for the default type.
    is_default = table.get("x-queue-type") == "undefined"
    kind = CLASSIC if is_default else arguments.text("x-queue-type", (CLASSIC, QUORUM)) or CLASSIC
    if kind == QUORUM:
        _check_lasting(what, durable, exclusive, auto_delete)
    arguments.text("x-queue-mode", ("default", "lazy"))
    exchange, key = arguments.text("x-dead-letter-exchange"), arguments.text("x-dead-letter-routing-key")
    if key is not None and exchange is None:
        raise arguments.invalid("x-dead-letter-routing-key", "it needs x-dead-letter-exchange")
    if key is not None and len(key.encode()) > _LONGEST_DEAD_LETTER_KEY:
        raise arguments.invalid("x-dead-letter-routing-key", f"it is longer than {_LONGEST_DEAD_LETTER_KEY} bytes")
    returns = arguments.number("x-delivery-limit", -_LARGEST)
    return QueueSettings(
        durable=durable and not exclusive,
        exclusive=exclusive,
        auto_delete=auto_delete,
        kind=kind,
        keep_all=kind == QUORUM,
        ttl_ms=arguments.number("x-message-ttl", 0, MAX_TTL_MS),
        unused_ms=arguments.number("x-expires", 1, MAX_TTL_MS),
        max_length=arguments.number("x-max-length"),
        max_bytes=arguments.number("x-max-length-bytes"),
        overflow=_OVERFLOWS[arguments.text("x-overflow", _OVERFLOWS) or "drop-head"],
        max_priority=arguments.number("x-max-priority", 0, 255),
        single_consumer=arguments.flag("x-single-active-consumer"),
        max_deliveries=None if returns is None else NO_DELIVERY_LIMIT if returns < 0 else returns + 1,
        dead_letter_exchange=exchange,
        dead_letter_key=None if key is None else key.encode(),
        ack_timeout_ms=arguments.number("x-consumer-timeout", 0, MAX_TTL_MS),
        at_least_once=arguments.text(DEAD_LETTER_STRATEGY, (_AT_MOST_ONCE, _AT_LEAST_ONCE)) == _AT_LEAST_ONCE,
        asked_for_quorum=kind == QUORUM,
        declared=Declaration(table, durable and not exclusive, exclusive, auto_delete),
    )


def declaration_of(settings: QueueSettings) -> Declaration:
    """What it was declared with, or else what would declare it again."""
    if settings.declared is not None:
        return settings.declared
    most, key = settings.max_deliveries, settings.dead_letter_key
    overflow = None if settings.overflow is Overflow.DROP_OLDEST else _overflow_name(settings.overflow)
    arguments = {
        "x-queue-type": settings.kind,
        "x-max-length": settings.max_length,
        "x-max-length-bytes": settings.max_bytes,
        "x-message-ttl": settings.ttl_ms,
        "x-expires": settings.unused_ms,
        "x-overflow": overflow,
        "x-max-priority": settings.max_priority,
        "x-single-active-consumer": settings.single_consumer or None,
        "x-delivery-limit": None if most is None else _returns(most),
        "x-dead-letter-exchange": settings.dead_letter_exchange,
        "x-dead-letter-routing-key": None if key is None else key.decode(errors="replace"),
        # RabbitMQ refuses it for a classic queue.
        DEAD_LETTER_STRATEGY: _AT_LEAST_ONCE if settings.at_least_once and settings.kind == QUORUM else None,
        "x-consumer-timeout": settings.ack_timeout_ms,
    }
    given = {name: value for name, value in arguments.items() if value is not None}
    return Declaration(given, settings.durable, settings.exclusive, settings.auto_delete)


def is_stream(table: dict[str, Any]) -> bool:
    return table.get("x-queue-type") == STREAM


def stream_settings(
    what: str, durable: bool, exclusive: bool, auto_delete: bool, table: dict[str, Any]
) -> StreamSettings:
    arguments = Arguments(table, what)
    _check_lasting(what, durable, exclusive, auto_delete)
    for name in _NOT_FOR_STREAMS:
        if name in table:
            raise arguments.invalid(name, "it is not for a stream")
    age = arguments.text("x-max-age")
    max_age_ms = None if age is None else parse_span(age)
    if age is not None and not max_age_ms:
        raise arguments.invalid("x-max-age", f"expected a number and Y, M, D, h, m or s, as in '7D', not {age!r:.100}")
    max_length, max_bytes = arguments.number("x-max-length", 1), arguments.number("x-max-length-bytes")
    return StreamSettings(max_age_ms, max_length, max_bytes, declared=Declaration(table))


def _check_lasting(what: str, durable: bool, exclusive: bool, auto_delete: bool) -> None:
    if exclusive or auto_delete or not durable:
        wrong = "auto-delete" if auto_delete else "exclusive-owner" if exclusive else "non-durable"
        raise Refused(Reason.PRECONDITION, f"invalid property {wrong!r} for {what}")


def inequivalent(error: Inequivalent) -> Refused:
    """In RabbitMQ's words, which some libraries look for."""
    name = _ARGUMENT_OF_SETTING.get(error.field, error.field)
    received, current = _shown(error.field, error.received), _shown(error.field, error.current)
    return Refused(
        Reason.PRECONDITION, f"inequivalent arg {name!r} for {error.what}: received {received} but current is {current}"
    )


def _shown(field: str, value: object) -> str:
    if value is None:
        return "none"
    if field == "at_least_once":
        value = _AT_LEAST_ONCE if value else _AT_MOST_ONCE
    elif isinstance(value, bool):
        value = str(value).lower()
    elif isinstance(value, int) and field == "max_deliveries":
        value = _returns(value)
    elif isinstance(value, int) and field == "max_age_ms":
        value = f"{value}ms" if value % 1000 else f"{value // 1000}s"
    elif isinstance(value, Overflow):
        value = _overflow_name(value)
    elif isinstance(value, Enum):
        value = value.value
    elif isinstance(value, bytes):
        value = value.decode(errors="replace")
    return repr(str(value))


def _returns(max_deliveries: int) -> int:
    return -1 if max_deliveries == NO_DELIVERY_LIMIT else max_deliveries - 1


def _overflow_name(overflow: Overflow) -> str:
    return next(name for name, each in _OVERFLOWS.items() if each is overflow)
