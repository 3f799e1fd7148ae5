"""From the protocol header, through SASL, to an open connection."""

from typing import Any, Final

from adapters.amqp10 import frames
from adapters.amqp10.context import ConnectionContext
from adapters.amqp10.frames import PLAIN_HEADER, SASL_HEADER, AmqpError, frame
from adapters.amqp10_format.convert import name_of
from adapters.amqp10_format.decode import Symbol, field, number
from adapters.amqp10_format.encode import NULL, binary, composite, encode, string, symbols, ubyte, uint, ushort
from adapters.transport.connection import Connection
from adapters.transport.handshake import plain_credentials
from broker.api import Broker
from broker.model.errors import Reason, Refused
from broker.model.identity import Credentials, Identity

MAX_CHANNEL: Final = 255
_IDLE_MS: Final = 30_000
_LEAST_IDLE_MS: Final = 500
_VHOST_PREFIX: Final = "vhost:"
_OK: Final = 0
_BAD_LOGIN: Final = 1
_TRY_LATER: Final = 4


class Handshake:
    def __init__(self, broker: Broker, connection: Connection, vhost: str) -> None:
        self.awaits_header = True
        self.is_in_sasl = False
        self._broker = broker
        self._connection = connection
        self._vhost = vhost
        self._who: Identity | Refused | None = None
        self._is_challenged = False
        self._has_opened = False

    def take_header(self, header: bytes) -> None:
        self.awaits_header = False
        if header == SASL_HEADER and self._who is None:
            self.is_in_sasl = True
            # Clients tend to take the first that they can use.
            offered = ["EXTERNAL"] * (self._connection.certificate is not None) + ["PLAIN", "ANONYMOUS"]
            self._connection.send(SASL_HEADER + frame(0, composite(frames.SASL_MECHANISMS, symbols(offered)), True))
            return
        self._connection.send(PLAIN_HEADER)
        if header != PLAIN_HEADER:
            self._connection.close(f"it went on with {header!r}, which is not the header of AMQP 1.0")
        elif self._who is None:
            self._connection.hold(self._log_in(Credentials(None, b"", self._connection.address)))

    def take_sasl(self, code: int, fields: list[Any]) -> None:
        if code != (frames.SASL_RESPONSE if self._is_challenged else frames.SASL_INIT):
            raise AmqpError("illegal-state", "an unexpected SASL frame")
        mechanism = "PLAIN" if self._is_challenged else field(fields, 0, Symbol, Symbol("")).name
        response = field(fields, 0, bytes, b"") if self._is_challenged else field(fields, 1, bytes)
        address, certificate = self._connection.address, self._connection.certificate
        if mechanism == "PLAIN" and response is None:
            self._is_challenged = True
            self._connection.send(frame(0, composite(frames.SASL_CHALLENGE, binary(b"")), True))
        elif mechanism == "PLAIN" and (login := plain_credentials(response, self._connection)) is not None:
            self._connection.hold(self._log_in(login))
        elif mechanism == "ANONYMOUS":
            self._connection.hold(self._log_in(Credentials(None, b"", address)))
        elif mechanism == "EXTERNAL" and certificate is not None:
            self._connection.hold(self._log_in(Credentials(None, b"", address, certificate)))
        else:
            self._send_outcome(_BAD_LOGIN)
            self._connection.close(f"it made no valid login with the SASL mechanism {mechanism[:40]!r}")

    def open(self, fields: list[Any]) -> ConnectionContext:
        container, hostname = field(fields, 0, str, ""), field(fields, 1, str, "")
        frame_max, idle_ms = number(fields, 2, frames.MAX_FRAME), number(fields, 4, 0)
        told = {name_of(name): value for name, value in field(fields, 9, dict, {}).items() if isinstance(value, str)}
        if frame_max < frames.MIN_FRAME:
            raise AmqpError("frame-size-too-small", f"max-frame-size must be at least {frames.MIN_FRAME}")
        if 0 < idle_ms < _LEAST_IDLE_MS:
            raise AmqpError("not-allowed", f"idle-time-out must be at least {_LEAST_IDLE_MS} ms")
        if not isinstance(self._who, Identity):
            raise self._who or AmqpError("illegal-state", "there was no login")
        vhost = hostname.removeprefix(_VHOST_PREFIX) if hostname.startswith(_VHOST_PREFIX) else self._vhost
        session = self._broker.connect(self._who, vhost)
        self._connection.serve(session, "amqp10", container, told)
        own_idle_ms = min(idle_ms or _IDLE_MS, _IDLE_MS)
        self._connection.established(idle_ms / 2000, own_idle_ms * 2.5 / 1000)
        self.send_open(own_idle_ms)
        return ConnectionContext(self._broker, self._connection, session, min(frame_max, frames.MAX_FRAME))

    def send_open(self, idle_ms: int = _IDLE_MS) -> None:
        """Once. Even a refusal must come after it."""
        if not self._has_opened:
            self._has_opened = True
            limits = uint(frames.MAX_FRAME), ushort(MAX_CHANNEL), uint(idle_ms)
            offers = symbols(["ANONYMOUS-RELAY"]), NULL, encode({Symbol("product"): "crossdock"})
            site = string(self._broker.site)
            self._connection.send(frame(0, composite(frames.OPEN, site, NULL, *limits, NULL, NULL, *offers)))

    async def _log_in(self, login: Credentials) -> None:
        try:
            self._who = await self._broker.identify(login)
        except Refused as error:
            self._who = error
            if self.is_in_sasl:
                self._send_outcome(_TRY_LATER if error.reason is Reason.BUSY else _BAD_LOGIN)
                self._connection.close()
            return
        if self.is_in_sasl:
            self._send_outcome(_OK)
            self.is_in_sasl, self.awaits_header = False, True

    def _send_outcome(self, code: int) -> None:
        self._connection.send(frame(0, composite(frames.SASL_OUTCOME, ubyte(code)), True))
