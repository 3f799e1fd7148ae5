"""Publishing one message or an NDJSON batch. The whole batch is checked before any of it is published."""

import asyncio
from codecs import BOM_UTF8
from contextlib import closing
from typing import Final

from fastapi import Request, Response
from msgspec import DecodeError, Raw, Struct, json
from msgspec.structs import replace

from adapters.http.convert import JSON_TYPE, MAX_PROPERTIES, line_to_message, read_headers, to_message
from adapters.http.errors import Failure, from_refusal, invalid, json_response, shown
from adapters.http.messages import Draft
from adapters.http.server.limits import RequestLimits, blocked
from adapters.http.server.logins import HttpLogins
from adapters.http.urls import QueryOptions, name_in, topic_key
from adapters.transport.text import id_text, text_bytes
from broker.api import READING_IDS, PublishResult, Session
from broker.model.errors import Reason, Refused
from broker.model.memory_cost import memory_cost
from broker.model.message import MAX_KEY, Message
from broker.model.reply_addresses import TOPIC_AS_QUEUE
from broker.model.settings import TOPIC_EXCHANGE

_OPTIONS: Final = ("batch", "priority", "vhost")
# Of a batch, this much is routed before subscribers and other clients get a turn.
_COST_PER_TURN: Final = 256 << 10
_LINES_PER_TURN: Final = 1024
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


class Accepted(Struct, omit_defaults=True):
    """`routed` is false if no queue and no subscriber wanted the message. `sequence` is its number in the stream."""

    id: str
    routed: bool
    sequence: int | None = None


class AcceptedBatch(Struct):
    messages: list[Accepted]


class Publishing:
    """The handlers of the routes that publish."""

    def __init__(self, limits: RequestLimits, logins: HttpLogins) -> None:
        self._limits = limits
        self._logins = logins

    async def to_topic(self, request: Request) -> Response:
        options = QueryOptions(request, (*_OPTIONS, "retain"))
        return await self._publish(request, options, TOPIC_EXCHANGE, topic_key(name_in(request, "topic")))

    async def to_exchange(self, request: Request) -> Response:
        options = QueryOptions(request, ("key", *_OPTIONS))
        return await self._publish(
            request, options, name_in(request, "exchange"), text_bytes(options.text("key") or "")
        )

    async def to_queue(self, request: Request) -> Response:
        return await self._publish(request, QueryOptions(request, _OPTIONS), "", name_in(request, "queue").encode())

    async def to_stream(self, request: Request) -> Response:
        name = name_in(request, "stream")
        return await self._publish(request, QueryOptions(request, _OPTIONS), "", name.encode(), name)

    async def _publish(
        self, request: Request, options: QueryOptions, exchange: str, key: bytes, stream: str = ""
    ) -> Response:
        limits = self._limits
        with closing(await self._logins.connect(request, options.text("vhost"))) as session:
            draft = read_headers(request.scope["headers"])
            draft.priority, draft.retain = options.number("priority", 0, 0, 255), options.flag("retain", False)
            form = _batch_form(options.text("batch"), draft)
            if form == MESSAGES and exchange:  # each line may have its own key
                session.inspect_exchange(exchange)
            elif stream:
                session.check_address(exchange, key)
                session.streams.find(stream)
            else:
                _check_destination(session, exchange, key)
            limits.check_unblocked()
            size = session.max_message_size
            limit, what = (size, "the message") if form == OFF else (limits.batch_size, "the batch")
            async with limits.body(request, limit, what) as body:
                limits.check_unblocked()
                if form == OFF:
                    messages = [to_message(draft, exchange, key, body)]
                else:
                    messages = await _read_batch(body, form, draft, exchange, key, size, limit)
                if form == MESSAGES:
                    await _check_lines(session, messages, body)
                accepted, failure = await _route(session, messages, stream)
                await limits.stored()
        if failure is None:
            return json_response(accepted[0] if form == OFF else AcceptedBatch(accepted), 202)
        if form != OFF:
            failure.text += f"; the first {len(accepted)} of the batch's {len(messages)} messages were taken"
            if failure.status == 429:  # ids are made from the key and the line's number
                failure.text += "; send the whole batch again with the same Idempotency-Key, or the rest with a new key"
            failure.details["messages"] = accepted
        return failure.response()


def _check_destination(session: Session, exchange: str, key: bytes) -> None:
    session.check_address(exchange, key)  # first, so that a stranger learns nothing of what exists
    if exchange:
        session.inspect_exchange(exchange)
    elif not (session.has_queue(key.decode()) or key.startswith(TOPIC_AS_QUEUE) or session.leads_to_another_site(key)):
        raise Refused(Reason.NOT_FOUND, f"no queue {shown(key.decode())} in vhost {session.vhost_name!r}")


async def _check_lines(session: Session, messages: list[Message], body: bytes) -> None:
    for index, message in enumerate(messages):
        if index % _LINES_PER_TURN == _LINES_PER_TURN - 1:
            await asyncio.sleep(0)
        try:
            session.check_rights(message)
        except Refused as refused:
            lines = body.removeprefix(BOM_UTF8).split(b"\n", MAX_LINES)
            number = [number for number, line in enumerate(lines, 1) if line.strip()][index]
            raise _in_line(number, from_refusal(refused)) from None


def _in_line(number: int, failure: Failure) -> Failure:
    return Failure(failure.status, failure.code, f"line {number}: {failure.text}", line=number)


async def wait_for_turn(session: Session, message: Message, stream: str = "") -> str:
    """Returns what still keeps it out. Await nothing before `publish`, which charges: others wait for that credit."""
    while True:
        if session.login.publishing is not None:
            await session.login.publishing.ready()
        if stream:
            obstacle = session.obstacle_at(stream) or session.dedup_obstacle(message, stream)
        else:
            obstacle = session.obstacle(message)
        if obstacle != READING_IDS:
            return obstacle
        await session.ids_read()


async def _route(session: Session, messages: list[Message], stream: str) -> tuple[list[Accepted], Failure | None]:
    """Stops at the first refusal, so that sending the rest again keeps the order."""
    accepted: list[Accepted] = []
    cost = 0
    for message in messages:
        if cost > _COST_PER_TURN:
            cost = 0
            await asyncio.sleep(0)
        if obstacle := await wait_for_turn(session, message, stream):
            return accepted, blocked(obstacle)
        try:
            receipt = session.streams.append(stream, message) if stream else None
            outcome = session.publish(message) if receipt is None else receipt.outcome
        except Refused as refused:
            return accepted, from_refusal(refused)
        if outcome is PublishResult.REFUSED:
            full = "a queue on its way, or the room for retained messages," if message.retain else "a queue on its way"
            full = "the stream" if stream else full
            if (cause := session.why_refused(f"{full} is full")) == READING_IDS:
                return accepted, blocked(cause)
            return accepted, Failure(429, "full", f"the message was refused: {cause}")
        sequence = None if receipt is None else receipt.sequence
        accepted.append(
            Accepted(id_text(message.id or message.minted), outcome is not PublishResult.UNROUTABLE, sequence)
        )
        cost += memory_cost(message)
    return accepted, None


def _batch_form(asked: str | None, shared: Draft) -> str:
    if asked not in (None, BODIES, MESSAGES, OFF):
        raise invalid(f"`batch` must be {BODIES}, {MESSAGES} or {OFF}, not {shown(asked or '')}")
    form = asked or (BODIES if shared.content_type.partition(";")[0].strip().lower() in _TYPES else OFF)
    if form != OFF and shared.content_encoding.lower() not in ("", "identity"):
        raise Failure(415, "encoding", f"a batch cannot be sent in the encoding {shown(shared.content_encoding)}")
    return form


async def _read_batch(
    text: bytes, form: str, shared: Draft, exchange: str, key: bytes, message_size: int, batch_size: int
) -> list[Message]:
    lines = text.removeprefix(BOM_UTF8).split(b"\n", MAX_LINES)
    if len(lines) > MAX_LINES and lines.pop().strip():
        raise Failure(413, "too_large", f"the batch has more than the limit of {MAX_LINES} lines")
    messages, total = [], 0
    for number, line in enumerate(lines, 1):
        if number % _LINES_PER_TURN == 0:
            await asyncio.sleep(0)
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
            raise _in_line(number, failure) from None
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
