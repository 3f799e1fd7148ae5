"""Publishing one message or a batch."""

import asyncio
from codecs import BOM_UTF8
from contextlib import closing
from typing import Final

from fastapi import Request, Response
from msgspec import Struct

from adapters.http.api.batches import MAX_LINES, MESSAGES, OFF, batch_form, read_batch
from adapters.http.convert import read_headers, to_message
from adapters.http.errors import Failure, from_refusal, json_response, shown
from adapters.http.server.limits import RequestLimits, blocked
from adapters.http.server.logins import HttpLogins
from adapters.http.urls import QueryOptions, name_in, topic_key
from adapters.transport.text import id_text, text_bytes
from broker.api import PublishResult, Session
from broker.model.errors import Reason, Refused
from broker.model.memory_cost import memory_cost
from broker.model.message import Message
from broker.model.reply_addresses import TOPIC_AS_QUEUE
from broker.model.settings import TOPIC_EXCHANGE

_OPTIONS: Final = ("batch", "priority", "vhost")
# Of a batch, this much is routed before subscribers and other clients get a turn.
_COST_PER_TURN: Final = 256 << 10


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
            form = batch_form(options.text("batch"), draft)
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
                    messages = read_batch(body, form, draft, exchange, key, size, limit)
                if form == MESSAGES:
                    _check_lines(session, messages, body)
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


def _check_lines(session: Session, messages: list[Message], body: bytes) -> None:
    for index, message in enumerate(messages):
        try:
            session.check_rights(message)
        except Refused as refused:
            lines = body.removeprefix(BOM_UTF8).split(b"\n", MAX_LINES)
            number = [number for number, line in enumerate(lines, 1) if line.strip()][index]
            failure = from_refusal(refused)
            raise Failure(failure.status, failure.code, f"line {number}: {failure.text}", line=number) from None


async def _route(session: Session, messages: list[Message], stream: str) -> tuple[list[Accepted], Failure | None]:
    """Stops at the first refusal, so that sending the rest again keeps the order."""
    accepted: list[Accepted] = []
    cost = 0
    for message in messages:
        if cost > _COST_PER_TURN:
            cost = 0
            await asyncio.sleep(0)
        if session.login.publishing is not None:
            # Nothing may be awaited between this and `publish`, which charges: other requests wait for the same credit.
            await session.login.publishing.ready()
        if obstacle := session.obstacle_at(stream) if stream else session.obstacle(message):
            return accepted, blocked(obstacle)
        try:
            receipt = session.streams.append(stream, message) if stream else None
            outcome = session.publish(message) if receipt is None else receipt.outcome
        except Refused as refused:
            return accepted, from_refusal(refused)
        if outcome is PublishResult.REFUSED:
            full = "a queue on its way, or the room for retained messages," if message.retain else "a queue on its way"
            full = "the stream" if stream else full
            return accepted, Failure(429, "full", f"the message was refused: {full} is full")
        sequence = None if receipt is None else receipt.sequence
        accepted.append(
            Accepted(id_text(message.id or message.minted), outcome is not PublishResult.UNROUTABLE, sequence)
        )
        cost += memory_cost(message)
    return accepted, None
