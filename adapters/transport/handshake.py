"""What the servers' handshakes share."""

from functools import cache

from adapters.transport.connection import Connection
from broker.model.identity import Credentials


def plain_credentials(response: bytes, connection: Connection) -> Credentials | None:
    """The login in a SASL PLAIN response, or None if it lacks a user name or a password."""
    parts = response.split(b"\0", 2)
    if len(parts) < 3:
        return None
    return Credentials(parts[1].decode(errors="replace"), parts[2], connection.address, connection.certificate)


@cache
def product_version() -> str:
    """The version that clients are told. Some parse it, so it is a number even when crossdock is not installed."""
    from importlib import metadata

    try:
        return metadata.version("crossdock")
    except metadata.PackageNotFoundError:
        return "0.0.0"
