"""What one listener needs before it can be served: its port, and its certificate."""

import errno
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from socket import socket
from typing import Final

from adapters.transport import tcp
from adapters.transport.certificates import BadCertificate, NameField
from adapters.transport.tls import TlsAcceptor
from gateway.routes.model import Listener, Routes

log = logging.getLogger("crossdock.tls")

_CAUSES: Final = {
    errno.EADDRINUSE: "the port is already in use; stop what holds it, or choose another under `listen`",
    errno.EADDRNOTAVAIL: "this machine has no such address",
    errno.EACCES: "this user may not use that port",
}


class CannotListen(Exception):
    """A listener's port cannot be bound. The text is for the operator."""

    def __init__(self, listener: Listener, error: OSError) -> None:
        super().__init__(f"cannot listen for {describe(listener)}: {_CAUSES.get(error.errno or 0, error.strerror)}")
        self.is_taken = error.errno == errno.EADDRINUSE


def bind(listener: Listener, beside: Sequence[socket] = ()) -> socket:
    """Raises CannotListen."""
    try:
        return tcp.bind(listener.host, listener.port, beside)
    except OSError as error:
        raise CannotListen(listener, error) from None


def name_field(routes: Routes) -> NameField:
    return routes.auth.certificate.name if routes.auth.certificate else NameField.COMMON_NAME


def tls_acceptor(listener: Listener, routes: Routes) -> TlsAcceptor:
    """Raises BadCertificate."""
    assert listener.tls is not None
    try:
        acceptor = TlsAcceptor(listener.tls, name_field(routes))
    except BadCertificate as error:
        raise BadCertificate(f"cannot use TLS for {describe(listener)}: {error}") from None
    warn_if_expired(listener)
    return acceptor


def certificate_expiry(listener: Listener) -> datetime | None:
    """When the certificate in a listener's file ends, or None if it has none that can be read."""
    if listener.tls is None:
        return None
    from cryptography import x509

    with suppress(OSError, ValueError):  # OpenSSL is the judge of its form
        return x509.load_pem_x509_certificate(listener.tls.cert.read_bytes()).not_valid_after_utc
    return None


def warn_if_expired(listener: Listener) -> None:
    """It is no error: the site's other listeners and its links must run while the certificate is renewed."""
    if (until := certificate_expiry(listener)) and until < datetime.now(UTC):
        log.warning("the certificate of %s expired at %s, so clients will refuse it", describe(listener), until)


def describe(listener: Listener) -> str:
    return f"{listener.protocol.value} on {listener.address}"


@dataclass(slots=True)
class PendingListeners:
    """New listeners, bound but not yet served."""

    routes: Routes
    sockets: dict[Listener, socket] = field(default_factory=dict)
    acceptors: dict[Listener, TlsAcceptor] = field(default_factory=dict)

    def bind_all(self) -> None:
        for listener in self.routes.listeners:
            self.sockets[listener] = bind(listener)

    def abandon(self) -> None:
        while self.sockets:
            self.sockets.popitem()[1].close()
