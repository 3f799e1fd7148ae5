"""A channel's methods for exchanges, queues and bindings."""

from typing import Any, Final

from adapters.amqp.errors import AmqpError, Code, not_for_streams, precondition_failed
from adapters.amqp.methods import Method
from adapters.amqp.server import federation_upstream
from adapters.amqp.server.context import ChannelContext
from broker.api import Stream
from broker.model.reply_addresses import DIRECT_REPLY
from broker.model.settings import QUORUM, Binding
from broker.model.x_arguments import exchange_settings, is_stream, queue_settings, stream_settings

Table = dict[str, Any]

_MOST_COUNTED: Final = (1 << 32) - 1


class TopologyMethods:
    """Serves a channel's methods for exchanges, queues and bindings."""

    def __init__(self, context: ChannelContext) -> None:
        self._context = context
        self._session = context.session
        self._last_queue = ""

    def queue_named(self, name: str) -> str:
        """An empty name stands for the queue that this channel declared last."""
        if not name and not self._last_queue:
            raise AmqpError(Code.NOT_FOUND, "no previously declared queue")
        return _one_line(name) if name else self._last_queue

    def declare_exchange(
        self,
        name: str,
        kind: str,
        passive: bool,
        durable: bool,
        auto_delete: bool,
        internal: bool,
        no_wait: bool,
        table: Table,
    ) -> None:
        name = _one_line(name)
        if not name:
            raise AmqpError(Code.ACCESS_REFUSED, "operation not permitted on the default exchange")
        if passive:
            self._session.inspect_exchange(name)
        else:
            what = self._session.describe("exchange", name)
            kind = federation_upstream.exchange_type(kind)
            self._session.declare_exchange(name, exchange_settings(what, kind, durable, auto_delete, internal, table))
        self._answer(name, no_wait, Method.EXCHANGE_DECLARE_OK)

    def delete_exchange(self, name: str, if_unused: bool, no_wait: bool) -> None:
        self._session.delete_exchange(_one_line(name), if_unused)
        self._answer(name, no_wait, Method.EXCHANGE_DELETE_OK)

    def bind_exchange(self, destination: str, source: str, key: bytes, no_wait: bool, table: Table) -> None:
        self._session.bind(Binding(_one_line(source), _one_line(destination), key, True, table))
        self._answer(destination, no_wait, Method.EXCHANGE_BIND_OK)

    def unbind_exchange(self, destination: str, source: str, key: bytes, no_wait: bool, table: Table) -> None:
        self._session.unbind(Binding(_one_line(source), _one_line(destination), key, True, table))
        self._answer(destination, no_wait, Method.EXCHANGE_UNBIND_OK)

    def declare_queue(
        self, name: str, passive: bool, durable: bool, exclusive: bool, auto_delete: bool, no_wait: bool, table: Table
    ) -> None:
        if name == DIRECT_REPLY or name.startswith(f"{DIRECT_REPLY}."):
            # How a server asks whether the caller still waits for its reply.
            if name != DIRECT_REPLY and not self._session.has_queue(name):
                raise AmqpError(Code.NOT_FOUND, f"no {self._session.describe('queue', name)}")
            self._answer(name, no_wait, Method.QUEUE_DECLARE_OK, name, 0, 1)
            return
        name, session = _one_line(name), self._session
        what = session.describe("queue", name)
        if passive and session.streams.has(name):
            counts = _counts(session.streams.find(name))
        elif passive:
            info = session.inspect_queue(name)
            counts = info.messages, info.consumers
        elif is_stream(table):
            if not name:
                raise precondition_failed("a stream cannot be server-named")
            limits = stream_settings(what, durable, exclusive, auto_delete, table)
            counts = _counts(session.streams.declare(name, limits))
        else:
            settings = queue_settings(what, durable, exclusive, auto_delete, table)
            if settings.kind == QUORUM and not name:
                raise precondition_failed("a quorum queue cannot be server-named")
            info = session.declare_queue(name, settings)
            name, counts = info.name, (info.messages, info.consumers)
        self._last_queue = name
        self._answer(name, no_wait, Method.QUEUE_DECLARE_OK, name, *counts)

    def refuse_for_a_stream(self, name: str, method: str) -> None:
        if self._session.streams.has(name):
            self._session.streams.open(name)  # a stranger learns nothing of what exists
            raise not_for_streams(method, self._session.describe("queue", name))

    def bind_queue(self, queue: str, exchange: str, key: bytes, no_wait: bool, table: Table) -> None:
        self._session.bind(self._queue_binding(queue, exchange, key, table))
        self._answer(self.queue_named(queue), no_wait, Method.QUEUE_BIND_OK)

    def unbind_queue(self, queue: str, exchange: str, key: bytes, table: Table) -> None:
        self._session.unbind(self._queue_binding(queue, exchange, key, table))
        self._answer(self.queue_named(queue), False, Method.QUEUE_UNBIND_OK)

    def purge_queue(self, name: str, no_wait: bool) -> None:
        self.refuse_for_a_stream(self.queue_named(name), "queue.purge")
        count = self._session.purge_queue(self.queue_named(name))
        if not no_wait:
            self._context.send_when_stored(Method.QUEUE_PURGE_OK, count)

    def delete_queue(self, name: str, if_unused: bool, if_empty: bool, no_wait: bool) -> None:
        count = self._session.delete_queue(self.queue_named(name), if_unused, if_empty)
        self._answer(self.queue_named(name), no_wait, Method.QUEUE_DELETE_OK, min(count, _MOST_COUNTED))

    def _queue_binding(self, queue: str, exchange: str, key: bytes, table: Table) -> Binding:
        name = self.queue_named(queue)
        return Binding(_one_line(exchange), name, key if queue or key else name.encode(), False, table)

    def _answer(self, about: str, no_wait: bool, method: Method, *values: Any) -> None:
        if no_wait:
            return
        if self._session.is_unstored(_one_line(about)):
            self._context.send_when_stored(method, *values)
        else:
            self._context.send(method, *values)


def _counts(stream: Stream) -> tuple[int, int]:
    stream.trim()
    return min(stream.count, _MOST_COUNTED), len(stream.readers)


def _one_line(name: str) -> str:
    """RabbitMQ takes line breaks out of names."""
    return name.replace("\n", "").replace("\r", "")
