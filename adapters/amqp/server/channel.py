"""One channel: hands each method to the part that serves it, and closes."""

import logging
from collections.abc import Callable
from typing import Any, Final

from adapters.amqp.errors import AmqpError, Code
from adapters.amqp.methods import Method, decode_arguments, encode_method, label
from adapters.amqp.server.consuming import Consuming
from adapters.amqp.server.context import ChannelContext, ConnectionContext
from adapters.amqp.server.publishing import Publishing
from adapters.amqp.server.topology import TopologyMethods
from adapters.amqp.server.unacked import Unacked
from adapters.amqp.tables import utf8

log = logging.getLogger("crossdock.clients")

# These may overtake publishes that wait for the site to take messages, since they are what makes room.
_OVERTAKING: Final = frozenset((Method.BASIC_ACK, Method.BASIC_NACK, Method.BASIC_REJECT, Method.BASIC_PUBLISH))


class Channel:
    def __init__(
        self, client: ConnectionContext, number: int, fail_connection: Callable[[AmqpError, int], None]
    ) -> None:
        self.context = context = ChannelContext(client, number, self._fail)
        self.unacked = unacked = Unacked()
        topology = TopologyMethods(context)
        self.consuming = consuming = Consuming(context, topology, unacked)
        self.publishing = publishing = Publishing(context, consuming, unacked)
        self._fail_connection = fail_connection
        self._handlers: dict[Method, Any] = {  # each takes its method's arguments
            Method.CHANNEL_FLOW: self._flow,
            Method.ACCESS_REQUEST: lambda *_: context.send(Method.ACCESS_REQUEST_OK, 1),
            Method.EXCHANGE_DECLARE: topology.declare_exchange,
            Method.EXCHANGE_DELETE: topology.delete_exchange,
            Method.EXCHANGE_BIND: topology.bind_exchange,
            Method.EXCHANGE_UNBIND: topology.unbind_exchange,
            Method.QUEUE_DECLARE: topology.declare_queue,
            Method.QUEUE_BIND: topology.bind_queue,
            Method.QUEUE_UNBIND: topology.unbind_queue,
            Method.QUEUE_PURGE: topology.purge_queue,
            Method.QUEUE_DELETE: topology.delete_queue,
            Method.BASIC_QOS: consuming.set_prefetch,
            Method.BASIC_CONSUME: consuming.consume,
            Method.BASIC_CANCEL: consuming.cancel,
            Method.BASIC_CANCEL_OK: lambda _: None,
            Method.BASIC_GET: consuming.get,
            Method.BASIC_RECOVER: consuming.recover,
            Method.BASIC_RECOVER_ASYNC: consuming.recover_silently,
            Method.BASIC_ACK: unacked.ack,
            Method.BASIC_NACK: unacked.nack,
            Method.BASIC_REJECT: lambda tag, requeue: unacked.nack(tag, False, requeue),
            Method.CONFIRM_SELECT: publishing.select_confirms,
            Method.TX_SELECT: publishing.select_transactions,
            Method.TX_COMMIT: publishing.commit,
            Method.TX_ROLLBACK: publishing.roll_back,
        }

    def must_wait(self, method: Method) -> bool:
        publishing = self.publishing
        return bool(publishing.postponed) and (publishing.is_commit_postponed or method not in _OVERTAKING)

    def handle(self, method: Method, payload: bytes) -> None:
        if method is Method.BASIC_PUBLISH:
            self.publishing.begin(payload)
            return
        handler = self._handlers.get(method)
        if handler is None:
            raise AmqpError(Code.COMMAND_INVALID, f"unexpected method {label(method)} on channel {self.context.number}")
        self.unacked.flush()
        handler(*decode_arguments(method, payload))

    def end_read(self) -> None:
        self.unacked.flush()
        self.publishing.confirm_after_commit()

    def release(self) -> None:
        """Cancel the consumers, and give back what they held."""
        if self.context.is_open:
            self.context.is_open = False
            self.publishing.close()
            self.consuming.close()

    def _flow(self, active: bool) -> None:
        if not active:
            raise AmqpError(Code.NOT_IMPLEMENTED, "active=false")
        self.context.send(Method.CHANNEL_FLOW_OK, True)

    def _fail(self, error: AmqpError, method: int) -> None:
        context = self.context
        if error.ends_connection:
            self._fail_connection(error, method)
            return
        # Libraries find out whether something exists by asking for it.
        level = logging.DEBUG if error.code is Code.NOT_FOUND and method != Method.BASIC_PUBLISH else logging.WARNING
        log.log(
            level, "closed channel %d of the connection from %s: %s", context.number, context.connection.address, error
        )
        self.release()
        context.connection.send(
            encode_method(context.number, Method.CHANNEL_CLOSE, error.code, utf8(str(error)), method)
        )
