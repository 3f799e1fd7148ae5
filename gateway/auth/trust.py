"""TLS toward a directory or a source of keys."""

import ssl

from adapters.ends.dialling import cause_of
from adapters.ends.specs import RemoteTls
from gateway.auth.outcomes import BadSetting


def client_context(tls: RemoteTls, section: str) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=tls.ca)
        if tls.cert is not None:
            context.load_cert_chain(tls.cert, tls.key, password=b"")
    except OSError as error:
        raise BadSetting(f"the files under `auth.{section}.tls` cannot be used: {cause_of(error)}") from None
    return context


def why_unreachable(error: BaseException) -> str:
    return "no answer in time" if isinstance(error, TimeoutError) else cause_of(error)
