"""Logins by the passwords in the route file."""

import glob
import hashlib
import hmac
import logging
import secrets

from broker.access import Identity, Login
from broker.errors import Reason, Refused
from gateway.routes.model import Role, Routes, User

log = logging.getLogger("crossdock.auth")


class Passwords:
    def __init__(self, routes: Routes) -> None:
        self._is_open = routes.is_open
        self._known = {
            name: (_digest(user.password.encode()), _identity(user))
            for name, user in routes.users.items()
            if user.password
        }
        self._nobody = secrets.token_bytes(32)

    async def identify(self, login: Login) -> Identity:
        if self._is_open:
            return Identity(login.user or "")
        # An unknown name takes the same steps and gets the same answer, so that names cannot be guessed one by one.
        expected, identity = self._known.get(login.user or "", (self._nobody, None))
        if hmac.compare_digest(_digest(login.password), expected) and identity is not None:
            return identity
        if not login.user:
            raise Refused(Reason.LOGIN, "this site needs a user name and a password")
        log.warning("refused the login of %r from %s", login.user[:100], login.address)
        raise Refused(Reason.LOGIN, "wrong user name or password")


def _digest(password: bytes) -> bytes:
    """Gives every password one length for the comparison."""
    return hashlib.sha256(password).digest()


def _identity(user: User) -> Identity:
    vhosts = () if user.role is Role.MONITOR and user.grants is None else user.vhosts
    return Identity(
        user.name,
        vhosts,
        (glob.escape(user.name), *user.sites),
        user.role is not None,
        None if user.grants is None else (user.grants,),
        user.publish_rate,
        user.delivery_rate,
        user.stamp,
    )
