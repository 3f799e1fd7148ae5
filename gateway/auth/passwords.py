"""Logins by the users' passwords and hashes."""

import hashlib
import hmac
import math
from collections.abc import Iterable, Sequence
from functools import partial

from broker.model.identity import Identity
from gateway.auth.errors import WRONG_PASSWORD, Rejected
from gateway.auth.identity import LoginMethod, unjudged
from gateway.auth.pool import CheckPool
from gateway.auth.users import Users, digest
from gateway.routes.password_hashes import PasswordHash


class Passwords:
    """Checks passwords, the slowly hashed ones on a thread."""

    def __init__(self) -> None:
        # A refusal takes as long as a slow hash whoever it is for, so that names cannot be guessed one by one.
        self._decoy: PasswordHash | None = None
        self._pool = CheckPool(threads=1, remember_seconds=math.inf)

    def meet(self, users: Users, names: Iterable[str]) -> None:
        """Looks for a decoy among the users that are new or have changed."""
        hashes = (each for name in names for each in users.credentials(name) if isinstance(each, PasswordHash))
        self._decoy = self._decoy or next((each for each in hashes if each.is_slow), None)

    async def identify(self, users: Users, name: str, password: bytes, key: bytes, origin: str) -> Identity:
        credentials, given, slow = users.credentials(name), digest(password), []
        for each in credentials:
            if isinstance(each, PasswordHash) and each.is_slow:
                slow.append(each)
            elif hmac.compare_digest(given, each) if isinstance(each, bytes) else each.matches(password):
                return unjudged(name, LoginMethod.PASSWORD, each)
        cause = "wrong password" if credentials else "this user has no password" if users.has(name) else "no such user"
        if self._decoy is None:
            raise Rejected(WRONG_PASSWORD, cause)
        # With the hashes in the key, a remembered login outlasts every change but one of its own password.
        key = hashlib.blake2b(key + b"".join(each.digest for each in slow), digest_size=32).digest()
        return await self._pool.check(key, origin, partial(_check_slowly, name, password, slow, self._decoy, cause))


def _check_slowly(
    name: str, password: bytes, hashes: Sequence[PasswordHash], decoy: PasswordHash, cause: str
) -> Identity:
    for each in hashes or [decoy]:
        if each.matches(password) and hashes:
            return unjudged(name, LoginMethod.PASSWORD, each)
    raise Rejected(WRONG_PASSWORD, cause)
