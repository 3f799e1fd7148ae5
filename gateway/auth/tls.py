"""TLS toward a directory or a source of keys."""

import ssl

from adapters.link.specs import RemoteTls
from adapters.transport.client import cause_of, verifying_context
from gateway.auth.errors import BadSetting


def client_context(tls: RemoteTls, section: str) -> ssl.SSLContext:
    try:
        return verifying_context(tls)
    except OSError as error:
        raise BadSetting(f"the files under `auth.{section}.tls` cannot be used: {cause_of(error)}") from None


def why_unreachable(error: BaseException) -> str:
    return "no answer in time" if isinstance(error, TimeoutError) else cause_of(error)
