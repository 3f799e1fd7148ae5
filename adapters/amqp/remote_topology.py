"""The queues, streams and bindings that a link needs at a remote broker."""

import asyncio
from collections.abc import Iterable
from typing import Any, Final

from msgspec import msgpack

from adapters.amqp.errors import Code
from adapters.amqp.methods import Method
from adapters.amqp.remote_connection import Closed, Connection
from adapters.amqp.tables import MAX_SHORT, utf8
from adapters.ends.contract import WayDown
from adapters.ends.home import Bookmarks
from broker.definitions import Overflow, QueueSettings

STREAM: Final = {"x-queue-type": "stream"}

Binding = tuple[str, bytes]  # an exchange and a key

_decode_bindings: Final = msgpack.Decoder(set[Binding]).decode


async def depth(connection: Connection, queue: str) -> int:
    """The messages that wait. Raises Closed if there is no such queue."""
    answer = await connection.ask(Method.QUEUE_DECLARE, _checked(queue), True, False, False, False, False, {})
    return int(answer.message_count)


async def ensure_queue(connection: Connection, queue: str, arguments: dict[str, Any]) -> bool:
    """Create it durable, or use it as it is. Says whether it is new."""
    try:
        await depth(connection, queue)
    except Closed as refusal:
        if refusal.code != Code.NOT_FOUND:
            raise
        await _declare(connection, queue, arguments)
        return True
    return False


async def require_exchange(connection: Connection, exchange: str) -> None:
    if exchange:  # the default one may not even be asked about
        flags = (True, False, False, False, False)
        await connection.ask(Method.EXCHANGE_DECLARE, _checked(exchange), "direct", *flags, {})


async def is_direct(connection: Connection, exchange: str) -> bool:
    """Only a refusal tells an exchange's type. With its impossible argument, this request can create nothing."""
    try:
        flags = (False, True, False, False, False)
        await connection.ask(Method.EXCHANGE_DECLARE, exchange, "direct", *flags, {"alternate-exchange": 0})
    except Closed as refusal:
        return "inequivalent arg" in str(refusal) and "inequivalent arg 'type'" not in str(refusal)
    return False


class Buffer:
    """A durable queue there that collects for a link. AMQP cannot list bindings, so a bookmark lists ours."""

    def __init__(self, connection: Connection, name: str, bookmarks: Bookmarks, bookmark: str) -> None:
        self._connection = connection
        self._name = name
        self._bookmarks = bookmarks
        self._bookmark = bookmark
        self._wanted: set[Binding] = set()
        self._bound: set[Binding] = set()  # on this connection
        self._lock = asyncio.Lock()

    async def declare(self, settings: QueueSettings) -> str:
        """Returns a warning, if there is one."""
        arguments = {
            # A connection that is dead, unknown to the broker, holds the oldest messages. The next waits for them.
            "x-single-active-consumer": True,
            "x-message-ttl": settings.ttl_ms,
            "x-max-length": settings.max_length,
            "x-max-length-bytes": settings.max_bytes,
            "x-overflow": None if settings.overflow is Overflow.DROP_OLDEST else "reject-publish",
        }
        arguments = {name: value for name, value in arguments.items() if value is not None}
        if not await ensure_queue(self._connection, self._name, arguments):
            try:
                await _declare(self._connection, self._name, arguments)
            except Closed as refusal:
                if refusal.code == Code.PRECONDITION_FAILED:
                    return f"the queue {self._name!r} keeps its old `buffer` settings until it is deleted: {refusal}"
                if refusal.code != Code.ACCESS_REFUSED:
                    raise
        return ""

    async def set_bindings(self, bindings: Iterable[Binding]) -> None:
        """At any time. New ones are made before stale ones go, so what matches both is never missed."""
        self._wanted = set(bindings)
        await self.mend()

    def doubt(self) -> None:
        """An exchange that was deleted and made again has lost its bindings, and nobody says so."""
        self._bound = set()

    async def mend(self) -> None:
        async with self._lock:
            stored, wanted = self._bookmarks.get(self._bookmark), self._wanted
            known = _decode_bindings(stored) if stored else set()
            if not wanted <= known:
                self._bookmarks.set(self._bookmark, msgpack.encode(known | wanted))
            for exchange, key in sorted(wanted - self._bound):
                if len(key) > MAX_SHORT:
                    raise WayDown(f"a pattern is longer than AMQP's {MAX_SHORT} bytes")
                await self._connection.ask(Method.QUEUE_BIND, self._name, _checked(exchange), key, False, {})
                self._bound.add((exchange, key))
            if stale := known - wanted:
                for binding in stale:
                    await self._unbind(binding)
                self._bookmarks.set(self._bookmark, msgpack.encode(wanted))

    async def _unbind(self, binding: Binding) -> None:
        self._bound.discard(binding)
        try:
            await self._connection.ask(Method.QUEUE_UNBIND, self._name, *binding, {})
        except Closed as refusal:
            if refusal.code != Code.NOT_FOUND:
                raise


async def _declare(connection: Connection, queue: str, arguments: dict[str, Any]) -> None:
    await connection.ask(Method.QUEUE_DECLARE, queue, False, True, False, False, False, arguments)


def _checked(name: str) -> str:
    if len(utf8(name)) > MAX_SHORT:
        raise WayDown(f"the name {name[:40]!r}... is longer than AMQP's {MAX_SHORT} bytes")
    return name
