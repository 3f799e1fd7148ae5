"""A listener's certificate, and the name in a client's."""

import ssl
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any, NoReturn


class VerifyClient(Enum):
    NEVER = ssl.CERT_NONE
    OPTIONAL = ssl.CERT_OPTIONAL
    ALWAYS = ssl.CERT_REQUIRED


class NameField(Enum):
    COMMON_NAME = "commonName"
    DNS = "DNS"
    EMAIL = "email"
    URI = "URI"


@dataclass(frozen=True, slots=True)
class ListenerTls:
    cert: Path
    key: Path | None = None  # by default it is in the certificate's file
    ca: Path | None = None
    verify_client: VerifyClient = VerifyClient.NEVER


class BadCertificate(Exception):
    """The text is for the operator, and names the file."""


def server_context(tls: ListenerTls) -> ssl.SSLContext:
    """Only `ca` vouches for clients, never the system's authorities."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.verify_mode = tls.verify_client.value
    # A resumed session is not checked again, so it would outlive the client's certificate. And a client that reads and
    # writes on two threads, as stomp.py does, now and then loses its first frame while it takes in a ticket.
    context.options |= ssl.OP_NO_TICKET
    context.num_tickets = 0
    key = tls.key or tls.cert

    def refuse_passphrase() -> NoReturn:
        raise BadCertificate(f"the key in {key} has a passphrase; give it without one")

    _require(tls.cert, b"CERTIFICATE-----", "certificate")
    _require(key, b"PRIVATE KEY-----", "private key")
    try:
        context.load_cert_chain(tls.cert, tls.key, refuse_passphrase)
    except OSError as error:
        reason = getattr(error, "reason", None)
        if reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise BadCertificate(f"the key in {key} does not belong to the first certificate in {tls.cert}") from None
        cause = reason.lower().replace("_", " ") if reason else "one of them is damaged"
        raise BadCertificate(f"{tls.cert} and its key cannot be used: {cause}") from None
    if tls.ca is not None:
        _require(tls.ca, b"CERTIFICATE-----", "certificate")
        try:
            context.load_verify_locations(tls.ca)
        except OSError:
            raise BadCertificate(f"a certificate in {tls.ca} is damaged") from None
    return context


def name_in(certificate: dict[str, Any] | None, field: NameField) -> str | None:
    """The first alternative name of that kind, or the common name if there is exactly one."""
    if not certificate:
        return None
    if field is NameField.COMMON_NAME:
        names = [value for part in certificate.get("subject", ()) for kind, value in part if kind == field.value]
    else:
        names = [value for kind, value in certificate.get("subjectAltName", ()) if kind == field.value][:1]
    return names[0] if len(names) == 1 else None


def _require(path: Path, marker: bytes, what: str) -> None:
    """OpenSSL's own errors do not say which file is at fault."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise BadCertificate(f"{path} cannot be read: {error.strerror}") from None
    if marker not in content:
        raise BadCertificate(f"{path} holds no {what} in PEM form")
