"""The queues, streams and bindings that a link needs at a remote broker."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Final

from msgspec import Struct, msgpack
from msgspec.structs import replace

from adapters.amqp.errors import Code
from adapters.amqp.methods import Method
from adapters.amqp.remote.connection import AmqpClient, Closed, ReconnectState
from adapters.amqp.tables import MAX_SHORT, decode_table, utf8
from adapters.link.checkpoints import Checkpoints
from adapters.link.contract import LinkError
from broker.model.settings import QueueSettings
from broker.model.x_arguments import queue_arguments

STREAM: Final = {"x-queue-type": "stream"}
# In effect none. RabbitMQ 4 takes -1 for that, but RabbitMQ 3 would then discard a message at its first return.
_NO_DELIVERY_LIMIT: Final = {"x-delivery-limit": (1 << 31) - 1}
_GRACE_SECONDS: Final = 60.0  # before a new queue that nothing uses is reported
_LOOK_SECONDS: Final = 2.0


class BufferBinding(Struct, array_like=True, frozen=True, order=True):
    """One binding of a link's buffer to an exchange there."""

    exchange: str
    key: bytes
    table: bytes = b""  # its arguments, encoded


_decode_bindings: Final = msgpack.Decoder(set[BufferBinding]).decode


async def counts(connection: AmqpClient, queue: str) -> tuple[int, int] | None:
    """The messages that wait and the consumers, if the user may ask. Raises Closed if there is no such queue."""
    answer = await _inspect(connection, Method.QUEUE_DECLARE, queue, True, False, False, False, False, {})
    return None if answer is None else (int(answer.message_count), int(answer.consumer_count))


async def depth(connection: AmqpClient, queue: str) -> int:
    return (await counts(connection, queue) or (0, 0))[0]


async def ensure_queue(connection: AmqpClient, queue: str, *choices: dict[str, Any]) -> bool:
    """Create it durable, with the first arguments that the broker takes, or use it as it is. Says whether it is new."""
    if queue in connection.missing:
        connection.missing.remove(queue)
    elif await _may_exist(connection, queue):
        return False
    await _declare(connection, queue, *choices)
    return True


async def require_exchange(connection: AmqpClient, exchange: str) -> None:
    if exchange:  # the default one may not even be asked about
        flags = (True, False, False, False, False)
        await _inspect(connection, Method.EXCHANGE_DECLARE, exchange, "direct", *flags, {})


async def is_direct(connection: AmqpClient, exchange: str) -> bool:
    """For an exchange that was just seen to exist. Only the answer to declaring it again tells its type."""
    if exchange.startswith("amq.") or not connection.survives_refusal(exchange):
        return exchange == "amq.direct"
    try:
        await connection.ask(Method.EXCHANGE_DECLARE, exchange, "direct", False, True, False, False, False, {})
    except Closed as refusal:
        # Any difference has the same code. RabbitMQ compares the type first, and names what differs.
        return "inequivalent arg" in str(refusal) and "inequivalent arg 'type'" not in str(refusal)
    return True


class Buffer:
    """A durable queue there that collects for a link. AMQP cannot list bindings, so a checkpoint lists ours."""

    def __init__(self, connection: AmqpClient, name: str, checkpoints: Checkpoints, checkpoint: str) -> None:
        self._connection = connection
        self._name = name
        self._checkpoints = checkpoints
        self._checkpoint = checkpoint
        self.wanted: set[BufferBinding] = set()  # for the next `mend`; replace it to change it
        self._bound: set[BufferBinding] = set()  # on this connection
        self._mended: set[BufferBinding] | None = None
        self._lock = asyncio.Lock()

    async def declare(self, settings: QueueSettings) -> str:
        """Returns a warning, if there is one."""
        # A connection that is dead, unknown to the broker, holds the oldest messages. The next waits for them.
        arguments = queue_arguments(replace(settings, single_consumer=True))
        # The vhost chooses the type. A quorum queue needs its limit lifted, and a classic one refuses the argument.
        choices = (arguments | _NO_DELIVERY_LIMIT, arguments)
        if not self._connection.survives_refusal(self._name):
            await ensure_queue(self._connection, self._name, arguments)
        elif not await ensure_queue(self._connection, self._name, *choices):
            try:
                await _declare(self._connection, self._name, *reversed(choices))
            except Closed as refusal:
                if refusal.code == Code.PRECONDITION_FAILED:
                    return f"the queue {self._name!r} keeps its old `buffer` settings until it is deleted: {refusal}"
                if refusal.code != Code.ACCESS_REFUSED:
                    raise
        return ""

    def known(self) -> set[BufferBinding]:
        """Those that may exist there."""
        stored = self._checkpoints.get(self._checkpoint)
        return _decode_bindings(stored) if stored else set()

    async def set_bindings(self, bindings: Iterable[BufferBinding]) -> None:
        """At any time. New ones are made before stale ones go, so what matches both is never missed."""
        self.wanted = set(bindings)
        await self.mend()

    def doubt(self) -> None:
        """An exchange that was deleted and made again has lost its bindings, and nobody says so."""
        self._bound, self._mended = set(), None

    async def mend(self) -> None:
        """A binding that the user may not make holds up no other. Its refusal is raised at the end."""
        async with self._lock:
            wanted = self.wanted
            if wanted is self._mended:
                return
            known, denial = self.known(), None
            if not wanted <= known:
                self._checkpoints.set(self._checkpoint, msgpack.encode(known | wanted))
            for binding in sorted(wanted - self._bound):
                try:
                    await self._bind(binding)
                except Closed as refusal:
                    if refusal.code != Code.ACCESS_REFUSED:
                        raise
                    denial = denial or refusal
            if stale := known - wanted:
                for binding in stale:
                    await self._unbind(binding)
                self._checkpoints.set(self._checkpoint, msgpack.encode(wanted))
            if denial is not None:
                raise denial
            self._mended = wanted if wanted <= self._bound else None

    async def _bind(self, binding: BufferBinding) -> None:
        if len(binding.key) > MAX_SHORT:
            raise LinkError(f"a pattern is longer than AMQP's {MAX_SHORT} bytes")
        exchange, arguments = _checked(binding.exchange), decode_table(binding.table)
        await self._connection.ask(Method.QUEUE_BIND, self._name, exchange, binding.key, False, arguments)
        self._bound.add(binding)

    async def _unbind(self, binding: BufferBinding) -> None:
        self._bound.discard(binding)
        try:
            arguments = decode_table(binding.table)
            await self._connection.ask(Method.QUEUE_UNBIND, self._name, binding.exchange, binding.key, arguments)
        except Closed as refusal:
            if refusal.code not in (Code.NOT_FOUND, Code.ACCESS_REFUSED):
                raise


async def _may_exist(connection: AmqpClient, queue: str) -> bool:
    try:
        await depth(connection, queue)
    except Closed as refusal:
        if refusal.code == Code.NOT_FOUND:
            return False
        if refusal.code == Code.INTERNAL_ERROR and not connection.survives_refusal(queue):
            connection.missing.add(queue)
        raise
    return True


async def _inspect(connection: AmqpClient, method: Method, name: str, *values: Any) -> Any:
    """A passive declare, or None if it is denied, as RabbitMQ may do to a user who can still publish or consume."""
    if (method, name) in connection.hidden:
        return None
    try:
        return await connection.ask(method, _checked(name), *values)
    except Closed as refusal:
        if refusal.code != Code.ACCESS_REFUSED:
            raise
        connection.hidden.add((method, name))  # the broker logs each refusal
        return None


async def _declare(connection: AmqpClient, queue: str, arguments: dict[str, Any], *others: dict[str, Any]) -> None:
    try:
        await connection.ask(Method.QUEUE_DECLARE, queue, False, True, False, False, False, arguments)
    except Closed as refusal:
        if refusal.code != Code.PRECONDITION_FAILED or not others:
            raise
        await _declare(connection, queue, *others)


def _checked(name: str) -> str:
    if len(utf8(name)) > MAX_SHORT:
        raise LinkError(f"the name {name[:40]!r}... is longer than AMQP's {MAX_SHORT} bytes")
    return name


class NewQueue:
    """A queue that a link may have had to make there. While nothing else uses it, its name may be a typo.

    A checkpoint says when the queue was made, until it is seen to be used.
    """

    def __init__(self, state: ReconnectState, link: str, queue: str) -> None:
        self._checkpoints = state.local_site.checkpoints
        self._queue = queue
        self._what = f"the link had to make the queue {queue!r} at {state.remote.name}"
        self._checkpoint = f"amqp made {state.remote.name} {link} {queue}"

    @property
    def is_unused(self) -> bool:
        return self._checkpoints.get(self._checkpoint) is not None

    def record_made(self) -> None:
        self._checkpoints.set(self._checkpoint, b"%f" % time.time())

    def record_used(self) -> None:
        if self.is_unused:
            self._checkpoints.set(self._checkpoint, None)

    def unfilled(self) -> str:
        """For a source: a warning, if one is due."""
        return f"{self._what}, and no message has come into it: check its name" if self._is_overdue() else ""

    async def watch_readers(self, connection: AmqpClient, warn: Callable[[str], None]) -> None:
        """For a destination. Returns once the queue has a consumer or has shrunk, or cannot be seen."""
        before = 0
        with suppress(LinkError):  # the destination meets the same fault, and reports it
            while (found := await counts(connection, self._queue)) is not None:
                waiting, consumers = found
                if consumers or waiting < before:
                    self.record_used()
                    warn("")
                    return
                if waiting and self._is_overdue():
                    warn(f"{self._what}, and nothing reads it: check its name")
                before = waiting
                await asyncio.sleep(_LOOK_SECONDS)

    def _is_overdue(self) -> bool:
        made = self._checkpoints.get(self._checkpoint)
        return made is not None and abs(time.time() - float(made)) > _GRACE_SECONDS
