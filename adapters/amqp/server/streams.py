"""Consuming from a stream: where `x-stream-offset` starts, and deliveries that carry theirs."""

from datetime import datetime
from typing import Any, Final

from adapters.amqp.content import HEADERS, join_properties, split_properties
from adapters.amqp.convert import from_message
from adapters.amqp.errors import AmqpError, Code
from adapters.amqp.tables import MAX_SHORT, encode_value, join_table, short, split_table
from broker.model.message import Message
from broker.model.properties import AMQP
from broker.model.stream_settings import Start, StartAt, at_offset, relative_start
from broker.model.x_arguments import STREAM_OFFSET, Arguments

_OFFSET: Final = STREAM_OFFSET.encode()
_OFFSET_NAME: Final = short(_OFFSET)
_ROOM_FOR_OFFSET: Final = 4 + len(_OFFSET_NAME) + 9  # with the length of a table that was not there


def not_for_streams(what: str, stream: str) -> AmqpError:
    return AmqpError(Code.NOT_IMPLEMENTED, f"{what} not supported by stream queues: {stream}")


def start_in(table: dict[str, Any], what: str) -> Start:
    value = table.get(STREAM_OFFSET, "next")
    if isinstance(value, datetime):
        return Start(StartAt.TIME, int(value.timestamp()) * 1_000_000)
    if isinstance(value, int) and not isinstance(value, bool):
        return at_offset(value)
    if isinstance(value, str) and (start := relative_start(value)) is not None:
        return start
    forms = "first, last, next, a number, a timestamp or an interval such as '10m'"
    raise Arguments(table, what).invalid(STREAM_OFFSET, f"expected {forms}, not {value!r:.100}")


def with_offset(message: Message, offset: int, room: int) -> tuple[bytes, bytes]:
    """As `from_message`. An offset that the message brought from another stream gives way."""
    key, properties, room = message.key, message.properties, room - _ROOM_FOR_OFFSET
    is_as_published = message.format == AMQP and not message.amended and not message.origin
    if not is_as_published or len(key) > MAX_SHORT or not 0 < len(properties) <= room:
        key, properties = from_message(message, room)
    fields = split_properties(properties)
    table = fields.get(HEADERS, b"")
    if _OFFSET in table:
        table = join_table([header for header in split_table(table) if header[0] != _OFFSET])
    fields[HEADERS] = table + _OFFSET_NAME + encode_value(offset)
    return key, join_properties(fields)
