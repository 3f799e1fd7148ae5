"""One connection to a remote broker. aiormq logs in and runs channels and requests; messages pass it by, undecoded."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import ContextVar, copy_context
from typing import Any, Final, Protocol, TypeVar
from urllib.parse import quote

import aiormq
import aiormq.channel
from aiormq.abc import AbstractChannel
from aiormq.connection import TransportFactory
from pamqp.base import Frame

from adapters.amqp import frames
from adapters.amqp.errors import AmqpError
from adapters.amqp.methods import Method, decode_arguments, encode_method, method_of
from adapters.amqp.remote.frames import CHANNEL, Batch, Sorter
from adapters.link.contract import LinkError
from adapters.link.specs import Remote, RemoteUrl
from adapters.transport.client import CONNECTION_LOST, cause_of, peer_text, tls_context
from broker.model.rabbitmq_federation import site_name

T = TypeVar("T")

LAST_RESORT: Final = {"x-priority": -(1 << 31)}  # the arguments of a consumer that is served after all others

_PROBE: Final = b"crossdock-probe"
_CLOSE_SECONDS: Final = 1.0
_LONGEST_HEARTBEAT: Final = 3600
_HEARTBEAT: Final = frames.frame(frames.HEARTBEAT, 0, b"")
_CODES: Final[dict[type, int]] = {kind: code for code, kind in aiormq.channel.EXCEPTION_MAPPING.items()}

# The library logs each failure, with a traceback, where the link's runner logs it once. Others' use of it still logs.
_is_ours: Final = ContextVar("is_ours", default=False)
for _logger in ("aiormq.connection", "aiormq.channel"):
    logging.getLogger(_logger).addFilter(lambda _: not _is_ours.get())


class Closed(LinkError):
    """The broker closed a channel or the connection, and said why."""

    def __init__(self, code: int, text: str) -> None:
        super().__init__(peer_text(text) or f"closed with code {code}")
        self.code = code


class Owner(Protocol):
    def received(self, batch: Batch) -> None: ...
    def lost(self, error: LinkError) -> None: ...


class _Request(Frame):
    """Encoded by our codec, since pamqp refuses many names that brokers allow, such as any beyond ASCII."""

    synchronous = True

    def __init__(self, method: Method, values: tuple[Any, ...]) -> None:
        group, _, name = method.name.title().partition("_")
        self._payload = encode_method(0, method, *values)[frames.START_BYTES + 4 : -1]
        vars(self).update(index=method.value, valid_responses=[f"{group}.{name}Ok"])

    def marshal(self) -> bytes:
        return self._payload


class _Client(aiormq.Connection):
    # It does not see the frames that pass it by, so it cannot tell a silent broker from a busy one.
    HEARTBEAT_GRACE_MULTIPLIER = 1 << 24


class _Tap(asyncio.StreamReaderProtocol, TransportFactory):
    """The library's socket, whose bytes come to us first."""

    transport: asyncio.Transport | None = None

    def __init__(
        self, remote: Remote, url: RemoteUrl, on_data: Callable[[bytes], None], on_loss: Callable[[LinkError], None]
    ) -> None:
        self.reader = asyncio.StreamReader()
        super().__init__(self.reader)
        self._url, self._tls = url, tls_context(remote, url)
        self._on_data, self._on_loss = on_data, on_loss

    async def create(self, url: object, **_: Any) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        loop = asyncio.get_running_loop()
        self.transport, _tap = await loop.create_connection(lambda: self, self._url.host, self._url.port, ssl=self._tls)
        return self.reader, asyncio.StreamWriter(self.transport, self, self.reader, loop)

    def data_received(self, data: bytes) -> None:
        self._on_data(data)

    def eof_received(self) -> bool:
        return False

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_loss(LinkError(CONNECTION_LOST if exc is None else cause_of(exc)))
        super().connection_lost(None)


class AmqpClient:
    """Tells its owner once that it is lost, and nothing after that or after `close`."""

    _main: AbstractChannel

    def __init__(
        self, remote: Remote, url: RemoteUrl, name: str, tasks: set[asyncio.Task[Any]], missing: set[str]
    ) -> None:
        self.url = url
        self.owner: Owner | None = None
        self.cluster = remote.name  # until the broker gives a name of its own
        self.blocked = ""  # why the broker takes no messages now
        self.frame_max = frames.MAX_FRAME
        self.is_rabbitmq_3 = False
        self.probe_channel = 0
        self.missing = missing  # queues that an earlier connection to the remote found absent, and could not make
        self.hidden: set[tuple[Method, str]] = set()  # the queues and exchanges that the user may not ask about
        self.on_progress: Callable[[], None] | None = None  # a backlog of written bytes is getting through
        self._remote = remote
        self._name = name
        self._tasks = tasks
        self._loop = asyncio.get_running_loop()
        self._heartbeat = min(math.ceil(remote.heartbeat), _LONGEST_HEARTBEAT)
        self._mechanism = "EXTERNAL" if url.user is None and url.is_secure and remote.tls.cert else "PLAIN"
        self._sorter = Sorter()
        self._tap = _Tap(remote, url, self._receive, self._lose)
        self._client: _Client | None = None
        self._side: AbstractChannel | None = None
        self._side_lock = asyncio.Lock()
        self._ended: asyncio.Future[LinkError] = self._loop.create_future()
        self._heard_at = self._loop.time()
        self._is_reading = True
        self._unwritten = 0
        self._timer: asyncio.TimerHandle | None = None

    @property
    def site(self) -> str:
        """Its name in federation, which is the same whatever each site calls the remote."""
        return site_name(self.cluster, self.url.vhost)

    @property
    def is_silent(self) -> bool:
        return self._is_reading and self._loop.time() - self._heard_at > 2 * self._heartbeat

    def survives_refusal(self, name: str) -> bool:
        """RabbitMQ 3 closes the connection with an internal error when a refusal names something beyond Latin-1."""
        return not self.is_rabbitmq_3 or max(name + self.url.vhost, default="") <= "\xff"

    async def open(self) -> None:
        try:
            await self._run(self._log_in())
        except BaseException:
            self._lose(LinkError(CONNECTION_LOST))
            raise
        self._beat()

    async def call(self, method: Method, *values: Any) -> Any:
        """A request on the channel that carries the messages. A refusal ends the connection."""
        return await self._run(self._request(self._main, method, values))

    async def ask(self, method: Method, *values: Any) -> Any:
        """A request on a channel of its own. A refusal raises Closed, and harms nothing else."""
        async with self._side_lock:
            if self._side is None or self._side.is_closed:
                assert self._client is not None
                self._side = await self._run(self._client.channel(publisher_confirms=False))
            try:
                return await self._run(self._request(self._side, method, values))
            except Closed:
                self._side = None
                raise

    async def ignores_exclusive(self, queue: str) -> bool:
        """Whether a queue from which we consume admits an exclusive consumer too, which only a quorum queue does.

        That consumer may be sent one message, which is to be acknowledged on the channel `probe_channel`.
        """
        assert self._client is not None
        if not self.survives_refusal(queue):
            return False
        channel = await self._run(self._client.channel(publisher_confirms=False))
        self.probe_channel = channel.number
        await self._run(self._request(channel, Method.BASIC_QOS, (0, 1, False)))
        try:
            values = (queue, _PROBE, False, False, True, False, LAST_RESORT)
            await self._run(self._request(channel, Method.BASIC_CONSUME, values))
        except Closed:
            return False
        await self._run(self._request(channel, Method.BASIC_QOS, (0, 1, False)))  # lets that message come first
        await self._run(self._request(channel, Method.BASIC_CANCEL, (_PROBE, False)))
        return True

    def write(self, data: bytes) -> None:
        """Whole frames. So are the library's writes, hence the two never mix."""
        transport = self._tap.transport
        if transport is not None and not transport.is_closing():
            transport.write(data)
            self._unwritten += len(data)

    def set_reading(self, on: bool) -> None:
        transport = self._tap.transport
        if on != self._is_reading and transport is not None and not transport.is_closing():
            self._is_reading, self._heard_at = on, self._loop.time()
            (transport.resume_reading if on else transport.pause_reading)()

    def close(self) -> None:
        self.owner = None
        self._lose(LinkError("closed"), politely=not self.is_silent and not self.blocked)

    async def _log_in(self) -> None:
        url = self.url
        login = f"{quote(url.user or '', safe='')}:{quote(url.password or '', safe='')}"
        address = f"amqp://{login}@remote/?heartbeat={self._heartbeat}&auth={self._mechanism}"
        client = self._client = _Client(address, transport_factory=self._tap)
        client.vhost = url.vhost
        await client.connect({"connection_name": self._name})
        self.frame_max = client.connection_tune.frame_max or frames.MAX_FRAME
        self._main = await client.channel(CHANNEL, publisher_confirms=False)

    async def _request(self, channel: Any, method: Method, values: tuple[Any, ...]) -> Any:
        return await channel.rpc(_Request(method, values))

    async def _run(self, work: Coroutine[Any, Any, T]) -> T:
        """In a task of its own, so that the CancelledError by which the library reports a loss stays there."""
        task = self._spawn(work)
        outcomes: list[asyncio.Future[Any]] = [task, self._ended]
        try:
            await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        finally:
            task.cancel()
        if self._ended.done():
            raise self._ended.result()
        if task.cancelled():
            raise LinkError(CONNECTION_LOST)
        if (error := task.exception()) is not None:
            raise _explained(error)
        return task.result()

    def _spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        context = copy_context()
        context.run(_is_ours.set, True)
        task = self._loop.create_task(work, context=context)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        return task

    def _receive(self, data: bytes) -> None:
        self._heard_at = self._loop.time()
        try:
            batch = self._sorter.feed(data)
            if batch.others:
                self._tap.reader.feed_data(b"".join(batch.others))
            ending = next(filter(None, map(self._notice, batch.notices)), None)
        except AmqpError as error:
            self._lose(LinkError(f"it does not speak AMQP 0-9-1: {error.text}"))
            return
        if self.owner is not None:
            self.owner.received(batch)
        if ending is not None:
            self._lose(ending, politely=True)

    def _notice(self, payload: bytes) -> LinkError | None:
        method = method_of(payload)
        arguments = decode_arguments(method, payload)
        if method is Method.BASIC_CANCEL:
            return LinkError("the broker cancelled the consumer, as it does when the queue is deleted or unavailable")
        if method is Method.CONNECTION_START:
            self.cluster = str(arguments[2].get("cluster_name") or self.cluster)
            product, version = arguments[2].get("product"), str(arguments[2].get("version"))
            self.is_rabbitmq_3 = product == "RabbitMQ" and version.startswith("3.")
            offered = arguments[3].decode(errors="replace")
            if self._mechanism not in offered.split():
                return LinkError(
                    f"it offers only these ways to log in, and not {self._mechanism}: {peer_text(offered)}"
                )
        elif method is Method.CONNECTION_BLOCKED:
            self.blocked = f"the broker blocks publishers: {peer_text(arguments[0].decode(errors='replace'))}"
        elif method is Method.CONNECTION_UNBLOCKED:
            self.blocked = ""
        else:
            return Closed(arguments[0], arguments[1].decode(errors="replace"))
        return None

    def _beat(self) -> None:
        if self._ended.done() or self._tap.transport is None:
            return
        patience = max(self._remote.timeout, 3 * self._heartbeat)
        if self._is_reading and self._loop.time() - self._heard_at > patience:
            self._lose(LinkError(f"no heartbeat for {patience:g} s"))
            return
        unwritten = self._tap.transport.get_write_buffer_size()
        if 0 < unwritten < self._unwritten and self.on_progress is not None:
            self.on_progress()
        self._unwritten = unwritten
        if not unwritten and self._heartbeat == 1:  # the library sends one a second at most, which is too few then
            self.write(_HEARTBEAT)
        self._timer = self._loop.call_later(0.5, self._beat)

    def _lose(self, error: LinkError, politely: bool = False) -> None:
        if self._ended.done():
            return
        self._ended.set_result(error)
        if self._timer is not None:
            self._timer.cancel()
        self._spawn(self._hang_up(politely))
        owner, self.owner = self.owner, None
        if owner is not None:
            owner.lost(error)

    async def _hang_up(self, politely: bool) -> None:
        """The closing handshake makes sure that the last acknowledgements count."""
        self.set_reading(True)
        try:
            if self._client is not None:
                await asyncio.wait([self._spawn(self._client.close())], timeout=_CLOSE_SECONDS if politely else 0)
        finally:
            if self._tap.transport is not None:
                self._tap.transport.abort()


Dial = Callable[[str], Awaitable[AmqpClient]]  # gets what the connection is for, to show at the broker


def _explained(error: BaseException) -> LinkError:
    if isinstance(error, aiormq.exceptions.ChannelClosed):
        return Closed(_CODES.get(type(error), 0), str(error.args[-1]))
    if isinstance(error, aiormq.exceptions.ProtocolSyntaxError):
        return LinkError("it does not speak AMQP 0-9-1: its answer was not the one expected")
    return LinkError(cause_of(error))
