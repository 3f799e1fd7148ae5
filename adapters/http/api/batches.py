"""NDJSON batches. The whole batch is checked before any of it is published."""

from codecs import BOM_UTF8
from typing import Final

from msgspec import DecodeError, Raw, json
from msgspec.structs import replace

from adapters.http.convert import JSON_TYPE, MAX_PROPERTIES, Draft, line_to_message, to_message
from adapters.http.errors import Failure, invalid, shown
from broker.model.message import MAX_KEY, Message

MAX_LINES: Final = 10_000
BODIES: Final = "bodies"  # each line is one message's body
MESSAGES: Final = "messages"  # each line describes a message
OFF: Final = "off"
_TYPES: Final = ("application/x-ndjson", "application/ndjson", "application/jsonl")

_check_json: Final = json.Decoder(Raw).decode
_decode_draft: Final = json.Decoder(Draft).decode


class _Outline(Draft):
    """Leaves the headers unparsed, so that their size is known before they become objects many times as large."""

    headers: Raw = Raw()  # type: ignore[assignment]


_decode_outline: Final = json.Decoder(_Outline).decode


def batch_form(asked: str | None, shared: Draft) -> str:
    if asked not in (None, BODIES, MESSAGES, OFF):
        raise invalid(f"`batch` must be {BODIES}, {MESSAGES} or {OFF}, not {shown(asked or '')}")
    form = asked or (BODIES if shared.content_type.partition(";")[0].strip().lower() in _TYPES else OFF)
    if form != OFF and shared.content_encoding.lower() not in ("", "identity"):
        raise Failure(415, "encoding", f"a batch cannot be sent in the encoding {shown(shared.content_encoding)}")
    return form


def read_batch(
    text: bytes, form: str, shared: Draft, exchange: str, key: bytes, message_size: int, batch_size: int
) -> list[Message]:
    lines = text.removeprefix(BOM_UTF8).split(b"\n", MAX_LINES)
    if len(lines) > MAX_LINES and lines.pop().strip():
        raise Failure(413, "too_large", f"the batch has more than the limit of {MAX_LINES} lines")
    messages, total = [], 0
    for number, line in enumerate(lines, 1):
        if not line or line.isspace():
            continue
        # A batch that is sent again gets the same ids.
        defaults = replace(
            shared, id=shared.id and f"{shared.id}:{number}", content_type=JSON_TYPE, content_encoding=""
        )
        try:
            message = _read_line(line.removesuffix(b"\r"), form, defaults, exchange, key)
            for what, size, limit in (("body", len(message.body), message_size), ("key", len(message.key), MAX_KEY)):
                if size > limit:
                    raise Failure(413, "too_large", f"the {what} is larger than the limit of {limit} bytes")
        except Failure as failure:
            raise Failure(failure.status, failure.code, f"line {number}: {failure.text}", line=number) from None
        # The request's headers and key are stored with every line, so a small request can stand for a great deal.
        total += len(message.body) + len(message.properties) + len(message.key)
        if total > 2 * batch_size:
            raise Failure(
                413, "too_large", f"with their headers, the messages pass the limit of {2 * batch_size} bytes"
            )
        messages.append(message)
    return messages


def _read_line(line: bytes, form: str, defaults: Draft, exchange: str, key: bytes) -> Message:
    try:
        if form == BODIES:
            _check_json(line)
            return to_message(defaults, exchange, key, line)
        if len(line) > MAX_PROPERTIES and len(_decode_outline(line).headers) > MAX_PROPERTIES:
            raise Failure(413, "too_large", f"the headers are larger than the limit of {MAX_PROPERTIES} bytes")
        return line_to_message(_decode_draft(line), defaults, exchange, key)
    except (DecodeError, UnicodeDecodeError) as error:
        raise invalid(str(error)[:200]) from None
    except RecursionError:
        raise invalid("the JSON is nested too deeply") from None
