"""One AMQP session: answers each attach with a link to the node that it names, and hands frames to their links."""

from functools import partial
from typing import Any, Final

from adapters.amqp10 import frames
from adapters.amqp10.consuming import ConsumerLink, outcome_of
from adapters.amqp10.context import WINDOW, AmqpLink, ConnectionContext, SessionContext
from adapters.amqp10.frames import SERIAL, AmqpError, encode_error
from adapters.amqp10.publishing import PublisherLink, place_of
from adapters.amqp10_format.convert import queue_address
from adapters.amqp10_format.decode import Malformed, field, items, number
from adapters.amqp10_format.encode import (
    FALSE,
    NULL,
    TRUE,
    boolean,
    composite,
    encode,
    string,
    ubyte,
    uint,
    ulong,
    ushort,
)
from adapters.amqp10_format.values import Described, Symbol, Timestamp
from broker.api import Session
from broker.model.errors import Refused
from broker.model.message import Message
from broker.model.reply_addresses import DIRECT_REPLY, TOPIC_AS_QUEUE
from broker.model.settings import Binding, QueueSettings
from broker.model.stream_settings import Start, StartAt, at_offset, relative_start

_MAX_HANDLE: Final = 1023
_MOST_LINKS: Final = 4096  # of a connection
_SETTLED: Final = 1
_MIXED: Final = 2
_MAX_LABEL: Final = 255  # of a link's name, as the site keeps it to show to operators
_PRIORITY: Final = Symbol("rabbitmq:priority")
_OFFSET_FILTER: Final = Symbol("rabbitmq:stream-offset-spec")
_NOT_QUEUES: Final = (TOPIC_AS_QUEUE, DIRECT_REPLY.encode())


class AmqpSession:
    """An AMQP 1.0 session. Our channel and handles are the client's own numbers, so they are within its limits."""

    def __init__(self, client: ConnectionContext, channel: int, begin: list[Any]) -> None:
        self.context = SessionContext(client, channel, begin)
        self._client = client
        self._links: dict[int, AmqpLink] = {}
        self._published: set[PublisherLink] = set()
        self.context.send(frames.BEGIN, ushort(channel), uint(0), uint(WINDOW), uint(SERIAL >> 1), uint(_MAX_HANDLE))

    def take(self, code: int, fields: list[Any], body: bytes, payload_at: int) -> None:
        """An AmqpError from here ends the session."""
        if code == frames.TRANSFER:
            self._transfer(fields, body[payload_at:])
        elif code == frames.DISPOSITION:
            self._disposition(fields, body)
        elif code == frames.FLOW:
            self._flow(fields)
        elif code == frames.ATTACH:
            self._attach(_Attach(self.context, fields, body))
        else:
            link = self._link(number(fields, 0))
            link.detach(closed=field(fields, 1, bool, False))
            del self._links[link.handle]
            self._client.links -= 1

    def end_read(self) -> None:
        while self._published:
            self._published.pop().settle_after_commit()

    def refresh(self) -> None:
        for link in list(self._links.values()):
            if link.is_open:
                link.refresh()

    def end(self, error: Exception | None = None) -> None:
        self.context.send(frames.END, encode_error(error))
        self.release()

    def release(self) -> None:
        self.context.is_open = False
        self._client.links -= len(self._links)
        while self._links:
            link = self._links.popitem()[1]
            if link.is_open:
                link.release()

    def _link(self, handle: int) -> AmqpLink:
        if handle not in self._links:
            raise AmqpError("session:unattached-handle", f"no link has the handle {handle}")
        return self._links[handle]

    def _attach(self, attach: "_Attach") -> None:
        if attach.handle in self._links:
            raise AmqpError("session:handle-in-use", f"the handle {attach.handle} is in use")
        if attach.handle > _MAX_HANDLE or self._client.links >= _MOST_LINKS:
            text = f"a session may have {_MAX_HANDLE + 1} links, and a connection {_MOST_LINKS}"
            raise AmqpError("resource-limit-exceeded", text)
        self._client.connection.hold(self._add_link(attach))

    async def _add_link(self, attach: "_Attach") -> None:
        if not self.context.is_open:
            return
        link = await attach.link()
        if self.context.is_open:
            self._links[link.handle] = link
            self._client.links += 1
        elif link.is_open:
            link.release()

    def _transfer(self, fields: list[Any], payload: bytes) -> None:
        link = self._link(number(fields, 0))
        self.context.count_transfer()
        if not link.is_open:
            if field(fields, 4, bool) and not field(fields, 5, bool):
                self._client.drops.count("sent on a closed link", "an AMQP 1.0 publisher")
            return
        try:
            if not isinstance(link, PublisherLink):
                raise AmqpError("illegal-state", "a transfer came on a link that the client receives from")
            self._published.add(link)
            link.take_transfer(fields, payload)
        except AmqpError as error:
            link.detach(error)

    def _flow(self, fields: list[Any]) -> None:
        was_full = self.context.is_full
        self.context.take_flow(fields)
        self.context.write()
        if (handle := number(fields, 4, -1)) >= 0:
            if (link := self._link(handle)).is_open:
                link.take_flow(fields)
        elif field(fields, 9, bool):
            self.context.send_flow()
        if was_full or self.context.is_full:
            self.refresh()

    def _disposition(self, fields: list[Any], body: bytes) -> None:
        if not field(fields, 0, bool):  # of its own publishes, which we settle first
            return
        first, is_settled = number(fields, 1), field(fields, 3, bool, False)
        last = number(fields, 2, first)
        how = outcome_of(fields[4] if len(fields) > 4 else None)
        if how is None and not is_settled:
            return
        unsettled, span = self.context.unsettled, (last - first) & SERIAL
        if span < len(unsettled):
            named = [(first + step) & SERIAL for step in range(span + 1)]
        else:
            named = [delivery for delivery in unsettled if (delivery - first) & SERIAL <= span]
        serials: dict[AmqpLink, list[int]] = {}
        for delivery in named:
            if (held := unsettled.pop(delivery, None)) is not None:
                serials.setdefault(held[0], []).append(held[1])
        for link, some in serials.items():
            if isinstance(link, ConsumerLink) and link.is_open:
                link.subscription.settle(some, how or link.default_outcome)
        if serials and not is_settled:
            answer = FALSE, uint(first), uint(last), TRUE, items(body)[4]
            self._client.session.after_commit(partial(self.context.send, frames.DISPOSITION, *answer))


class _Attach:
    """One attach frame, and its answer."""

    def __init__(self, context: SessionContext, fields: list[Any], body: bytes) -> None:
        self._context = context
        self._session = context.client.session
        self._fields = fields + [None] * (14 - len(fields))
        self._raw = items(body) + [NULL] * 7
        self._name: str = field(fields, 0, str, "")
        self._is_consumer: bool = field(fields, 2, bool, False)
        self._mode = number(fields, 3, _MIXED, 2)
        self._own_queue = ""
        self.handle = number(fields, 1)

    async def link(self) -> AmqpLink:
        """One that is refused is answered without its terminus, and detached."""
        try:
            if field(self._fields, 7, dict):
                raise AmqpError("not-implemented", "links cannot be resumed")
            link = await self._consumer() if self._is_consumer else self._publisher()
        except (AmqpError, Malformed, Refused) as error:
            link = AmqpLink(self._context, self.handle)
            link.own_queue = self._own_queue
            self._answer(NULL, 0)
            link.detach(error)
            return link
        link.own_queue = self._own_queue
        link.refresh()
        return link

    def _publisher(self) -> AmqpLink:
        code, target = frames.unpack(self._fields[6])
        if code not in (0, frames.TARGET):
            raise AmqpError("not-implemented", "transactions are not supported")
        address = self._address(target)
        place = place_of(address, "the target") if address else None
        if place is not None:
            _check_target(self._session, *place)
        link = PublisherLink(self._context, self.handle, place, number(self._fields, 9, 0))
        self._answer(self._terminus(frames.TARGET, address, target), link.max_size)
        return link

    async def _consumer(self) -> AmqpLink:
        source = frames.unpack(self._fields[5])[1]
        start = _start_in(field(source, 7, dict, {}))
        default = outcome_of(source[8] if len(source) > 8 else None)
        link = ConsumerLink(self._context, self.handle, self._mode == _SETTLED, number(self._fields, 10, 0, 64))
        address = self._address(source)
        queue = self._queue_behind(address)
        if self._session.streams.has(queue):
            stream = self._session.streams.open(queue)
            is_next = start is None or start.at is StartAt.NEXT
            sequence = stream.last + 1 if is_next else await stream.resolve(start or Start(StartAt.NEXT))
            self._session.login.check_current()
            link.read_stream(queue, self._name[:_MAX_LABEL], sequence)
        elif start is not None or field(source, 6, Symbol) == Symbol("copy"):
            self._session.inspect_queue(queue)  # the client means to look, and would empty the queue
            raise AmqpError("not-implemented", f"only a stream can be replayed or browsed, and {queue!r} is a queue")
        else:
            priority = field(self._fields, 13, dict, {}).get(_PRIORITY)
            link.subscribe(queue, self._name[:_MAX_LABEL], priority if type(priority) is int else 0)
        link.default_outcome = default or link.default_outcome
        echoed = (items(self._raw[5]) + [NULL] * 10)[7:10]  # the filter, the default outcome and the outcomes
        self._answer(self._terminus(frames.SOURCE, address, source, NULL, NULL, *echoed), 0)
        return link

    def _address(self, terminus: list[Any]) -> str:
        if not field(terminus, 4, bool):
            return str(field(terminus, 0, str, ""))
        self._own_queue = _make_own_queue(self._session)
        return queue_address(self._own_queue)

    def _queue_behind(self, address: str) -> str:
        exchange, key = place_of(address, "the source")
        if not exchange:
            return key.decode()
        self._session.check_subscribe(exchange, key)
        self._own_queue = _make_own_queue(self._session)
        self._session.adopt(self._own_queue, exchange)
        self._session.bind(Binding(exchange, self._own_queue, key))
        return self._own_queue

    def _terminus(self, code: int, address: str, asked: list[Any], *rest: bytes) -> bytes:
        return composite(code, encode(address or None), NULL, NULL, NULL, boolean(field(asked, 4, bool, False)), *rest)

    def _answer(self, terminus: bytes, max_size: int) -> None:
        if self._is_consumer:
            modes = ubyte(self._mode == _SETTLED), self._raw[4]
            ends = terminus, self._raw[6], NULL, NULL, uint(0)
        else:
            modes = ubyte(self._mode), ubyte(0)
            ends = self._raw[5], terminus, NULL, NULL, NULL
        start = string(self._name), uint(self.handle), boolean(not self._is_consumer)
        self._context.send(frames.ATTACH, *start, *modes, *ends, ulong(max_size) if max_size else NULL)


def _check_target(session: Session, exchange: str, key: bytes) -> None:
    session.check_publish(Message(exchange, key, b""))
    if exchange or key.startswith(_NOT_QUEUES) or session.leads_to_another_site(key):
        return
    if not session.has_queue(key.decode()):
        raise AmqpError("not-found", f"no {session.describe('queue', key.decode())}")


def _make_own_queue(session: Session) -> str:
    return session.declare_queue("", QueueSettings(durable=False, exclusive=True)).name


def _start_in(filters: dict[Any, Any]) -> Start | None:
    """Any other filter is refused: left out silently, it would deliver what the client did not ask for."""
    start = None
    for name, value in filters.items():
        kind = value.descriptor if isinstance(value, Described) else name
        if _OFFSET_FILTER not in (kind, name):
            raise AmqpError("not-implemented", "the only filter is rabbitmq:stream-offset-spec")
        start = _start(value.value if isinstance(value, Described) else value)
    return start


def _start(value: Any) -> Start:
    if isinstance(value, Symbol):
        value = value.name
    if isinstance(value, Timestamp):
        return Start(StartAt.TIME, value.ms * 1000)
    if type(value) is int:
        return at_offset(value)
    if isinstance(value, str) and (start := relative_start(value)) is not None:
        return start
    forms = "first, last, next, a number, a timestamp or an interval such as '10m'"
    raise AmqpError("invalid-field", f"rabbitmq:stream-offset-spec must be {forms}")
