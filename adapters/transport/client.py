"""Reaching a remote: its URLs in turn, its TLS settings, and what to say when that fails."""

import asyncio
import os
import socket
import ssl
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Final, TypeVar

from adapters.link.contract import LinkError
from adapters.link.specs import Remote, RemoteTls, RemoteUrl


def client_context(ca: Path | None = None, *, pem: str | None = None) -> ssl.SSLContext:
    """Trusts the certificates in `ca` or `pem`, or else the system's authorities. Raises OSError."""
    context = ssl.create_default_context(cafile=ca, cadata=pem)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    # Python's own flags differ by version. From 3.13 they refuse an authority made by a plain `openssl req -x509`, and
    # before that they did not let an intermediate authority be trusted by itself.
    context.verify_flags = ssl.VERIFY_X509_TRUSTED_FIRST | ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


T = TypeVar("T")

CONNECTION_LOST: Final = "the connection was lost"
_TEXT_LIMIT: Final = 500


class Failover:
    def __init__(self, remote: Remote) -> None:
        self._urls = list(remote.urls)  # the one that worked last comes first
        self._timeout = remote.timeout

    async def first_working(self, connect: Callable[[RemoteUrl], Awaitable[T]]) -> T:
        """`connect` raises LinkError or OSError, and is cancelled at the remote's timeout. Raises LinkError."""
        urls, causes = self._urls, []
        for position, url in enumerate(urls):
            try:
                async with asyncio.timeout(self._timeout):
                    connection = await connect(url)
            except TimeoutError:
                causes.append(f"{url}: no answer within {self._timeout:g} s")
            except (LinkError, OSError) as error:
                causes.append(f"{url}: {cause_of(error)}")
            else:
                self._urls = urls[position:] + urls[:position]
                return connection
        raise LinkError("; ".join(causes))


def tls_context(remote: Remote, url: RemoteUrl) -> ssl.SSLContext | None:
    """None for a URL in the clear. The files are read anew for each connection, so renewed ones take effect."""
    if not url.is_secure:
        return None
    try:
        return verifying_context(remote.tls)
    except OSError as error:
        raise LinkError(f"the files under `tls` cannot be used: {cause_of(error)}") from None


def verifying_context(tls: RemoteTls) -> ssl.SSLContext:
    """Raises OSError."""
    context = client_context(tls.ca)
    if tls.cert is not None:
        context.load_cert_chain(tls.cert, tls.key, password=b"")
    return context


def cause_of(error: BaseException) -> str:
    """The same few words for the same fault, whichever library met it, so that a failing link logs it once."""
    if isinstance(error, LinkError):
        return str(error)
    found: BaseException | None = error
    while found is not None:
        if isinstance(found, ssl.SSLCertVerificationError) and hasattr(found, "verify_message"):
            return f"its certificate is not trusted: {found.verify_message}"
        if isinstance(found, ssl.SSLError) and getattr(found, "reason", None):
            return f"TLS failed: {found.reason.lower().replace('_', ' ')}"
        if isinstance(found, socket.gaierror):
            return "the host name cannot be resolved"
        if found.__cause__ is None and isinstance(found, OSError) and (found.errno or 0) > 0:
            return CONNECTION_LOST if isinstance(found, ssl.SSLError) else os.strerror(found.errno or 0).lower()
        found = found.__cause__
    return CONNECTION_LOST


def peer_text(text: str) -> str:
    """What a peer wrote, fit for one line of our log."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text[:_TEXT_LIMIT])
