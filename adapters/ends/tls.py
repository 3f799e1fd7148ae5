"""The TLS settings of every connection that we open."""

import ssl
from pathlib import Path


def client_context(ca: Path | None = None, *, pem: str | None = None) -> ssl.SSLContext:
    """Trusts the certificates in `ca` or `pem`, or else the system's authorities. Raises OSError."""
    context = ssl.create_default_context(cafile=ca, cadata=pem)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    # Python's own flags differ by version. From 3.13 they refuse an authority made by a plain `openssl req -x509`, and
    # before that they did not let an intermediate authority be trusted by itself.
    context.verify_flags = ssl.VERIFY_X509_TRUSTED_FIRST | ssl.VERIFY_X509_PARTIAL_CHAIN
    return context
