"""From the first frame to an open connection, and a newer secret for it."""

from collections.abc import Callable
from typing import Any, Final

from adapters.rabbit_stream.codec import array, encode, numbers, response, string, string_map
from adapters.rabbit_stream.codes import Code, Key, StreamError
from adapters.transport.connection import Connection
from adapters.transport.handshake import plain_credentials, product_version
from broker.api import Broker, Session
from broker.model.errors import Refused
from broker.model.identity import Credentials, Identity

_HEARTBEAT_SECONDS: Final = 60
_FRAME_BEFORE_OPEN: Final = 32 << 10  # a token must fit
_LEAST_FRAME: Final = 1024
_USUAL_FRAME: Final = 1 << 20
_AROUND_A_BODY: Final = 64 << 10
_LARGEST_FRAME: Final = (1 << 31) - 1


class Handshake:
    def __init__(self, broker: Broker, connection: Connection, vhost: str, address: tuple[str, int]) -> None:
        self.frame_max = _FRAME_BEFORE_OPEN
        self.broker = broker
        self.connection = connection
        self._vhost = vhost
        self.address = address  # the host and port that the client is told to dial
        self._expected: tuple[Key, ...] = (Key.PEER_PROPERTIES,)
        self._properties: dict[str, Any] = {}
        self._identity = Identity("", ())
        self._mechanism = ""
        self._agreed_frame = min(max(broker.limits.message_size + _AROUND_A_BODY, _USUAL_FRAME), _LARGEST_FRAME)
        self._heartbeat = 0

    def step(self, key: Key, fields: list[Any]) -> Session | None:
        """The session, once the connection is open."""
        if key not in self._expected:
            raise StreamError(Code.UNKNOWN_FRAME, f"expected {self._expected[0].name}, not {key.name}")
        if key is Key.OPEN:
            return self._open(*fields)
        steps: dict[Key, Callable[..., None]] = {
            Key.PEER_PROPERTIES: self._introduce,
            Key.SASL_HANDSHAKE: self._offer_mechanisms,
            Key.SASL_AUTHENTICATE: self._authenticate,
            Key.TUNE: self._tune,
        }
        steps[key](*fields)
        return None

    async def renew(self, session: Session, correlation: int, mechanism: str, data: bytes) -> None:
        login = self._read_login(mechanism, data)
        code, problem = Code.AUTHENTICATION_FAILURE, ""
        try:
            if mechanism != self._mechanism:
                code, problem = Code.CANNOT_CHANGE_MECHANISM, "it comes by another SASL mechanism"
            elif login is None:
                code, problem = Code.SASL_ERROR, "it lacks a user name or a password"
            elif (who := await self.broker.identify(login)).user != self._identity.user:
                code, problem = Code.CANNOT_CHANGE_USER, "it is another user's"
            elif not session.is_closed:
                session.renew(who)
        except Refused as refusal:
            problem = refusal.text
        if problem:
            self._refuse(Key.SASL_AUTHENTICATE, correlation, code, f"the new secret was refused: {problem}")
        else:
            self.connection.send(response(Key.SASL_AUTHENTICATE, correlation, Code.OK))

    def _introduce(self, correlation: int, properties: dict[str, str]) -> None:
        self._properties, self._expected = dict(properties), (Key.SASL_HANDSHAKE, Key.SASL_AUTHENTICATE)
        ours = {
            "product": "crossdock",
            "version": product_version(),
            "platform": "Python",
            "cluster_name": self.broker.site,
        }
        self.connection.send(response(Key.PEER_PROPERTIES, correlation, Code.OK, string_map(ours)))

    def _mechanisms(self) -> tuple[str, ...]:
        return ("PLAIN",) if self.connection.certificate is None else ("PLAIN", "EXTERNAL")

    def _offer_mechanisms(self, correlation: int) -> None:
        self._expected = (Key.SASL_AUTHENTICATE,)
        offer = array([string(name) for name in self._mechanisms()])
        self.connection.send(response(Key.SASL_HANDSHAKE, correlation, Code.OK, offer))

    def _authenticate(self, correlation: int, mechanism: str, data: bytes) -> None:
        self._mechanism = mechanism
        if mechanism not in self._mechanisms():
            problem = f"unknown SASL mechanism {mechanism[:40]!r}"
            self._refuse(Key.SASL_AUTHENTICATE, correlation, Code.UNKNOWN_MECHANISM, problem)
        elif (login := self._read_login(mechanism, data)) is None:
            problem = "the PLAIN response lacks a user name or a password"
            self._refuse(Key.SASL_AUTHENTICATE, correlation, Code.SASL_ERROR, problem)
        else:
            self.connection.hold(self._log_in(correlation, login))

    def _read_login(self, mechanism: str, data: bytes) -> Credentials | None:
        connection = self.connection
        if mechanism == "EXTERNAL":
            return Credentials(None, b"", connection.address, connection.certificate)
        return plain_credentials(data, connection)

    async def _log_in(self, correlation: int, login: Credentials) -> None:
        try:
            self._identity = await self.broker.identify(login)
        except Refused as refusal:
            self._refuse(Key.SASL_AUTHENTICATE, correlation, Code.AUTHENTICATION_FAILURE, refusal.text)
            return
        self._expected = (Key.TUNE,)
        self.connection.send(response(Key.SASL_AUTHENTICATE, correlation, Code.OK))
        self.connection.send(encode(Key.TUNE, numbers("II", self._agreed_frame, _HEARTBEAT_SECONDS)))

    def _tune(self, frame_max: int, heartbeat: int) -> None:
        if 0 < frame_max < _LEAST_FRAME:
            raise StreamError(Code.PRECONDITION_FAILED, f"the frame size must be at least {_LEAST_FRAME}")
        self._agreed_frame = min(frame_max or self._agreed_frame, self._agreed_frame)
        self._expected, self._heartbeat = (Key.OPEN,), heartbeat

    def _open(self, correlation: int, vhost: str) -> Session | None:
        connection, (host, port) = self.connection, self.address
        try:
            session = self.broker.connect(self._identity, vhost or self._vhost)
        except Refused as refusal:
            self._refuse(Key.OPEN, correlation, Code.VHOST_ACCESS_FAILURE, refusal.text[:500])
            return None
        self.frame_max = self._agreed_frame
        connection.serve(session, "stream", self._properties.get("connection_name", ""), self._properties)
        connection.established(self._heartbeat / 2, self._heartbeat * 2.5)
        advertised = string_map({"advertised_host": host, "advertised_port": str(port)})
        connection.send(response(Key.OPEN, correlation, Code.OK, advertised))
        return session

    def _refuse(self, key: Key, correlation: int, code: Code, problem: str) -> None:
        self.connection.send(response(key, correlation, code, array([]) if key is Key.OPEN else b""))
        self.connection.close(problem)
