"""Messages as JSON on their way to a client. A large body is shared, and encoded only as the client takes it."""

import codecs
from base64 import b64encode
from collections.abc import Iterator
from typing import Final

from fastapi import Response
from msgspec import json
from msgspec.structs import replace
from starlette.types import Receive, Scope, Send

from adapters.http.convert import to_delivery
from adapters.http.errors import json_response
from adapters.http.messages import Delivery
from adapters.http.server.server import OUTBOXES
from adapters.transport.outbox import Outbox, Piece, Sliced, is_utf8
from broker.api import LARGE_BODY, OutputRoom
from broker.model.message import Message

_STEP: Final = 3 << 11  # base64 takes three bytes at a time
_HEADERS: Final = [(b"content-type", b"application/json")]


def delivery_of(message: Message) -> Delivery:
    """A large body is left out, for `encode` to add."""
    if len(message.body) < LARGE_BODY:
        return to_delivery(message)
    return replace(to_delivery(replace(message, body=b"")), body=None)


def encode(room: OutputRoom, before: bytes, delivery: Delivery, body: bytes, after: bytes) -> bytes | Sliced:
    text = json.encode(delivery)
    if len(body) < LARGE_BODY:
        return before + text + after
    name, cut = (b"body", _as_text) if is_utf8(body) else (b"body_base64", _as_base64)
    return Sliced(room, b'%b%b,"%b":"' % (before, text[:-1], name), body, b'"}' + after, cut)


def _as_text(body: memoryview) -> Iterator[Piece]:
    decoder = codecs.getincrementaldecoder("utf-8")()
    for at in range(0, len(body), _STEP):
        yield json.encode(decoder.decode(body[at : at + _STEP]))[1:-1]


def _as_base64(body: memoryview) -> Iterator[Piece]:
    for at in range(0, len(body), _STEP):
        yield b64encode(body[at : at + _STEP])


async def write(send: Send, room: OutputRoom, chunk: bytes) -> None:
    """It waits until the socket has taken the chunk before this one."""
    room.used += len(chunk)
    try:
        await send({"type": "http.response.body", "body": chunk, "more_body": True})
    finally:
        room.give_back(len(chunk))


def messages_response(room: OutputRoom, content: object, deliveries: list[Delivery], bodies: list[bytes]) -> Response:
    """`deliveries` are from `delivery_of`, and are the list under `messages` in `content`."""
    if all(len(body) < LARGE_BODY for body in bodies):
        return json_response(content)
    outbox, listed = Outbox(room), deliveries.copy()
    deliveries.clear()
    before, key, after = json.encode(content).partition(b'"messages":[')
    for number, (delivery, body) in enumerate(zip(listed, bodies, strict=True)):
        outbox.add(encode(room, b"," if number else before + key, delivery, body, b""))
    outbox.add(after + b"\n")
    return _SlicedResponse(room, outbox)


class _SlicedResponse(Response):
    def __init__(self, room: OutputRoom, outbox: Outbox) -> None:
        super().__init__()
        self._room = room
        self._outbox = outbox

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[OUTBOXES] = [self._outbox]
        try:
            await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
            while self._outbox.items:
                await write(send, self._room, self._outbox.take())
            await send({"type": "http.response.body"})
        finally:
            self._outbox.clear()
