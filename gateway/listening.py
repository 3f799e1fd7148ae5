"""The TLS of a site's listeners."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from socket import socket

from adapters.nats.server import NatsServer
from adapters.transport import tcp
from adapters.transport.certificates import BadCertificate, NameField
from adapters.transport.tls import TlsDoor
from adapters.transport.wires import Wires
from gateway.routes.model import Listener, Routes

log = logging.getLogger("crossdock.tls")


def open_doors(routes: Routes) -> dict[Listener, TlsDoor]:
    """Raises BadCertificate."""
    name_field = routes.auth.certificate.name if routes.auth.certificate else NameField.COMMON_NAME
    doors = {}
    for listener in routes.listeners:
        if listener.tls is not None:
            try:
                doors[listener] = TlsDoor(listener.tls, name_field)
            except BadCertificate as error:
                raise BadCertificate(f"cannot use TLS for {describe(listener)}: {error}") from None
            _warn_if_expired(listener)
    return doors


def reload_certificates(doors: Mapping[Listener, TlsDoor]) -> None:
    for listener, door in doors.items():
        try:
            door.reload()
        except BadCertificate as error:
            log.error("%s keeps its old certificate: %s", describe(listener), error)
        else:
            log.info("%s has read its certificate again", describe(listener))
            _warn_if_expired(listener)


def _warn_if_expired(listener: Listener) -> None:
    """It is no error: the site's other listeners and its links must run while the certificate is renewed."""
    from cryptography import x509

    assert listener.tls is not None
    with suppress(OSError, ValueError):  # OpenSSL has taken the file, and is the judge of its form
        until = x509.load_pem_x509_certificate(listener.tls.cert.read_bytes()).not_valid_after_utc
        if until < datetime.now(UTC):
            log.warning("the certificate of %s expired at %s, so clients will refuse it", describe(listener), until)


async def serve(
    listener: Listener, listening: socket, door: TlsDoor | None, server: tcp.Server, wires: Wires
) -> asyncio.Server:
    if door is not None and isinstance(server, NatsServer):
        greet = partial(server.greeting, tls_required=True, tls_verify=door.needs_certificate)
        return await tcp.serve(listening, wires, partial(server.accept_greeted, vhost=listener.vhost), door, greet)
    return await tcp.serve(listening, wires, partial(server.accept, vhost=listener.vhost), door)


def describe(listener: Listener) -> str:
    return f"{listener.protocol.value} on {listener.address}"
