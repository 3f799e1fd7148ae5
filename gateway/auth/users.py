"""Who the users are just now, those of the route file and those in the store, and what each may do."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from typing import Final, cast

from msgspec import Struct, msgpack
from msgspec.structs import asdict, replace

from broker.api import Broker
from broker.model.identity import Identity
from broker.model.regex_permissions import Permission, RegexPermissions, TopicPermission
from gateway.auth.errors import NO_GROUP, NOT_A_USERS_CERTIFICATE, WRONG_PASSWORD, Rejected
from gateway.auth.identity import EVERYTHING, Admitted, LoginMethod, identity_of, own_site, vhosts_in
from gateway.routes.model import Role, Routes, User
from gateway.routes.password_hashes import PasswordHash, read_hash

_VHOST: Final = "api vhost"
_USER: Final = "api user"
_RIGHTS: Final = "api rights"
_IN_FILE: Final = "file users"

ADMIN_TAG: Final = "administrator"
MONITOR_TAG: Final = "monitoring"
_CERTIFICATE_TAG: Final = "certificate"
_TRUST_TAG: Final = "impersonator"

_REMOVED: Final = "the user has been removed"
_NO_LONGER: Final = "this site no longer accepts this way of logging in"

# The digest of a password that the route file gives as it is, or a hash.
Credential = bytes | PasswordHash


class StoredVhost(Struct, frozen=True, omit_defaults=True):
    description: str = ""
    tags: tuple[str, ...] = ()


class StoredUser(Struct, frozen=True, omit_defaults=True):
    password_hash: str = ""  # without one it can log in only by a certificate
    tags: tuple[str, ...] = ()
    is_limited: bool | None = None  # see `StoredUsers.is_limited`; None until its permissions change

    def __repr__(self) -> str:
        return f"StoredUser(tags={self.tags!r})"


class StoredRights(Struct, frozen=True, omit_defaults=True):
    """One user's permissions in one vhost. Without `names` it may not enter."""

    names: Permission | None = None
    topics: tuple[TopicPermission, ...] = ()


class StoredUsers:
    """The vhosts, users and permissions that were made through the management API, and are kept in the store.

    It checks nothing. A change goes into the next commit, and reaches live sessions by `Authenticator.enforce`.
    """

    _broker: Broker

    def __init__(self) -> None:
        self.vhosts: dict[str, StoredVhost] = {}
        self.users: dict[str, StoredUser] = {}
        self.rights: dict[str, dict[str, StoredRights]] = {}  # by user and vhost
        self._in_file: set[str] = set()

    def read(self, broker: Broker) -> None:
        self._broker = broker
        for key, value in broker.recall(_VHOST).items():
            self.vhosts[key.decode()] = msgpack.decode(value, type=StoredVhost)
        for key, value in broker.recall(_USER).items():
            self.users[key.decode()] = msgpack.decode(value, type=StoredUser)
        for key, value in broker.recall(_RIGHTS).items():
            self.rights[key.decode()] = msgpack.decode(value, type=dict[str, StoredRights])
        if names := broker.recall(_IN_FILE).get(b""):
            self._in_file = msgpack.decode(names, type=set[str])

    def follow_file(self, users: Collection[str]) -> set[str]:
        """Returns those who have left the route file since the last call, which may have been in an earlier run."""
        earlier, self._in_file = self._in_file, set(users)
        if earlier != self._in_file:
            self._broker.remember(_IN_FILE, b"", lambda: msgpack.encode(self._in_file))
        return earlier - self._in_file

    def rights_in(self, user: str, vhost: str) -> StoredRights:
        return self.rights.get(user, {}).get(vhost, StoredRights())

    def permits(self, user: str) -> list[RegexPermissions]:
        return [
            RegexPermissions(vhosts=(vhost,), names=rights.names, topics=rights.topics)
            for vhost, rights in self.rights.get(user, {}).items()
            if rights.names is not None
        ]

    def is_limited(self, user: str) -> bool:
        """Whether a stored user's permissions also bound what it may do as an admin.

        They do once another user has set any, also after the last is taken away. What it gives itself limits nothing.
        """
        stored = self.users[user].is_limited
        return user in self.rights if stored is None else stored

    def set_vhost(self, name: str, vhost: StoredVhost) -> None:
        self.vhosts[name] = vhost
        self._save(_VHOST, name, self.vhosts)

    def delete_vhost(self, name: str) -> None:
        self.vhosts.pop(name, None)
        self._save(_VHOST, name, self.vhosts)
        for user in [user for user, rights in self.rights.items() if name in rights]:
            self.set_rights(user, name, StoredRights())

    def set_user(self, name: str, user: StoredUser) -> None:
        self.users[name] = user
        self._save(_USER, name, self.users)

    def delete_user(self, name: str, keep_rights: bool = False) -> None:
        self.users.pop(name, None)
        if not keep_rights:
            self.rights.pop(name, None)
        self._save(_USER, name, self.users)
        self._save(_RIGHTS, name, self.rights)

    def set_rights(self, user: str, vhost: str, rights: StoredRights, by: str | None = None) -> None:
        """`by` is the user who sets them, if one does."""
        if user in self.users:
            is_limited = self.is_limited(user) or by not in (None, user)
            self.set_user(user, replace(self.users[user], is_limited=is_limited))
        by_vhost = self.rights.setdefault(user, {})
        by_vhost[vhost] = rights
        if rights == StoredRights():
            del by_vhost[vhost]
        if not by_vhost:
            del self.rights[user]
        self._save(_RIGHTS, user, self.rights)

    def _save(self, kind: str, name: str, table: Mapping[str, object]) -> None:
        self._broker.remember(kind, name.encode(), lambda: msgpack.encode(table[name]) if name in table else None)


def digest(password: bytes) -> bytes:
    """Gives every password one length for the comparison."""
    return hashlib.sha256(password).digest()


class Users:
    """The users of the route file and the stored ones, with their rights.

    It remembers its answers, so each change needs a new one.
    """

    def __init__(self, routes: Routes, stored_users: StoredUsers) -> None:
        self.routes = routes
        self.vhosts = frozenset((*routes.vhosts, *stored_users.vhosts))
        self._stored_users = stored_users
        self._identities: dict[str, Identity] = {}
        self._credentials: dict[str, tuple[Credential, ...]] = {}

    def has(self, name: str) -> bool:
        return name in self.routes.users or name in self._stored_users.users

    def credentials(self, name: str) -> tuple[Credential, ...]:
        if name not in self._credentials:
            if (user := self.routes.users.get(name)) is not None:
                self._credentials[name] = (digest(user.password.encode()),) if user.password else user.hashes
            elif (stored := self._stored_users.users.get(name)) is not None and stored.password_hash:
                self._credentials[name] = (read_hash(stored.password_hash),)
        return self._credentials.get(name, ())

    def permits(self, name: str) -> list[RegexPermissions]:
        """The stored permissions that count: only the route file gives its users rights in its vhosts."""
        theirs = self.routes.vhosts if name in self.routes.users else ()
        return [each for each in self._stored_users.permits(name) if each.vhosts[0] not in theirs]

    def is_admin(self, name: str) -> bool:
        if (user := self.routes.users.get(name)) is not None:
            return user.role is Role.ADMIN
        return name in self._stored_users.users and ADMIN_TAG in self._stored_users.users[name].tags

    def judge(self, who: Admitted) -> Admitted:
        """With the rights that this login gives today. Raises Rejected if it would no longer be accepted."""
        current = self._by_token(who) if who.basis.method is LoginMethod.TOKEN else self._rights(who)
        return Admitted(**{**asdict(current), "basis": who.basis, "expires_ms": who.expires_ms})

    def _rights(self, who: Admitted) -> Identity:
        name, method, proof, auth = who.user, who.basis.method, who.basis.proof, self.routes.auth
        if method is LoginMethod.OPEN:
            if not self.routes.is_open or self.has(name):
                raise Rejected("this site now needs a user name and a password")
            return Identity(name, may_administer=True, trust_user_id=True)  # anyone may log in under any name
        if method is LoginMethod.DIRECTORY:
            return self._by_groups(name, cast(tuple[str, ...], proof))
        if method is LoginMethod.CERTIFICATE:
            if auth.certificate is None:
                raise Rejected(_NO_LONGER)
            if not proof and not self.has(name):
                if auth.certificate.otherwise is None:
                    raise Rejected(NOT_A_USERS_CERTIFICATE)
                self._check_certificate_for(auth.certificate.otherwise)
                return self._with_rights_of(name, [auth.certificate.otherwise])
        if not self.has(name):
            raise Rejected(_REMOVED)
        if method is LoginMethod.CERTIFICATE:
            self._check_certificate_for(name)
        if method is LoginMethod.ANONYMOUS and auth.anonymous != name:
            raise Rejected(_NO_LONGER)
        if method is LoginMethod.PASSWORD and proof not in self.credentials(name):
            raise Rejected("the user's password has changed")
        if name not in self._identities:
            is_stored = name not in self.routes.users
            self._identities[name] = self._stored(name) if is_stored else self._with_rights_of(name, [name])
        return self._identities[name]

    def _check_certificate_for(self, name: str) -> None:
        """Whoever signs the devices' certificates must not get every other user's rights by choosing a name."""
        if (user := self.routes.users.get(name)) is not None:
            if user.certificate:
                return
            obstacle = self.routes.auth.against_certificate(name, bool(self.credentials(name)), user.role is not None)
            cure = "set `certificate: true` on that user"
        else:
            stored = self._stored_users.users[name]
            if _CERTIFICATE_TAG in stored.tags:
                return
            has_role = ADMIN_TAG in stored.tags or MONITOR_TAG in stored.tags
            obstacle = self.routes.auth.against_certificate(name, bool(stored.password_hash), has_role)
            cure = f"give that user the tag `{_CERTIFICATE_TAG}`"
        if obstacle:
            cause = f"a certificate does not stand for the user {name!r}, which {obstacle}; to allow it, {cure}"
            raise Rejected(NOT_A_USERS_CERTIFICATE, cause)

    def _by_groups(self, name: str, groups: tuple[str, ...]) -> Identity:
        settings = self.routes.auth.ldap
        if settings is None:
            raise Rejected(_NO_LONGER)
        if self.has(name):
            raise Rejected(WRONG_PASSWORD, f"in the directory's spelling, that is a user of {self._home_of(name)}")
        roles = [user for group, user in settings.groups.items() if group in groups]
        if not roles and settings.otherwise is not None:
            roles = [settings.otherwise]
        if not roles:
            raise Rejected(WRONG_PASSWORD, NO_GROUP)
        return self._with_rights_of(name, roles)

    def _by_token(self, who: Admitted) -> Identity:
        settings = self.routes.auth.oauth2
        if settings is None or who.basis.proof != settings.addressing:
            raise Rejected(_NO_LONGER)
        if self.has(who.user):  # it would take over that user's sessions, and stamp messages in that name
            raise Rejected(f"the name in the token belongs to a user of {self._home_of(who.user)}")
        limits = self.routes.users[settings.limits_of] if settings.limits_of else User("", None)
        return replace(
            who,
            vhosts=vhosts_in(who.grants or (), sorted(self.vhosts)),
            publish_rate=limits.publish_rate,
            delivery_rate=limits.delivery_rate,
            stamp=limits.stamp,
            trust_user_id=limits.trust_user_id,
        )

    def _stored(self, name: str) -> Identity:
        tags, is_admin = self._stored_users.users[name].tags, self.is_admin(name)
        who = Identity(name, (), own_site(name), may_monitor=is_admin or MONITOR_TAG in tags, may_administer=is_admin)
        who, permits = replace(who, trust_user_id=_TRUST_TAG in tags), self.permits(name)
        if is_admin and self._stored_users.is_limited(name):
            who = replace(who, admin_limits=tuple(permits))
        return _extended(who, permits)

    def _with_rights_of(self, name: str, users: Sequence[str]) -> Identity:
        who = identity_of(name, [self.routes.users[user] for user in users])
        if who.admin_limits is not None:
            admins = (user for user in users if self.is_admin(user))
            who = replace(
                who, admin_limits=(*who.admin_limits, *(each for user in admins for each in self.permits(user)))
            )
        return _extended(who, [permit for user in users for permit in self.permits(user)])

    def _home_of(self, name: str) -> str:
        return "the route file" if name in self.routes.users else "the management API"


def _extended(who: Identity, permits: list[RegexPermissions]) -> Identity:
    if not permits:
        return who
    own = who.vhosts or ()
    vhosts = tuple(dict.fromkeys((*own, *(permit.vhosts[0] for permit in permits))))
    # Without grants and with a role one is an operator, which a monitor must not become.
    is_free = who.grants is None and who.may_monitor == who.may_administer
    if is_free and all(permit.names.is_everything() and not permit.topics for permit in permits):
        return replace(who, vhosts=vhosts)
    grants = (replace(EVERYTHING, vhosts=own),) if who.grants is None else who.grants
    return replace(who, vhosts=vhosts, grants=(*grants, *permits))
