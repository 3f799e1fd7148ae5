"""Logins by the passwords and hashes in the route file."""

import hashlib
import hmac
import math
import secrets
from collections.abc import Mapping, Sequence
from functools import partial

from broker.access import Identity
from gateway.auth.hashes import PasswordHash
from gateway.auth.identities import identity_of
from gateway.auth.outcomes import WRONG_PASSWORD, Rejected
from gateway.auth.pool import Pool
from gateway.routes.model import User


class Passwords:
    def __init__(self, users: Mapping[str, User]) -> None:
        self.identities = {name: identity_of(name, [user]) for name, user in users.items()}
        self._digests = {name: _digest(user.password.encode()) for name, user in users.items() if user.password}
        self._hashes = {name: user.hashes for name, user in users.items() if user.hashes}
        self._nobody = secrets.token_bytes(32)
        # A refusal takes as long as a slow hash whoever it is for, so that names cannot be guessed one by one.
        self._decoy = [each for user in users.values() for each in user.hashes if each.is_slow][:1]
        self._pool = Pool(threads=1, remember_seconds=math.inf)

    async def identify(self, name: str, password: bytes, key: bytes, origin: str) -> Identity:
        hashes = self._hashes.get(name, ())
        is_right = hmac.compare_digest(_digest(password), self._digests.get(name, self._nobody))
        if is_right or any(each.matches(password) for each in hashes if not each.is_slow):
            return self.identities[name]
        if not self._decoy:
            raise self._rejection(name)
        slow = [each for each in hashes if each.is_slow]
        return await self._pool.check(key, origin, partial(self._check_slowly, name, password, slow))

    def _check_slowly(self, name: str, password: bytes, hashes: Sequence[PasswordHash]) -> Identity:
        if any(each.matches(password) for each in hashes or self._decoy) and hashes:
            return self.identities[name]
        raise self._rejection(name)

    def _rejection(self, name: str) -> Rejected:
        if name in self._digests or name in self._hashes:
            return Rejected(WRONG_PASSWORD, "wrong password")
        return Rejected(WRONG_PASSWORD, "this user has no password" if name in self.identities else "no such user")


def _digest(password: bytes) -> bytes:
    """Gives every password one length for the comparison."""
    return hashlib.sha256(password).digest()
