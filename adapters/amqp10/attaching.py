"""Answering an attach: reads its source or target, finds or makes the node, and makes the link."""

from typing import Any, Final

from adapters.amqp10 import frames
from adapters.amqp10.consuming import ConsumerLink, outcome_of
from adapters.amqp10.context import AmqpLink, SessionContext
from adapters.amqp10.frames import AmqpError
from adapters.amqp10.publishing import PublisherLink, place_of
from adapters.amqp10_format.addresses import queue_address
from adapters.amqp10_format.decode import Described, Malformed, Symbol, Timestamp, field, items, number
from adapters.amqp10_format.encode import NULL, boolean, composite, encode, string, ubyte, uint, ulong
from broker.api import Session
from broker.model.errors import Refused
from broker.model.message import Message
from broker.model.reply_addresses import DIRECT_REPLY, TOPIC_AS_QUEUE
from broker.model.settings import Binding, QueueSettings
from broker.model.stream_settings import Start, StartAt, at_offset, relative_start

_SETTLED: Final = 1
_MIXED: Final = 2
_MAX_LABEL: Final = 255  # of a link's name, as the site keeps it to show to operators
_PRIORITY: Final = Symbol("rabbitmq:priority")
_OFFSET_FILTER: Final = Symbol("rabbitmq:stream-offset-spec")
_NOT_QUEUES: Final = (TOPIC_AS_QUEUE, DIRECT_REPLY.encode())


class Attach:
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
