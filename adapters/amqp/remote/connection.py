"""One connection to another AMQP broker. Messages and confirms stay raw, and aiormq runs the login and the requests."""

import asyncio
import math
import struct
from codecs import getincrementaldecoder
from collections import defaultdict
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any, Final, Protocol, TypeVar
from urllib.parse import quote

import aiormq
from aiormq.abc import AbstractChannel

from adapters.amqp.errors import AmqpError, Code, malformed
from adapters.amqp.frames import (
    BODY,
    END_BYTE,
    HEADER,
    HEADER_FIELDS_BYTES,
    HEARTBEAT,
    HEARTBEAT_FRAME,
    MAX_FRAME,
    METHOD,
    OVERHEAD,
    START,
)
from adapters.amqp.methods import Method, decode_arguments, encode_method, method_of
from adapters.amqp.remote.library import PipedConnection, Request
from adapters.link.checkpoints import LocalSite
from adapters.link.contract import EndLocation, LinkError
from adapters.link.specs import DestinationSpec, Remote, RemoteUrl, SourceSpec
from adapters.transport.client import CONNECTION_LOST, ClientConnection, Goodbyes, Owner, cause_of, peer_text
from adapters.transport.client_end import RemoteState
from broker.model.rabbitmq_federation import site_name

T = TypeVar("T")

CHANNEL: Final = 1  # the one that carries messages; a delivery on another has its tag negated
LAST_RESORT: Final = {"x-priority": -(1 << 31)}  # the arguments of a consumer that is served after all others

_PROBE: Final = b"crossdock-probe"
_LONGEST_HEARTBEAT: Final = 3600
_CLOSE: Final = encode_method(0, Method.CONNECTION_CLOSE, 200, b"normally closed", 0)
_CLOSE_OK: Final = encode_method(0, Method.CONNECTION_CLOSE_OK)
_CODES: Final[dict[type, int]] = {
    aiormq.ChannelAccessRefused: Code.ACCESS_REFUSED,
    aiormq.ChannelNotFoundEntity: Code.NOT_FOUND,
    aiormq.ChannelLockedResource: Code.RESOURCE_LOCKED,
    aiormq.ChannelPreconditionFailed: Code.PRECONDITION_FAILED,
}
# Not `frame_max`: RabbitMQ delivers a larger content header if that is what a message has.
_LARGEST_FRAME: Final = 16 << 20
_DELIVER: Final = Method.BASIC_DELIVER.value
_RETURN: Final = Method.BASIC_RETURN.value
_ACK: Final = Method.BASIC_ACK.value
_NACK: Final = Method.BASIC_NACK.value
_NOTICES: Final = frozenset(
    (Method.CONNECTION_CLOSE, Method.CONNECTION_CLOSE_OK, Method.CONNECTION_BLOCKED, Method.CONNECTION_UNBLOCKED)
)
_CHANNEL_NOTICES: Final = frozenset((Method.CHANNEL_CLOSE, Method.BASIC_CANCEL))
# Where the broker's own words stand among the arguments.
_TEXT_AT: Final[dict[int, int]] = {Method.CONNECTION_CLOSE: 1, Method.CHANNEL_CLOSE: 1, Method.CONNECTION_BLOCKED: 0}
_NUMBER: Final = struct.Struct(">I")
_TAG: Final = struct.Struct(">Q")
_CONFIRM: Final = struct.Struct(">QB")

Content = tuple[int, bytes, bytes, bytes, bytes]  # delivery tag (0 if returned), exchange, key, properties, body
Confirm = tuple[int, bool, bool]  # number, whether all before it are meant too, whether taken


class Closed(LinkError):
    """The broker closed a channel or the connection, and said why."""

    def __init__(self, code: int, text: str) -> None:
        super().__init__(peer_text(text) or f"closed with code {code}")
        self.code = code


class Incoming:
    """What one read from the broker completed, sorted by who needs it."""

    def __init__(self) -> None:
        self.contents: list[Content] = []
        self.has_returns = False  # one of them was delivered before, and the broker keeps count
        self.confirms: list[Confirm] = []
        self.notices: list[bytes] = []  # the payloads of methods that can end or block the connection
        self.others: list[bytes] = []  # whole frames, for aiormq


class AmqpOwner(Owner, Protocol):
    """The source or destination that uses a connection."""

    def received(self, batch: Incoming) -> None: ...


class AmqpClient(ClientConnection[AmqpOwner]):
    """A connection with one channel for messages, and others for requests that the broker may refuse."""

    _main: AbstractChannel

    def __init__(self, remote: Remote, url: RemoteUrl, goodbyes: Goodbyes, name: str, missing: set[str]) -> None:
        super().__init__(remote, url, goodbyes)
        self.cluster = remote.name  # until the broker gives a name of its own
        self.blocked = ""  # why the broker takes no messages now
        self.frame_max = MAX_FRAME
        self.is_rabbitmq_3 = False
        self.probe_channel = 0
        self.missing = missing  # queues that an earlier connection to the remote found absent, and could not make
        self.hidden: set[tuple[Method, str]] = set()  # the queues and exchanges that the user may not ask about
        self._name = name
        self._interval = min(math.ceil(remote.heartbeat), _LONGEST_HEARTBEAT)
        self._mechanism = "EXTERNAL" if url.user is None and url.is_secure and remote.tls.cert else "PLAIN"
        self._sorter = FrameSorter()
        self._side: AbstractChannel | None = None
        self._side_lock = asyncio.Lock()
        self._goodbye = _CLOSE
        login = f"{quote(url.user or '', safe='')}:{quote(url.password or '', safe='')}"
        address = f"amqp://{login}@remote/?heartbeat={self._interval}&auth={self._mechanism}"
        self._library = PipedConnection(address, url.vhost, self.write, self._hang_up)

    @property
    def site(self) -> str:
        """Its name in federation, which is the same whatever each site calls the remote."""
        return site_name(self.cluster, self.url.vhost)

    def location_of(self, end: SourceSpec | DestinationSpec) -> EndLocation:
        if end.queue or end.stream:
            return EndLocation(self.remote.name, self.url.vhost, None)
        return EndLocation(
            self.remote.name if end.federating is None else self.site, self.url.vhost, end.exchange or ""
        )

    def survives_refusal(self, name: str) -> bool:
        """RabbitMQ 3 closes the connection with an internal error when a refusal names something beyond Latin-1."""
        return not self.is_rabbitmq_3 or max(name + self.url.vhost, default="") <= "\xff"

    async def call(self, method: Method, *values: Any) -> Any:
        """A request on the channel that carries the messages. A refusal ends the connection."""
        return await self._request(self._main, method, *values)

    async def ask(self, method: Method, *values: Any) -> Any:
        """A request on a channel of its own. A refusal raises Closed, and harms nothing else."""
        async with self._side_lock:
            if self._side is None or self._side.is_closed:
                self._side = await self._open_channel()
            try:
                return await self._request(self._side, method, *values)
            except Closed:
                self._side = None
                raise

    async def ignores_exclusive(self, queue: str) -> bool:
        """Whether a queue from which we consume admits an exclusive consumer too, which only a quorum queue does.

        That consumer may be sent one message, which is to be acknowledged on the channel `probe_channel`.
        """
        if not self.survives_refusal(queue):
            return False
        channel = await self._open_channel()
        self.probe_channel = channel.number
        await self._request(channel, Method.BASIC_QOS, 0, 1, False)
        try:
            await self._request(channel, Method.BASIC_CONSUME, queue, _PROBE, False, False, True, False, LAST_RESORT)
        except Closed:
            return False
        await self._request(channel, Method.BASIC_QOS, 0, 1, False)  # lets that message come first
        await self._request(channel, Method.BASIC_CANCEL, _PROBE, False)
        return True

    async def _log_in(self) -> None:
        await self._run(self._library.connect({"connection_name": self._name}))
        self.frame_max = self._library.connection_tune.frame_max or MAX_FRAME
        interval = self._interval
        dead_after = max(self.remote.timeout, 3 * interval)
        self._heartbeat.start(beat_every=interval // 2 or 0.5, silent_after=2 * interval, dead_after=dead_after)
        self._main = await self._open_channel(CHANNEL)

    async def _open_channel(self, number: int | None = None) -> AbstractChannel:
        return await self._run(self._library.channel(number, publisher_confirms=False))

    async def _request(self, channel: Any, method: Method, *values: Any) -> Any:
        return await self._run(channel.rpc(Request(method, values)))

    async def _run(self, work: Coroutine[Any, Any, T]) -> T:
        """Awaits a call of aiormq's, and raises LinkError for whatever stops it.

        The call has a task of its own, so that the CancelledError by which aiormq reports a loss stays there. That task
        ends with its answer or with the connection: if it were cancelled, aiormq would close the channel and log that.
        """
        [outcome] = await self.wait_for(asyncio.gather(work, return_exceptions=True))
        if isinstance(outcome, aiormq.ChannelClosed):
            raise Closed(_CODES.get(type(outcome), 0), str(outcome.args[-1]))
        if isinstance(outcome, BaseException):
            raise LinkError(cause_of(outcome))
        return outcome

    def _read(self, data: bytes) -> None:
        try:
            batch = self._sorter.feed(data)
            ending = next(filter(None, map(self._notice, batch.notices)), None)
            for frame in batch.others:
                self._library.feed(frame)
        except AmqpError as error:
            self.fail(LinkError(f"it does not speak AMQP 0-9-1: {error.text}"))
            return
        if self.owner is not None:
            self.owner.received(batch)
        if ending is not None:
            self.fail(ending, politely=True)

    def _notice(self, payload: bytes) -> LinkError | None:
        """Acts on a method that concerns the whole connection. Returns the error with which that ends, if it does."""
        method = method_of(payload)
        if method is Method.CONNECTION_CLOSE_OK:
            self._hang_up()
            return None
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
            if method is Method.CONNECTION_CLOSE:
                self._goodbye = _CLOSE_OK
            return Closed(arguments[0], arguments[1].decode(errors="replace"))
        return None

    def _beat(self) -> None:
        self.write(HEARTBEAT_FRAME)

    def _say_goodbye(self) -> None:
        if self.blocked or self.is_silent:  # the broker reads nothing
            self._hang_up()
        else:
            self.write(self._goodbye)

    def _on_end(self) -> None:
        self._goodbyes.add(self._library.abandon())

    def _explain_loss(self, cause: Exception | None) -> LinkError:
        return LinkError(CONNECTION_LOST if cause is None else cause_of(cause))


@dataclass(slots=True)
class LinkState:
    """What one link's ends keep from one attempt to the next."""

    was_overfull: bool = False  # the source closed while it held all the bytes that it may
    was_refused: bool = False  # the source asked to consume, and was not granted that
    # A failed destination's connection, kept while the broker blocks it and owes it confirms, and why it failed.
    blocked: AmqpClient | None = None
    obstacle: str = ""
    taken_late: set[int] = field(default_factory=set)  # confirmed on that connection
    has_late_refusal: bool = False  # on that connection
    # The broker counts a federated queue's own consumer, that of the link's other direction, among the queue's.
    has_consumer: bool = False  # or may have
    consumers_started: int = 0


class ReconnectState(RemoteState):
    """What the ends on one AMQP broker share, and how they connect to it."""

    def __init__(self, remote: Remote, local_site: LocalSite) -> None:
        super().__init__(remote, local_site)
        self.links = defaultdict[str, LinkState](LinkState)
        self._missing: set[str] = set()

    async def connect(self, purpose: str) -> AmqpClient:
        """A new connection, which the broker shows with its `purpose`. Raises LinkError."""
        name = f"crossdock {self.local_site.site}: {purpose}"
        return await self.failover.first_working(
            lambda url: AmqpClient(self.remote, url, self.goodbyes, name, self._missing).open()
        )


class FrameSorter:
    """Cuts a broker's bytes into frames, and joins those of each message without decoding it."""

    def __init__(self) -> None:
        self._unread: list[bytes] = []
        self._needed = 0
        self._start: tuple[int, bytes, bytes] | None = None
        self._channel = CHANNEL  # of `_start`
        self._is_redelivered = False
        self._properties = b""
        self._pieces: list[bytes] = []
        self._missing = 0

    def feed(self, data: bytes) -> Incoming:
        """Raises AmqpError for what is not AMQP 0-9-1."""
        batch = Incoming()
        if self._unread:
            self._unread.append(data)
            self._needed -= len(data)
            if self._needed > 0:
                return batch
            data, self._unread = b"".join(self._unread), []
        try:
            self._sort(data, batch)
        except (IndexError, struct.error):
            raise malformed("a frame is too short for its content") from None
        return batch

    def _sort(self, data: bytes, batch: Incoming) -> None:
        at, length, end = 0, len(data), 0
        while length - at >= OVERHEAD:
            kind, channel, size = START.unpack_from(data, at)
            end = at + size + OVERHEAD
            if size > _LARGEST_FRAME or not METHOD <= kind <= HEARTBEAT:
                raise malformed("it sent something other than a frame")
            if end > length:
                break
            if data[end - 1] != END_BYTE:
                raise malformed("a frame lacks its end mark")
            if kind == METHOD:
                self._method(data, at, end, channel, batch)
            elif kind == HEADER or kind == BODY:  # noqa: SIM109 (the usual case, kept cheap)
                if self._start is None or channel != self._channel or (kind == BODY) != (self._missing > 0):
                    raise malformed("a content frame is out of place")
                if kind == HEADER:
                    self._missing = _TAG.unpack_from(data, at + 11)[0]
                    self._properties = data[at + 7 + HEADER_FIELDS_BYTES : end - 1]
                else:
                    self._missing -= size
                    self._pieces.append(data[at + 7 : end - 1])
                if self._missing <= 0:
                    batch.contents.append((*self._start, self._properties, b"".join(self._pieces)))
                    self._start, self._pieces = None, []
                    if self._is_redelivered and b"x-delivery-count" in self._properties:
                        batch.has_returns = True
            at = end
        if at < length:
            self._unread, self._needed = [data[at:]], end - length

    def _method(self, data: bytes, at: int, end: int, channel: int, batch: Incoming) -> None:
        method = _NUMBER.unpack_from(data, at + 7)[0]
        if method == _DELIVER:
            at += 12 + data[at + 11]
            tag = _TAG.unpack_from(data, at)[0]
            key_at = at + 10 + data[at + 9]
            self._channel, self._is_redelivered = channel, data[at + 8] != 0
            self._start = (tag if channel == CHANNEL else -tag, data[at + 10 : key_at], data[key_at + 1 : end - 1])
        elif method == _ACK or method == _NACK:  # noqa: SIM109
            number, flags = _CONFIRM.unpack_from(data, at + 11)
            batch.confirms.append((number, bool(flags & 1), method == _ACK))
        elif method == _RETURN:
            at += 14 + data[at + 13]
            key_at = at + 1 + data[at]
            self._start = (0, data[at + 1 : key_at], data[key_at + 1 : end - 1])
        else:
            frame = _in_utf8(channel, data[at + 7 : end - 1]) if method in _TEXT_AT else data[at:end]
            is_notice = method in _NOTICES or (channel == CHANNEL and method in _CHANNEL_NOTICES)
            if is_notice or method == Method.CONNECTION_START:
                batch.notices.append(frame[7:-1])
            if not is_notice and method != Method.BASIC_CANCEL:
                batch.others.append(frame)


def _in_utf8(channel: int, payload: bytes) -> bytes:
    """The method's frame, with its text as UTF-8. On any other text the library would drop the connection.

    RabbitMQ 3 writes Latin-1, and any broker may cut a long text within a character.
    """
    method = method_of(payload)
    arguments, at = decode_arguments(method, payload), _TEXT_AT[method]
    try:
        text = getincrementaldecoder("utf-8")().decode(arguments[at])
    except UnicodeDecodeError:
        text = arguments[at].decode("latin-1")
    arguments[at] = text.encode()
    return encode_method(channel, method, *arguments)
