"""TLS under a listener's connections.

The event loop's own TLS transport reads on while it is paused and drops that input when the peer leaves. It also has
no half-close, sends no alert when it refuses a peer, and cannot speak first. This one behaves like the socket under it.
"""

import asyncio
import logging
import ssl
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Final, Protocol, cast

from adapters.transport.certificates import ListenerTls, NameField, VerifyClient, name_in, server_context
from adapters.transport.input_room import MOST_READ
from adapters.transport.log_limit import LimitedLog

log = logging.getLogger("crossdock.tls")

CERTIFICATE_NAME: Final = "certificate_name"  # for `get_extra_info`: the name in the client's verified certificate

_TURN_SECONDS: Final = 0.002  # of handshakes, before established connections have their turn
_SLICE_BYTES: Final = 32 << 10  # OpenSSL's buffers keep the largest size that they ever had
_RECORD_BYTES: Final = 16 << 10
_MOST_UNREAD_BYTES: Final = 32 << 20
_read_buffer: Final = memoryview(bytearray(MOST_READ))  # each read is copied out at once
_PLAIN_CAUSES: Final = {
    **dict.fromkeys(("WRONG_VERSION_NUMBER", "HTTP_REQUEST", "PACKET_LENGTH_TOO_LONG"), "the client does not use TLS"),
    "UNSUPPORTED_PROTOCOL": "the client offers nothing as new as TLS 1.2",
    "PEER_DID_NOT_RETURN_A_CERTIFICATE": "the client gave no certificate",
}


def peer_address(transport: asyncio.BaseTransport) -> str:
    host, port, *_ = transport.get_extra_info("peername") or ("unknown", 0)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class TlsAcceptor:
    """One listener's certificate, and its unfinished handshakes."""

    def __init__(
        self, settings: ListenerTls, name_field: NameField, most_handshakes: int = 2048, handshake_seconds: float = 10.0
    ) -> None:
        """Raises BadCertificate."""
        self.context = server_context(settings)
        self.name_field = name_field
        self.needs_certificate = settings.verify_client is VerifyClient.ALWAYS
        self.failures = LimitedLog(log, "TLS handshakes failed")
        self._settings = settings
        self._most_handshakes = most_handshakes
        self._handshake_seconds = handshake_seconds
        self._unfinished: dict[_TlsTransport, asyncio.TimerHandle] = {}  # the oldest first
        self._steps: deque[Callable[[], None]] = deque()

    def reload(self) -> None:
        """For the connections to come. Raises BadCertificate, and then changes nothing."""
        self.context = server_context(self._settings)

    def admit(
        self, make_protocol: Callable[[], "_Receiver"], greet: Callable[[str], bytes] | None = None
    ) -> asyncio.BaseProtocol:
        """The protocol is made after the handshake. `greet` gives what to say to an address before it, in the clear."""
        return _TlsTransport(self, make_protocol, greet)

    def begin(self, connection: "_TlsTransport") -> None:
        if len(self._unfinished) >= self._most_handshakes:
            next(iter(self._unfinished)).give_up(f"it was the oldest of {self._most_handshakes} unfinished ones")
        self._unfinished[connection] = asyncio.get_running_loop().call_later(
            self._handshake_seconds, connection.give_up, f"it took longer than {self._handshake_seconds:g} s"
        )

    def end(self, connection: "_TlsTransport") -> None:
        if timer := self._unfinished.pop(connection, None):
            timer.cancel()

    def in_turn(self, step: Callable[[], None], is_urgent: bool) -> None:
        if not self._steps:
            asyncio.get_running_loop().call_soon(self._take_steps)
        self._steps.appendleft(step) if is_urgent else self._steps.append(step)

    def close(self) -> None:
        for connection in list(self._unfinished):
            connection.abort()

    def _take_steps(self) -> None:
        until = time.monotonic() + _TURN_SECONDS
        try:
            while self._steps and time.monotonic() < until:
                self._steps.popleft()()
        finally:
            if self._steps:
                asyncio.get_running_loop().call_soon(self._take_steps)


class _Receiver(Protocol):
    """The protocol above. One that has a `get_buffer` says by it how much is read at a time.

    One that has a `note_sealed` is told the size of each read that completes no record.
    """

    def connection_made(self, transport: Any) -> None: ...
    def data_received(self, data: bytes) -> None: ...
    def eof_received(self) -> bool | None: ...
    def connection_lost(self, exc: Exception | None) -> None: ...
    def pause_writing(self) -> None: ...
    def resume_writing(self) -> None: ...


class _TlsTransport(asyncio.BufferedProtocol, asyncio.Transport):
    """The socket's protocol, and the transport of the protocol above."""

    def __init__(
        self, acceptor: TlsAcceptor, make_protocol: Callable[[], _Receiver], greet: Callable[[str], bytes] | None
    ) -> None:
        self._acceptor = acceptor
        self._make_protocol = make_protocol
        self._greet = greet
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._context = acceptor.context
        self._tls = self._context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        self._above: _Receiver | None = None
        self._awaits_answer = False
        self._is_refused = False
        self._has_input_ended = False
        self._has_output_ended = False

    # For the socket

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = cast(asyncio.Transport, transport)
        self._address = peer_address(transport)
        self._acceptor.begin(self)
        if self._greet is not None:
            self._socket.write(self._greet(self._address))

    def get_buffer(self, sizehint: int) -> memoryview:
        above = self._above
        size = len(memoryview(above.get_buffer(sizehint))) if isinstance(above, asyncio.BufferedProtocol) else None
        return _read_buffer[:size]

    def buffer_updated(self, nbytes: int) -> None:
        data = bytes(_read_buffer[:nbytes])
        if self._has_input_ended or self._has_output_ended:
            return
        if self._above is not None:
            self._decrypt(self._above, data)
        else:
            self._socket.pause_reading()
            # What answers us goes before new hellos, or in a storm all would begin and none would end in time.
            self._acceptor.in_turn(lambda: self._shake_hands(data), is_urgent=self._awaits_answer)

    def eof_received(self) -> bool:
        was_told, self._has_input_ended = self._has_input_ended, True
        if self._above is None or (was_told and self._has_output_ended):
            return False
        if not was_told and not self._above.eof_received():
            self.close()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self._acceptor.end(self)
        above, self._above = self._above, None
        if above is not None:
            above.connection_lost(exc)

    def pause_writing(self) -> None:
        if self._above is not None:
            self._above.pause_writing()

    def resume_writing(self) -> None:
        if self._above is not None:
            self._above.resume_writing()

    # For the protocol above

    def write(self, data: "bytes | bytearray | memoryview[Any]") -> None:
        if self._has_output_ended or self._socket.is_closing():
            return
        view, sealed = memoryview(data), []
        try:
            for start in range(0, len(view), _SLICE_BYTES):
                self._tls.write(view[start : start + _SLICE_BYTES])
                sealed.append(self._outgoing.read())
        except ssl.SSLError:
            self.abort()
        else:
            self._socket.write(b"".join(sealed))

    def can_write_eof(self) -> bool:
        return True

    def write_eof(self) -> None:
        """What the peer sends after this is read and thrown away."""
        self._end_output()
        if not self._socket.is_closing():
            self._socket.write_eof()

    def close(self) -> None:
        self._end_output()
        self._socket.close()

    def abort(self) -> None:
        self._acceptor.end(self)
        self._socket.abort()

    def is_closing(self) -> bool:
        return self._socket.is_closing()

    def pause_reading(self) -> None:
        if not self._socket.is_closing():
            self._socket.pause_reading()

    def resume_reading(self) -> None:
        if not self._socket.is_closing():
            self._socket.resume_reading()

    def get_write_buffer_size(self) -> int:
        return self._socket.get_write_buffer_size()

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        self._socket.set_write_buffer_limits(high, low)

    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        self._above = cast(_Receiver, protocol)

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        if name == CERTIFICATE_NAME:
            return self._name
        return self._context if name == "sslcontext" else self._socket.get_extra_info(name, default)

    # For the acceptor

    def give_up(self, cause: str) -> None:
        self._report(cause)
        self.abort()

    def _shake_hands(self, data: bytes) -> None:
        if self._socket.is_closing():
            return
        self._socket.resume_reading()
        self._incoming.write(data)
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            self._awaits_answer = bool(self._outgoing.pending)
            self._send_pending()
        except ssl.SSLError as error:
            self._report(_cause_of(error))
            # Closing on unread input would reset the connection before the peer has read why. The deadline still runs.
            self._has_output_ended = True
            self._send_pending()
            with suppress(OSError):
                self.write_eof()
        else:
            self._acceptor.end(self)
            self._name = name_in(self._tls.getpeercert(), self._acceptor.name_field)
            self._send_pending()
            if not self._socket.is_closing():
                self._above = self._make_protocol()
                self._above.connection_made(self)
                self._decrypt(self._above, b"")

    def _decrypt(self, above: _Receiver, data: bytes) -> None:
        view, parts = memoryview(data), []
        is_finished = is_broken = False
        for start in range(0, len(view) or 1, _SLICE_BYTES):
            self._incoming.write(view[start : start + _SLICE_BYTES])
            try:
                # Each read takes a whole record, so OpenSSL holds nothing back once the input is used up.
                while self._incoming.pending and not is_finished:
                    parts.append(self._tls.read(_RECORD_BYTES))
                    is_finished = not parts[-1]
            except ssl.SSLWantReadError:
                pass
            except ssl.SSLZeroReturnError:
                is_finished = True
            except ssl.SSLError:
                is_broken = True
                break
        if self._outgoing.pending:
            self._send_pending()
            # These are answers to key updates, which a peer that never reads could ask for without end.
            is_broken = is_broken or (not parts and self._socket.get_write_buffer_size() > _MOST_UNREAD_BYTES)
        if plain := b"".join(parts):
            above.data_received(plain)
        elif (note_sealed := getattr(above, "note_sealed", None)) is not None:
            note_sealed(len(data))
        if is_broken:
            self.abort()
        elif is_finished and not self._socket.is_closing():
            self.eof_received()

    def _end_output(self) -> None:
        if not self._has_output_ended:
            self._has_output_ended = True
            with suppress(ssl.SSLError):  # it asks for the peer's goodbye too, which nothing waits for
                self._tls.unwrap()
            self._send_pending()

    def _send_pending(self) -> None:
        if self._outgoing.pending and not self._socket.is_closing():
            self._socket.write(self._outgoing.read())

    def _report(self, cause: str) -> None:
        if not self._is_refused:
            self._is_refused = True
            self._acceptor.failures.warn(self._address, f"the TLS handshake with {self._address} failed: {cause}")


def _cause_of(error: ssl.SSLError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted: {error.verify_message}"
    reason = error.reason or "UNKNOWN_ERROR"
    return _PLAIN_CAUSES.get(reason, reason.lower().replace("_", " "))
