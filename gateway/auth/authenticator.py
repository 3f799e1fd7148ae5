"""Picks the way of logging in that fits what a client gave, and takes in changes of users."""

import asyncio
import hashlib
import hmac
import logging
import math
import re
import secrets
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import TYPE_CHECKING, Final

from adapters.transport.log_limit import LimitedLog
from broker.api import Broker, Session
from broker.model.errors import Reason, Refused
from broker.model.identity import Credentials, Identity
from gateway.auth.errors import NOT_A_USERS_CERTIFICATE, WRONG_PASSWORD, Rejected, Unavailable, is_usable_name
from gateway.auth.identity import Admitted, LoginMethod, unjudged
from gateway.auth.pool import CheckPool
from gateway.auth.throttle import LoginThrottle, origin_of
from gateway.auth.users import StoredUsers, Users, digest
from gateway.routes.model import Auth, Routes
from gateway.routes.password_hashes import MAX_PASSWORD_BYTES, PasswordHash

if TYPE_CHECKING:
    from gateway.auth.ldap import Ldap
    from gateway.auth.tokens import Tokens

log = logging.getLogger("crossdock.auth")

REPEAT_SECONDS: Final = 0.5  # before the answer to a mistake that was made before
OPEN_DESPITE_USERS: Final = (
    "the route file has no `users`, so the site stays open: the users of the management API are held to their "
    "passwords and permissions, but any other name may do everything"
)

Ended = Callable[[str, str], bool]  # whether what a user left in a vhost is to end; it is given the vhost first

_link_rights: Final = attrgetter("grants", "sites", "publish_rate")
_TOKEN: Final = re.compile(rb"ey[\w-]+\.[\w-]+\.[\w-]*")


class Authenticator:
    """Turns a client's credentials into an identity, by password, certificate, directory or token."""

    def __init__(self, routes: Routes, throttle: LoginThrottle | None = None) -> None:
        """Raises BadSetting."""
        self.stored = StoredUsers()
        self.users = Users(routes, self.stored)
        self._passwords = Passwords()
        self._passwords.meet(self.users, routes.users)
        self._throttle = throttle or LoginThrottle()
        self._refusals = LimitedLog(log, "logins were refused")
        self._salt = secrets.token_bytes(32)
        self._ldap = _open_ldap(routes.auth)
        self._tokens = _open_tokens(routes.auth)
        self._broker: Broker | None = None
        self._end_stored_sessions: Callable[[Ended], None] = lambda _: None

    @property
    def vhosts(self) -> frozenset[str]:
        return self.users.vhosts

    @property
    def is_open(self) -> bool:
        return self.users.routes.is_open

    def names_vhost(self, name: str) -> bool:
        """Whether a login that starts with `name:` means that vhost."""
        return name in self.users.vhosts and not self.users.has(name)

    def attach(self, broker: Broker, end_stored_sessions: Callable[[Ended], None]) -> None:
        """Take in the stored users and vhosts, and from now on keep the broker's sessions in line with each change."""
        self._broker, self._end_stored_sessions, broker.review = broker, end_stored_sessions, self.review
        self.stored.read(broker)
        self._take(self.users.routes)
        self._log_stored_users()

    def prepare(self, routes: Routes) -> Callable[[], None]:
        """Returns what applies a new route file's logins, and cannot fail. Raises BadSetting, and changes nothing."""
        before = self.users.routes.auth
        ldap = self._ldap if routes.auth.ldap == before.ldap else _open_ldap(routes.auth)
        tokens = self._tokens if routes.auth.oauth2 == before.oauth2 else _open_tokens(routes.auth)

        def apply() -> None:
            earlier = self.users.routes
            self._ldap, self._tokens = ldap, tokens
            self._take(routes)
            if routes.is_open != earlier.is_open:
                self._log_stored_users()

        return apply

    def enforce(self, users: Collection[str] | None = None) -> None:
        """Applies a change of the stored users to live sessions. Without `users`, anything may have changed."""
        routes = self.users.routes
        self.users = Users(routes, self.stored)
        self._passwords.meet(self.users, chain(routes.users, self.stored.users) if users is None else users)
        if self._broker is None:
            return
        self._broker.serve(self.users.vhosts)
        if users is not None and any(user in routes.users for user in users):
            users = None  # others may log in with its rights
        for session in list(self._broker.sessions):
            if users is None or session.identity.user in users:
                _enforce_on(self.users, session)

    def remove_users(self, names: Collection[str]) -> None:
        """Removes stored users, and ends their sessions."""
        for name in names:
            self.stored.delete_user(name)
        self.enforce(names)
        self._end_stored_sessions(lambda _, user: user in names)

    def remove_vhost(self, name: str) -> None:
        """Removes a stored vhost. What was declared in it is left to the caller."""
        self.stored.delete_vhost(name)
        self.enforce()
        self._end_stored_sessions(lambda vhost, _: vhost == name)

    def reload(self) -> None:
        """Ask the directory and the source of keys again, in place of what they said before."""
        for method in (self._ldap, self._tokens):
            if method is not None:
                method.forget()

    def review(self, who: Identity) -> Identity:
        """An earlier login with today's rights. Raises Refused if it would no longer be accepted."""
        try:
            return self.users.judge(who) if isinstance(who, Admitted) else who
        except Rejected as rejection:
            raise Refused(Reason.LOGIN, rejection.answer) from None

    async def identify(self, login: Credentials) -> Identity:
        auth = self.users.routes.auth
        if self.is_open and not self.users.has(login.user or ""):
            return self.review(unjudged(login.user or "", LoginMethod.OPEN))
        if not (login.user or login.password or (login.certificate and auth.certificate)):
            if auth.anonymous is None:
                # Not logged: a browser always asks like this first.
                raise Refused(Reason.LOGIN, "this site needs a user name and a password")
            return self.review(unjudged(auth.anonymous, LoginMethod.ANONYMOUS))
        try:
            who = await self._identify(login)
            assert isinstance(who, Admitted)
            return self.users.judge(who)  # by the users as they are after the wait
        except Rejected as rejection:
            name = login.user or ("" if login.password else login.certificate) or ""
            shown = "a token in place of a name" if name.startswith("eyJ") else repr(name[:100])
            whose = f"the login of {shown}" if name else "a login"
            self._refusals.warn(login.address, f"refused {whose} from {login.address}: {rejection.cause}")
            reason = Reason.BUSY if isinstance(rejection, Unavailable) else Reason.LOGIN
            raise Refused(reason, rejection.answer) from None

    def _take(self, routes: Routes) -> None:
        # Not just hidden: it would come back, with its old password, when the file's user is removed.
        for name in routes.users.keys() & self.stored.users.keys():
            log.warning("the route file's user %r replaces the one that was made through the management API", name)
            self.stored.delete_user(name, keep_rights=True)
        removed = set() if self._broker is None else self.stored.follow_file(routes.users)
        for name in removed:
            self.stored.delete_user(name)  # or its permissions would pass to the next user of that name
        self.users = Users(routes, self.stored)
        self.enforce()
        if removed and not routes.is_open:  # at an open site every name is still good
            self._end_stored_sessions(lambda _, user: user in removed)

    def _log_stored_users(self) -> None:
        if count := len(self.stored.users):
            if self.is_open:
                log.warning("%s", OPEN_DESPITE_USERS)
            else:
                log.info("users of the management API, who can log in beside the route file's: %d", count)

    async def _identify(self, login: Credentials) -> Identity:
        users, name, origin = self.users, login.user or "", origin_of(login.address)
        auth = users.routes.auth
        if len(login.password) > MAX_PASSWORD_BYTES:
            raise Rejected(f"a password or a token may have at most {MAX_PASSWORD_BYTES} bytes")
        if auth.certificate and login.certificate and not login.password:
            return self._by_certificate(login.certificate, name)
        has_password = bool(users.credentials(name))
        if name == auth.anonymous and not has_password:  # for clients that cannot leave the login out
            return unjudged(name, LoginMethod.ANONYMOUS)
        if self._tokens is not None and not has_password and _TOKEN.fullmatch(login.password):
            return await self._by_token(self._tokens, login.password, origin)
        if not name:
            raise Rejected("this site needs a user name and a password")
        if not users.has(name) and not is_usable_name(name):
            raise Rejected(WRONG_PASSWORD, "the name is too long, or holds a control character")
        return await self._by_password(name, login.password, origin)

    def _by_certificate(self, name: str, claimed: str) -> Identity:
        if claimed not in ("", name):
            raise Rejected("the user name is not the one in the certificate, and there is no password")
        if not self.users.has(name) and not is_usable_name(name):
            raise Rejected(NOT_A_USERS_CERTIFICATE)
        return unjudged(name, LoginMethod.CERTIFICATE, self.users.has(name))

    async def _by_token(self, tokens: "Tokens", token: bytes, origin: str) -> Identity:
        key = self._key("", token)
        try:
            return await tokens.identify(token, key, origin)
        except Rejected:
            await asyncio.sleep(REPEAT_SECONDS)
            raise

    async def _by_password(self, name: str, password: bytes, origin: str) -> Identity:
        key = self._key(name, password)
        # A directory takes many spellings for one name, and each must not bring free guesses of its own.
        guessed = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
        await self._throttle.wait_for_turn(origin, guessed)
        with self._throttle.under_way(origin, guessed, key):
            try:
                if not password:
                    # To a directory, that would be an anonymous bind, and succeed.
                    raise Rejected(WRONG_PASSWORD, "the password is empty")
                if self._ldap is None or self.users.has(name):
                    identity = await self._passwords.identify(self.users, name, password, key, origin)
                else:
                    identity = await self._ldap.identify(name, password, key, origin)
            except Unavailable:
                raise
            except Rejected:
                if not self._throttle.failed(origin, guessed, key):
                    await asyncio.sleep(REPEAT_SECONDS)
                raise
        self._throttle.passed(origin, guessed)
        return identity

    def _key(self, name: str, secret: bytes) -> bytes:
        """Stands for a login in the caches, which hold no password."""
        return hashlib.blake2b(name.encode() + b"\0" + secret, key=self._salt, digest_size=32).digest()


def _open_ldap(auth: Auth) -> "Ldap | None":
    if auth.ldap is None:
        return None
    from gateway.auth.ldap import Ldap

    return Ldap(auth.ldap)


def _open_tokens(auth: Auth) -> "Tokens | None":
    if auth.oauth2 is None:
        return None
    from gateway.auth.tokens import Tokens

    return Tokens(auth.oauth2)


def _enforce_on(users: Users, session: Session) -> None:
    """Brings a live session in line with a change of users or vhosts."""
    before, login = session.identity, session.login
    if session.is_closed or not isinstance(before, Admitted):  # the site's own sessions have no login
        return
    if session.vhost_name not in users.vhosts:
        login.dismiss(f"the vhost {session.vhost_name!r} has been removed")
        return
    try:
        who = users.judge(before)
    except Rejected as rejection:
        login.dismiss(rejection.cause, is_revoked=True)
        return
    if who == before:
        return
    if login.is_link and _link_rights(who) != _link_rights(before):
        # What a link may carry is agreed when it attaches. It dials again, and loses nothing.
        login.dismiss("the user's rights have changed")
        return
    publishing, delivery = login.publishing, login.delivery
    try:
        session.renew(who)
        if login.on_new_rights is not None:
            login.on_new_rights()
    except Refused as refusal:
        login.dismiss(f"the user's rights have changed: {refusal.text}", is_revoked=True)
        return
    if delivery is not None and delivery is not login.delivery:
        delivery.wake_early()
    if publishing is not None and publishing is not login.publishing and login.on_excess is not None:
        login.on_excess(0)  # ends a wait under the old rate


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
