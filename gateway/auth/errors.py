"""How a way of logging in says no, and how it words trouble with the server that it asks."""

import ssl
from typing import Final

from adapters.link.specs import RemoteTls
from adapters.transport.client import cause_of, verifying_context
from gateway.routes.model import MAX_NAME_BYTES

WRONG_PASSWORD: Final = "wrong user name or password"
NOT_A_USERS_CERTIFICATE: Final = "the name in the certificate is not that of a user who logs in by certificate"
NO_GROUP: Final = "the password is right, but the person is in none of `groups`"


class BadSetting(Exception):
    """A file that `auth` names cannot be used. The text is for the operator."""


class Rejected(Exception):
    """A login is refused. `answer` is for the client, who is a stranger, and `cause` for the log."""

    def __init__(self, answer: str, cause: str = "") -> None:
        super().__init__(answer)
        self.answer = answer
        self.cause = cause or answer


class Unavailable(Rejected):
    """The login could not be checked, so it does not count as a guess."""

    def __init__(self, cause: str) -> None:
        super().__init__("the login cannot be checked just now; try again later", cause)


def is_usable_name(name: str) -> bool:
    return bool(name) and name.isprintable() and len(name.encode()) <= MAX_NAME_BYTES


def client_context(tls: RemoteTls, section: str) -> ssl.SSLContext:
    """TLS toward a directory or a source of keys. Raises BadSetting."""
    try:
        return verifying_context(tls)
    except OSError as error:
        raise BadSetting(f"the files under `auth.{section}.tls` cannot be used: {cause_of(error)}") from None


def why_unreachable(error: BaseException) -> str:
    return "no answer in time" if isinstance(error, TimeoutError) else cause_of(error)
