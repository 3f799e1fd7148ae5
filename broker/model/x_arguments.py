"""RabbitMQ's `x-` arguments as settings, and back. Unknown ones are ignored, as they are there.

`what` names the queue or exchange in an error: see `Session.describe`.
"""

from collections.abc import Callable, Collection, Mapping
from enum import Enum
from typing import Any, Final

from msgspec import Struct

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
from broker.model.stream_settings import STREAM, StreamSettings, parse_span, span_text

STREAM_OFFSET: Final = "x-stream-offset"
QUEUE_TYPE: Final = "x-queue-type"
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


class Arguments:
    """A client's table of arguments, whose values are checked as they are read."""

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

    def fields(self, known: Mapping[str, "Argument"]) -> dict[str, Any]:
        """The settings that those of the known arguments ask for which are in the table."""
        return {
            each.field: each.to_setting(self._value(name, each)) for name, each in known.items() if name in self._table
        }

    def _value(self, name: str, argument: "Argument") -> object:
        if argument.type is int:
            return self.number(name, *argument.bounds)
        return self.flag(name) if argument.type is bool else self.text(name, argument.choices)

    def invalid(self, name: str, cause: str) -> Refused:
        return Refused(Reason.PRECONDITION, f"invalid arg {name!r} for {self._what}: {cause}")


class Argument(Struct, frozen=True):
    """One argument, and the field of the settings that it stands for."""

    field: str
    type: type  # of its value: int, str or bool
    bounds: tuple[int, int] = (0, _LARGEST)  # of a number
    choices: Mapping[str, Any] = {}  # for a text, each with its value in the settings
    read: Callable[[Any], Any] = lambda value: value
    write: Callable[[Any], Any] = lambda value: value

    def to_setting(self, value: Any) -> Any:
        return self.choices[value] if self.choices else self.read(value)

    def from_setting(self, value: Any) -> Any:
        return next((text for text, each in self.choices.items() if each == value), None) or self.write(value)


_MAX_LENGTH_BYTES: Final = Argument("max_bytes", int)
EXCHANGE_ARGUMENTS: Final = {"alternate-exchange": Argument("alternate", str)}
QUEUE_ARGUMENTS: Final = {
    QUEUE_TYPE: Argument("kind", str, choices={CLASSIC: CLASSIC, QUORUM: QUORUM}),
    "x-max-length": Argument("max_length", int),
    "x-max-length-bytes": _MAX_LENGTH_BYTES,
    "x-message-ttl": Argument("ttl_ms", int, (0, MAX_TTL_MS)),
    "x-expires": Argument("unused_ms", int, (1, MAX_TTL_MS)),
    "x-overflow": Argument(
        "overflow",
        str,
        choices={
            "drop-head": Overflow.DROP_OLDEST,
            "reject-publish": Overflow.REJECT,
            "reject-publish-dlx": Overflow.REJECT_AND_DEAD_LETTER,
        },
    ),
    "x-max-priority": Argument("max_priority", int, (0, 255)),
    "x-single-active-consumer": Argument("single_consumer", bool),
    # It counts returns, and the setting counts deliveries.
    "x-delivery-limit": Argument(
        "max_deliveries",
        int,
        (-_LARGEST, _LARGEST),
        read=lambda returns: NO_DELIVERY_LIMIT if returns < 0 else returns + 1,
        write=lambda deliveries: -1 if deliveries == NO_DELIVERY_LIMIT else deliveries - 1,
    ),
    "x-dead-letter-exchange": Argument("dead_letter_exchange", str),
    "x-dead-letter-routing-key": Argument(
        "dead_letter_key", str, read=str.encode, write=lambda key: key.decode(errors="replace")
    ),
    "x-dead-letter-strategy": Argument("at_least_once", str, choices={"at-most-once": False, "at-least-once": True}),
    "x-consumer-timeout": Argument("ack_timeout_ms", int, (0, MAX_TTL_MS)),
}
STREAM_ARGUMENTS: Final = {
    "x-max-length": Argument("max_length", int, (1, _LARGEST)),
    "x-max-length-bytes": _MAX_LENGTH_BYTES,
    "x-max-age": Argument("max_age_ms", str, read=parse_span, write=span_text),
}
_ALL_ARGUMENTS: Final = STREAM_ARGUMENTS | QUEUE_ARGUMENTS | EXCHANGE_ARGUMENTS
# Any other argument that only a queue has is refused for a stream.
_IGNORED_FOR_STREAMS: Final = (QUEUE_TYPE, "x-dead-letter-strategy", "x-consumer-timeout")
# Fields that have no argument of their own, with the one that they follow from.
_IMPLIED_BY: Final = {"keep_all": QUEUE_TYPE, "discard_new": "x-overflow"}


def exchange_settings(
    what: str, kind: str, durable: bool, auto_delete: bool, internal: bool, table: dict[str, Any]
) -> ExchangeSettings:
    try:
        exchange_type = ExchangeType(kind)
    except ValueError:
        raise Refused(Reason.PRECONDITION, f"unknown exchange type {kind!r}") from None
    fields = Arguments(table, what).fields(EXCHANGE_ARGUMENTS)
    return ExchangeSettings(exchange_type, durable, auto_delete, internal, **fields, declared=Declaration(table))


def queue_settings(
    what: str, durable: bool, exclusive: bool, auto_delete: bool, table: dict[str, Any]
) -> QueueSettings:
    # RabbitMQ's own tools write "undefined" for the default type.
    arguments = Arguments(table | {QUEUE_TYPE: CLASSIC} if table.get(QUEUE_TYPE) == "undefined" else table, what)
    if is_quorum := table.get(QUEUE_TYPE) == QUORUM:
        _check_lasting(what, durable, exclusive, auto_delete)
    arguments.text("x-queue-mode", ("default", "lazy"))
    fields, durable = arguments.fields(QUEUE_ARGUMENTS), durable and not exclusive
    if "dead_letter_key" in fields and "dead_letter_exchange" not in fields:
        raise arguments.invalid("x-dead-letter-routing-key", "it needs x-dead-letter-exchange")
    if len(fields.get("dead_letter_key", b"")) > _LONGEST_DEAD_LETTER_KEY:
        raise arguments.invalid("x-dead-letter-routing-key", f"it is longer than {_LONGEST_DEAD_LETTER_KEY} bytes")
    declared = Declaration(table, durable, exclusive, auto_delete)
    return QueueSettings(
        durable, exclusive, auto_delete, **fields, keep_all=is_quorum, asked_for_quorum=is_quorum, declared=declared
    )


def is_stream(table: dict[str, Any]) -> bool:
    return table.get(QUEUE_TYPE) == STREAM


def stream_settings(
    what: str, durable: bool, exclusive: bool, auto_delete: bool, table: dict[str, Any]
) -> StreamSettings:
    arguments = Arguments(table, what)
    _check_lasting(what, durable, exclusive, auto_delete)
    for name in (*QUEUE_ARGUMENTS, "x-queue-mode"):
        if name in table and name not in STREAM_ARGUMENTS and name not in _IGNORED_FOR_STREAMS:
            raise arguments.invalid(name, "it is not for a stream")
    if (age := arguments.text("x-max-age")) is not None and not parse_span(age):
        raise arguments.invalid("x-max-age", f"expected a number and Y, M, D, h, m or s, as in '7D', not {age!r:.100}")
    return StreamSettings(**arguments.fields(STREAM_ARGUMENTS), declared=Declaration(table))


def _check_lasting(what: str, durable: bool, exclusive: bool, auto_delete: bool) -> None:
    if exclusive or auto_delete or not durable:
        wrong = "auto-delete" if auto_delete else "exclusive-owner" if exclusive else "non-durable"
        raise Refused(Reason.PRECONDITION, f"invalid property {wrong!r} for {what}")


def queue_arguments(settings: QueueSettings) -> dict[str, Any]:
    """Those that ask for these settings. What is as by default is left out."""
    arguments = _written(settings, QueueSettings(), QUEUE_ARGUMENTS)
    if settings.kind != QUORUM:  # RabbitMQ refuses it for a classic queue
        arguments.pop("x-dead-letter-strategy", None)
    return arguments


def declaration_of(settings: ExchangeSettings | QueueSettings | StreamSettings) -> Declaration:
    """What it was declared with, or else what would declare it again."""
    if settings.declared is not None:
        return settings.declared
    if isinstance(settings, ExchangeSettings):
        return Declaration(_written(settings, ExchangeSettings(settings.type), EXCHANGE_ARGUMENTS))
    if isinstance(settings, StreamSettings):
        return Declaration(_written(settings, StreamSettings(), STREAM_ARGUMENTS) | {QUEUE_TYPE: STREAM})
    arguments = {QUEUE_TYPE: settings.kind} | queue_arguments(settings)
    return Declaration(arguments, settings.durable, settings.exclusive, settings.auto_delete)


def _written(settings: Struct, defaults: Struct, known: Mapping[str, Argument]) -> dict[str, Any]:
    return {
        name: argument.from_setting(value)
        for name, argument in known.items()
        if (value := getattr(settings, argument.field)) != getattr(defaults, argument.field)
    }


def inequivalent(error: Inequivalent) -> Refused:
    """In RabbitMQ's words, which some libraries look for."""
    name = next((name for name, each in _ALL_ARGUMENTS.items() if each.field == error.field), "")
    received, current = (_shown(name, value) for value in (error.received, error.current))
    name = name or _IMPLIED_BY.get(error.field, error.field)
    return Refused(
        Reason.PRECONDITION, f"inequivalent arg {name!r} for {error.what}: received {received} but current is {current}"
    )


def _shown(name: str, value: Any) -> str:
    if value is None:
        return "none"
    if name == "x-max-age":
        value = f"{value}ms" if value % 1000 else f"{value // 1000}s"
    elif name:
        value = _ALL_ARGUMENTS[name].from_setting(value)
    elif isinstance(value, Enum):
        value = value.value
    return repr(str(value).lower() if isinstance(value, bool) else str(value))
