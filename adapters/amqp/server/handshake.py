"""From the protocol header to an open connection."""

from collections.abc import Callable
from typing import Any, Final

from msgspec.structs import replace

from adapters.amqp import frames
from adapters.amqp.errors import AmqpError, Code
from adapters.amqp.methods import Method, encode_method, label
from adapters.amqp.server.context import ConnectionContext, has_capability
from adapters.amqp.tables import decode_table
from adapters.transport.connection import Connection
from adapters.transport.handshake import plain_credentials, product_version
from broker.api import Broker, Session
from broker.model.errors import Refused
from broker.model.identity import Credentials, Identity

_HEARTBEAT_SECONDS: Final = 60
_CAPABILITIES: Final = (
    "publisher_confirms",
    "exchange_exchange_bindings",
    "basic.nack",
    "consumer_cancel_notify",
    "connection.blocked",
    "consumer_priorities",
    "authentication_failure_close",
    "per_consumer_qos",
    "direct_reply_to",
)


class Handshake:
    def __init__(
        self, broker: Broker, connection: Connection, vhost: str, fail: Callable[[AmqpError, int], None]
    ) -> None:
        self.client_properties: dict[str, Any] = {}
        self.channel_max = frames.MAX_CHANNELS
        self.frame_max = frames.MAX_FRAME
        self._broker = broker
        self._connection = connection
        self._vhost = vhost
        self._fail = fail
        self._expected = Method.CONNECTION_START_OK
        self._identity = Identity("", ())
        self._login = Credentials()  # without its secret
        self._heartbeat = 0

    def start(self) -> None:
        properties = {
            "product": "crossdock",
            "version": product_version(),
            "platform": "Python",
            "cluster_name": self._broker.site,
            "capabilities": dict.fromkeys(_CAPABILITIES, True),
        }
        mechanisms = b"PLAIN AMQPLAIN" if self._connection.certificate is None else b"PLAIN AMQPLAIN EXTERNAL"
        self._connection.send(encode_method(0, Method.CONNECTION_START, 0, 9, properties, mechanisms, b"en_US"))

    def step(self, method: Method, arguments: list[Any]) -> ConnectionContext | None:
        """Takes the next method of the handshake. Returns the context once the connection is open."""
        if method is not self._expected:
            raise AmqpError(Code.COMMAND_INVALID, f"expected {label(self._expected)}, not {label(method)}")
        if method is Method.CONNECTION_START_OK:
            self.client_properties = arguments[0]
            self._connection.hold(self._log_in(_login(arguments[1], arguments[2], self._connection)))
        elif method is Method.CONNECTION_TUNE_OK:
            self._tune(*arguments)
        else:
            return self._open(arguments[0] or self._vhost)
        return None

    async def renew(self, session: Session, secret: bytes) -> None:
        try:
            who = await self._broker.identify(replace(self._login, password=secret))
            if not session.is_closed:
                session.renew(who)
                self._connection.send(encode_method(0, Method.CONNECTION_UPDATE_SECRET_OK))
        except Refused as error:
            refusal = AmqpError(Code.NOT_ALLOWED, f"the new secret was refused: {error.text}")
            self._fail(refusal, Method.CONNECTION_UPDATE_SECRET)

    async def _log_in(self, login: Credentials) -> None:
        self._login = replace(login, password=b"")
        try:
            self._identity = await self._broker.identify(login)
        except Refused as error:
            if has_capability(self.client_properties, "authentication_failure_close"):
                self._fail(AmqpError(Code.ACCESS_REFUSED, f"Login was refused: {error.text}"), 0)
            else:
                self._connection.close()
            return
        self._expected = Method.CONNECTION_TUNE_OK
        self._connection.send(
            encode_method(0, Method.CONNECTION_TUNE, self.channel_max, self.frame_max, _HEARTBEAT_SECONDS)
        )

    def _tune(self, channel_max: int, frame_max: int, heartbeat: int) -> None:
        if channel_max > self.channel_max:
            text = f"negotiated channel_max = {channel_max} is higher than the maximum of {self.channel_max}"
            raise AmqpError(Code.NOT_ALLOWED, text)
        if frame_max and not frames.MIN_FRAME <= frame_max <= self.frame_max:
            text = f"negotiated frame_max = {frame_max} is not between {frames.MIN_FRAME} and {self.frame_max}"
            raise AmqpError(Code.NOT_ALLOWED, text)
        self.channel_max, self.frame_max = channel_max or self.channel_max, frame_max or self.frame_max
        self._expected, self._heartbeat = Method.CONNECTION_OPEN, heartbeat

    def _open(self, vhost: str) -> ConnectionContext:
        try:
            session = self._broker.connect(self._identity, vhost)
        except Refused as error:
            raise AmqpError(Code.NOT_ALLOWED, error.text) from None
        name = self.client_properties.get("connection_name")
        self._connection.serve(session, "amqp", name if isinstance(name, str) else "", self.client_properties)
        # Clients that beat only once an interval have a little slack, as they do with RabbitMQ.
        self._connection.established(self._heartbeat / 2, self._heartbeat * 2.5)
        self._connection.send(encode_method(0, Method.CONNECTION_OPEN_OK, b""))
        return ConnectionContext(self._broker, self._connection, session, self.frame_max, self.client_properties)


def _login(mechanism: bytes, response: bytes, connection: Connection) -> Credentials:
    address, certificate = connection.address, connection.certificate
    if mechanism == b"EXTERNAL" and certificate is not None:
        return Credentials(None, b"", address, certificate)
    if mechanism == b"PLAIN":
        if (login := plain_credentials(response, connection)) is not None:
            return login
    elif mechanism == b"AMQPLAIN":
        table = decode_table(response)
        user, password = table.get("LOGIN"), table.get("PASSWORD")
        if isinstance(user, str) and isinstance(password, str | bytes):
            return Credentials(user, password.encode() if isinstance(password, str) else password, address, certificate)
    else:
        raise AmqpError(
            Code.COMMAND_INVALID, f"unknown authentication mechanism {mechanism.decode(errors='replace')!r}"
        )
    raise AmqpError(Code.SYNTAX_ERROR, f"the {mechanism.decode()} response lacks a user name or a password")
